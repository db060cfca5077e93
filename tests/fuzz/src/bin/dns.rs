//! The fuzz target for the DNS query parser.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_dns(input));
