//! The fuzz target for the parser of JSON-RPC messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_message(input));
