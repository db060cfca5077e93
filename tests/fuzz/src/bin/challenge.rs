//! The fuzz target for the parser of a registry's `WWW-Authenticate` header.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_challenge(input));
