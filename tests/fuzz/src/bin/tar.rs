//! The fuzz target for the reader of image layers, which may be compressed.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_tar(input));
