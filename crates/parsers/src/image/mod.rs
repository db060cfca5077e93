//! The formats of container images. The `ingest` crate reads every pull and import through these.
//!
//! `oci` parses indexes, manifests and configs, and `challenge` parses a registry's request for credentials. A
//! layer passes through `blob`, which checks its digest, then `compression`, and then `tarball`.

pub mod blob;
pub mod challenge;
pub mod compression;
mod error;
pub mod oci;
pub mod tarball;

pub use self::error::{bad_image, read_error};
