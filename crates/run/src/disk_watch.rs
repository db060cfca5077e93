//! [`DiskWatch`], which remembers what the last check of a Run's disk file saw, and so can tell cheaply whether
//! a write may have failed since. `disk_check` makes the checks.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use sandboxd_backend::Disks;
use sandboxd_model::{Error, Reason, Result, RunId, is_out_of_space};

/// How long a new Run waits for the removal of other disks to free the space that it needs.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);
const REMOVAL_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The state of the checks on one Run's disk.
pub struct DiskWatch {
    pub disks: Arc<Disks>,
    pub path: PathBuf,
    /// The lock is held for the whole of a check.
    pub last: Mutex<LastCheck>,
}

/// What the last successful check saw. No write had failed before that check.
pub struct LastCheck {
    pub time: Instant,
    /// The disk file's modification time. A write changes it even if the write fails.
    pub modified: Option<SystemTime>,
    /// Whether writes to the file were certain to succeed, even on a full state disk.
    pub was_space_guaranteed: bool,
    /// Whether the disk was in use before it was watched. If so, the next check must ask the sandbox.
    pub has_unchecked_writes: bool,
}

impl DiskWatch {
    /// Allocates the full size of a Run's disk on the state disk, unless the operator has enabled overcommit.
    pub async fn allocate(disks: &Arc<Disks>, id: &RunId) -> Result<()> {
        let (disks, path) = (disks.clone(), disks.path(id));
        if !disks.needs_allocation(&path) {
            return Ok(());
        }
        let allocated = spawn_blocking(move || disks.allocate(&path)).await.map_err(anyhow::Error::from)?;
        allocated.map_err(|error| match is_out_of_space(&error) {
            true => {
                let message =
                    "the host is full: its disk has no room for the Run's disk; try again later, or ask for less";
                Error::new(Reason::HostFull, message).retry_after(Duration::from_secs(1))
            }
            false => anyhow::Error::from(error).context("allocate the Run's disk").into(),
        })
    }

    /// Allocates the disk of a Run whose capacity is reserved, and waits a while if there is no room yet. The
    /// capacity counts the disks of dead Runs and of discarded pooled sandboxes as available, but those disks
    /// are removed in the background.
    pub async fn allocate_reserved(disks: &Arc<Disks>, id: &RunId) -> Result<()> {
        let start = Instant::now();
        loop {
            match Self::allocate(disks, id).await {
                Err(error) if error.reason == Reason::HostFull && start.elapsed() < REMOVAL_TIMEOUT => {
                    sleep(REMOVAL_POLL_INTERVAL).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub fn new(disks: &Arc<Disks>, id: &RunId, is_adopted: bool) -> Self {
        let (time, path) = (Instant::now(), disks.path(id));
        let file = path.metadata().ok();
        let last = LastCheck {
            time,
            modified: file.as_ref().and_then(|file| file.modified().ok()),
            was_space_guaranteed: file.is_some_and(|file| disks.is_space_guaranteed(&file)),
            // The disk may be sparse while its sandbox is being built or waits in a pool. So writes may
            // have failed if the state disk has ever been full.
            has_unchecked_writes: is_adopted || disks.last_full().is_some(),
        };
        Self { disks: disks.clone(), path, last: last.into() }
    }

    /// Awaits `destroy`, which destroys the sandbox, and then frees the unused part of its disk file at once
    /// if the state disk is short of space.
    pub async fn release_after<T>(&self, destroy: impl Future<Output = T>) -> T {
        // The file is opened first, because destroying the sandbox starts to remove it.
        let file = self.disks.open_if_space_is_short(&self.path);
        let outcome = destroy.await;
        if let Some(file) = file.transpose()
            && let Ok(Err(error)) = spawn_blocking(move || Disks::release(&file?)).await
        {
            tracing::debug!(%error, "a disk keeps its space until it is deleted");
        }
        outcome
    }

    /// Returns whether a write may have failed since the last check. If none can have failed, this updates
    /// `last`.
    pub fn may_have_lost_writes(
        &self,
        last: &mut LastCheck,
        now: Instant,
        last_full: Option<Instant>,
    ) -> bool {
        let Ok(file) = self.path.metadata() else { return false };
        let (modified, is_space_guaranteed) = (file.modified().ok(), self.disks.is_space_guaranteed(&file));
        let was_at_risk = || {
            last_full >= Some(last.time)
                || !((is_space_guaranteed && last.was_space_guaranteed) || self.disks.has_ample_space(&file))
        };
        if last.has_unchecked_writes || (modified != last.modified && was_at_risk()) {
            return true;
        }
        *last = LastCheck {
            time: now,
            modified,
            was_space_guaranteed: is_space_guaranteed,
            has_unchecked_writes: false,
        };
        false
    }
}
