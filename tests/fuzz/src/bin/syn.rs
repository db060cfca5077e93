//! The fuzz target for the parser of SYN packets.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_syn(input));
