//! Ends a Run whose writes failed to reach its disk file, so that it never continues with damaged files.
//! Writes can fail if the file is sparse and the host's state disk fills up.
//!
//! Each disk is checked several times a second, and before the result of any call or file operation is
//! returned. The check is a single `stat`, unless the disk was written while it was sparse or while the state
//! disk was full.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::{Run, Runs};
use sandboxd_backend::{Disks, WriteStatus};
use sandboxd_model::{EndCause, Error, Reason, Result, RunId, is_out_of_space};

const INTERVAL: Duration = Duration::from_millis(250);

/// The state of the checks on one Run's disk.
pub struct DiskWatch {
    disks: Arc<Disks>,
    path: PathBuf,
    /// The lock is held for the whole of a check.
    last: Mutex<LastCheck>,
}

/// What the last successful check saw. No write had failed before that check.
struct LastCheck {
    time: Instant,
    /// The disk file's modification time. A write changes it even if the write fails.
    modified: Option<SystemTime>,
    /// Whether writes to the file were certain to succeed, even on a full state disk.
    was_space_guaranteed: bool,
    /// Whether the disk was in use before it was watched. If so, the next check must ask the sandbox.
    has_unchecked_writes: bool,
}

impl DiskWatch {
    /// Allocates the full size of a Run's disk on the state disk, unless the operator has enabled overcommit.
    pub async fn allocate(disks: &Arc<Disks>, id: &RunId) -> Result<()> {
        let (disks, path) = (disks.clone(), disks.path(id));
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

    pub fn new(disks: &Arc<Disks>, id: &RunId, is_adopted: bool) -> Self {
        let (time, path) = (Instant::now(), disks.path(id));
        let file = path.metadata().ok();
        let last = LastCheck {
            time,
            modified: file.as_ref().and_then(|file| file.modified().ok()),
            was_space_guaranteed: file.is_some_and(|file| disks.is_space_guaranteed(&file)),
            // The disk is sparse while its sandbox is being built or is waiting in a pool, so writes may have
            // failed if the state disk has ever been full.
            has_unchecked_writes: is_adopted || disks.last_full().is_some(),
        };
        Self { disks: disks.clone(), path, last: last.into() }
    }

    /// Awaits `destroy`, which destroys the sandbox, and then frees the space that was allocated for its disk
    /// but not used.
    pub async fn release_after<T>(&self, destroy: impl Future<Output = T>) -> T {
        // The file is opened first, because destroying the sandbox starts to remove it.
        let (file, disks) = (File::options().write(true).open(&self.path), self.disks.clone());
        let outcome = destroy.await;
        if let Ok(Err(error)) = spawn_blocking(move || disks.release(&file?)).await {
            tracing::debug!(%error, "a disk keeps its space until it is deleted");
        }
        outcome
    }

    /// Returns whether a write may have failed since the last check. If none can have failed, this updates
    /// `last`.
    fn may_have_lost_writes(&self, last: &mut LastCheck, now: Instant, last_full: Option<Instant>) -> bool {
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

impl Run {
    /// Returns whether all writes to the Run's disk have succeeded. If any write was lost, this also ends the
    /// Run.
    pub async fn check_disk(&self) -> bool {
        let (disks, path) = (&self.disk.disks, &self.disk.path);
        let mut last = self.disk.last.lock().await;
        let now = Instant::now();
        if self.end_cause().is_none() && self.disk.may_have_lost_writes(&mut last, now, disks.last_full()) {
            let file = path.metadata().ok();
            let was_written = file.as_ref().and_then(|file| file.modified().ok()) != last.modified;
            let was_space_guaranteed =
                last.was_space_guaranteed && file.is_some_and(|file| disks.is_space_guaranteed(&file));
            let has_failed = match self.sandbox.check_writes().await {
                WriteStatus::Failed => true,
                WriteStatus::Succeeded => false,
                WriteStatus::Unknown => {
                    was_written && !was_space_guaranteed && disks.last_full() >= Some(last.time)
                }
            };
            if has_failed {
                self.end(EndCause::StateDiskFull);
            } else if self.end_cause().is_none() {
                // The disk may be sparse, because an older daemon created it or because holes were punched in
                // it.
                if let Err(error) = DiskWatch::allocate(disks, &self.id).await {
                    tracing::debug!(run = %self.id, %error, "its disk stays sparse");
                }
                let file = path.metadata().ok();
                *last = LastCheck {
                    time: now,
                    modified: file.as_ref().and_then(|file| file.modified().ok()),
                    was_space_guaranteed: file.is_some_and(|file| disks.is_space_guaranteed(&file)),
                    has_unchecked_writes: false,
                };
            }
        }
        self.end_cause() != Some(EndCause::StateDiskFull)
    }

    /// Like [`Run::check_disk`], but returns the "Run has ended" error if a write was lost.
    pub(super) async fn ensure_disk_intact(&self) -> Result<()> {
        if self.check_disk().await { Ok(()) } else { self.ensure_running() }
    }
}

impl Runs {
    /// Checks all disks periodically. Returns once `runs` has been dropped.
    pub(super) async fn watch_disks(runs: Weak<Self>) {
        while let Some((disks, live)) = runs.upgrade().map(|runs| (runs.backends.disks().clone(), runs.all()))
        {
            let (now, last_full) = (Instant::now(), disks.last_full());
            for run in live {
                // If the lock is held, the disk is already being checked.
                if run
                    .disk
                    .last
                    .try_lock()
                    .is_ok_and(|mut last| run.disk.may_have_lost_writes(&mut last, now, last_full))
                {
                    tokio::spawn(async move { run.check_disk().await });
                }
            }
            drop(disks);
            tokio::time::sleep(INTERVAL).await;
        }
    }
}
