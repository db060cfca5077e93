//! The settings of the system that a Run's programs see: its host names, its folders in memory and its ulimits.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SystemSettings {
    /// If it is empty, the hostname is the Run's id.
    pub hostname: String,
    /// The additional entries of `/etc/hosts`.
    pub extra_hosts: BTreeMap<String, IpAddr>,
    pub tmpfs: Vec<Tmpfs>,
    /// The limits of each process, by their names in Docker, such as `nofile`.
    pub ulimits: BTreeMap<String, Ulimit>,
}

/// A folder that is kept in memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tmpfs {
    pub target: PathBuf,
    /// The size in bytes. If it is absent, that is half of the Run's memory cap.
    pub size: Option<u64>,
    pub mode: u32,
}

/// The two values of a resource limit. `u64::MAX` means no limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ulimit {
    pub soft: u64,
    pub hard: u64,
}
