//! The types that describe a stored image. The `backend` crate stores the images.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{CallDefaults, Digest, Reference, SecretValue};

/// Links an image name to a tree, which is a stack of layers with a config. Several names can link to the
/// same tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageLink {
    pub name: Reference,
    /// The tenant that has this name to itself, or `None` if the name is shared by all callers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// The digest of the manifest or index that the name resolved to. A reference that is pinned by digest
    /// must match it.
    pub digest: Digest,
    /// Identifies the tree in the image library.
    pub tree: Digest,
    pub was_pulled: bool,
    pub create_time: SystemTime,
}

/// The settings in an image's OCI config.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    /// A field is empty if the image does not set it.
    pub defaults: CallDefaults,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub author: String,
    pub labels: BTreeMap<String, String>,
    /// Ports with their protocols, such as `80/tcp`.
    pub exposed_ports: BTreeSet<String>,
    pub volumes: BTreeSet<String>,
    pub stop_signal: String,
    pub healthcheck: Option<Healthcheck>,
    /// The command with which a build runs the shell form of an instruction. Empty means `/bin/sh -c`.
    pub shell: Vec<String>,
    /// The instructions that run at the start of a build that is based on this image.
    pub on_build: Vec<String>,
}

/// An image's HEALTHCHECK, with the field names of Docker's image config. The times are in nanoseconds, and
/// zero stands for the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Healthcheck {
    /// `NONE`, or `CMD` and the arguments, or `CMD-SHELL` and a command line.
    pub test: Vec<String>,
    pub interval: u64,
    pub timeout: u64,
    pub start_period: u64,
    pub start_interval: u64,
    pub retries: u32,
}

/// A stored image, as the API lists it.
#[derive(Clone, Debug)]
pub struct Image {
    pub link: ImageLink,
    pub config: ImageConfig,
    /// The space that the image's layers take on the host's disk. Other images may share some of it.
    pub bytes: u64,
    /// How many Runs and snapshots use the image.
    pub users: u64,
    pub lease: ImageLease,
}

/// Keeps a stored image from being evicted until the last clone is dropped. Whoever has looked up an image
/// keeps its lease until a Run or a job uses the image.
pub type ImageLease = Option<Arc<dyn Any + Send + Sync>>;

/// The credentials for a container registry.
#[derive(Clone, Debug)]
pub struct RegistryLogin {
    pub username: String,
    pub password: SecretValue,
}
