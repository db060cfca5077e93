//! An image that was pulled or imported.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{CallDefaults, Digest, Reference, SecretValue};

/// One name of a stored tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageLink {
    pub name: Reference,
    /// What a pin must say: the digest of the manifest or the index that the name led to.
    pub digest: Digest,
    pub tree: Digest,
    pub was_pulled: bool,
    pub create_time: SystemTime,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ImageConfig {
    /// What the image leaves open is empty.
    pub defaults: CallDefaults,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub link: ImageLink,
    pub config: ImageConfig,
    /// What it takes of the host's disk.
    pub bytes: u64,
    /// Runs and snapshots.
    pub users: u64,
}

#[derive(Clone, Debug)]
pub struct Login {
    pub username: String,
    pub password: SecretValue,
}
