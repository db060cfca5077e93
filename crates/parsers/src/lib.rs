//! The parsers for bytes that an attacker controls. They contain no `unsafe` code and open no file or socket,
//! and `make fuzz` covers each of them.
//!
//! - `network` parses what a Run sends: DNS queries, SYN packets, TLS ClientHellos and HTTP requests.
//! - `dockerignore` parses and matches the patterns of a `.dockerignore` file.
//! - `jsonrpc` parses the messages of MCP clients and servers.
//! - `dockerfile` parses Dockerfiles, and expands their variables.
//! - `image` parses what a registry or an uploaded archive holds: OCI documents, compressed streams and tar
//!   files.

#![forbid(unsafe_code)]

pub mod dockerfile;
pub mod dockerignore;
pub mod image;
pub mod jsonrpc;
pub mod network;
