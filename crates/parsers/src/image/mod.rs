//! The formats of container images. The `ingest` and `worker` crates read every image through these.
//!
//! `oci` parses indexes and manifests, `config` reads and writes an image's settings, and `challenge` parses
//! a registry's request for credentials. A layer passes through `blob`, which checks its digest, then
//! `compression`, and then `tarball`. `tar_writer` writes the archive of an export.

pub mod blob;
pub mod challenge;
pub mod compression;
pub mod config;
mod error;
pub mod oci;
pub mod tar_writer;
pub mod tarball;

pub use self::error::{bad_image, read_error};
