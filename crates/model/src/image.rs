//! The types that describe an image that was pulled or imported. The `backend` crate stores the images.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{CallDefaults, Digest, Reference, SecretValue};

/// Links an image name to an unpacked filesystem tree. Several names can link to the same tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageLink {
    pub name: Reference,
    /// The digest of the manifest or index that the name resolved to. A reference that is pinned by digest
    /// must match it.
    pub digest: Digest,
    /// Identifies the unpacked tree in the image store.
    pub tree: Digest,
    pub was_pulled: bool,
    pub create_time: SystemTime,
}

/// The settings from an image's OCI config that sandboxd uses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ImageConfig {
    /// A field is empty if the image does not set it.
    pub defaults: CallDefaults,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

/// A stored image, as the API lists it.
#[derive(Clone, Debug)]
pub struct Image {
    pub link: ImageLink,
    pub config: ImageConfig,
    /// The space that the image takes on the host's disk.
    pub bytes: u64,
    /// How many Runs and snapshots use the image.
    pub users: u64,
}

/// The credentials for a container registry.
#[derive(Clone, Debug)]
pub struct RegistryLogin {
    pub username: String,
    pub password: SecretValue,
}
