//! Reads the bytes that a Run sends. Nothing here does any I/O, and tests/fuzz fuzzes all of it.

pub mod dns;
mod http;
pub mod screen;
pub mod syn;
