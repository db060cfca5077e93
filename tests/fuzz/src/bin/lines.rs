//! The fuzz target for the code that splits a stream of JSON-RPC into lines, and outlines a line.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::check_lines(input));
