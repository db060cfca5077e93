//! The fuzz target for the Dockerfile parser.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_dockerfile(input));
