//! The types that describe a snapshot, which is a Run that has been saved under a name.
//! `run/src/snapshots.rs` stores the snapshots.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Error, Reason, RunId, RunSpec};

/// The part of a snapshot that is the same in every snapshot format, so that any release can list, count and
/// expire any snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotMetadata {
    pub format: u32,
    pub name: String,
    pub owner: String,
    pub tenant: String,
    pub run_id: RunId,
    pub create_time: SystemTime,
    pub expire_time: SystemTime,
    /// The space that the snapshot takes on the host's disk, without the layers of earlier snapshots.
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub metadata: SnapshotMetadata,
    /// The spec of the Run that was saved, or the reason why the spec cannot be read.
    pub spec: Result<RunSpec, String>,
    pub dir: PathBuf,
}

/// Returns the error for a snapshot that cannot be restored. `why` is a clause that follows "because".
pub fn unusable_snapshot(why: impl std::fmt::Display) -> Error {
    Error::for_field(
        Reason::SnapshotUnusable,
        "snapshot",
        format!("this host cannot restore it, because {why}"),
    )
}
