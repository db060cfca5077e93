//! A Run that has been saved under a name.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Error, Reason, RunId, RunSpec};

/// What every format keeps as it is, so that any release can list, count and expire any snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotLabel {
    pub format: u32,
    pub name: String,
    pub owner: String,
    pub tenant: String,
    pub run_id: RunId,
    pub create_time: SystemTime,
    pub expire_time: SystemTime,
    /// What it takes of the host's disk.
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub label: SnapshotLabel,
    /// Of the Run that was saved, or else why it cannot be read.
    pub spec: Result<RunSpec, String>,
    pub dir: PathBuf,
}

/// `why` is a clause.
pub fn unusable_snapshot(why: impl std::fmt::Display) -> Error {
    Error::about(Reason::SnapshotUnusable, "snapshot", format!("this host cannot restore it, because {why}"))
}
