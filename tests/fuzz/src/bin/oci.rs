//! The fuzz target for the parser of an image's indexes, manifest and config.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_oci(input));
