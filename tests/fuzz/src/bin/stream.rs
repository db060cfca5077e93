//! The fuzz target for the inspector, which parses TLS ClientHellos and plain HTTP requests.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_stream(input));
