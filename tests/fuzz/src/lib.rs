//! The properties that must hold for any input to the parsers in `sandboxd-parsers`. Each fuzz target in
//! `bin/` calls one of these checks, which panics if a property does not hold. The checks are in a library so
//! that an ordinary build compiles them.

mod dockerfile;
mod image;
mod jsonrpc;
mod network;

pub use self::dockerfile::check_dockerfile;
pub use self::image::{check_challenge, check_oci, check_tar};
pub use self::jsonrpc::{check_lines, check_message};
pub use self::network::{check_dns, check_stream, check_syn};
