//! The parsers for the untrusted bytes that a Run sends. `dns` parses queries, `syn` parses the first packet
//! of a connection, and `inspector` finds host names in a TCP stream with the help of `http`.

pub mod dns;
mod http;
pub mod inspector;
pub mod syn;
mod verdict;
