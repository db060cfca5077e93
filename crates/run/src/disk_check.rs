//! Ends a Run whose writes failed to reach its disk file, so that it never continues with damaged files.
//! Writes can fail if the file is sparse and the host's state disk fills up.
//!
//! Each disk is checked several times a second, and before the result of any call or file operation is
//! returned. The check normally reads only metadata. It asks the sandbox, which can be slow, only if the disk
//! was written at a time when a write could have failed.

use std::sync::Weak;
use std::time::{Duration, Instant};

use super::disk_watch::{DiskWatch, LastCheck};
use super::{Run, Runs};
use sandboxd_backend::WriteStatus;
use sandboxd_model::{EndCause, Result};

const INTERVAL: Duration = Duration::from_millis(250);

impl Run {
    /// Returns whether all writes to the Run's disk have succeeded. If any write was lost, this also ends the
    /// Run.
    pub async fn check_disk_or_end(&self) -> bool {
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

    /// Like [`Run::check_disk_or_end`], but returns the "Run has ended" error if a write was lost.
    pub(super) async fn ensure_disk_intact(&self) -> Result<()> {
        if self.check_disk_or_end().await { Ok(()) } else { self.ensure_not_ended() }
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
                    tokio::spawn(async move { run.check_disk_or_end().await });
                }
            }
            drop(disks);
            tokio::time::sleep(INTERVAL).await;
        }
    }
}
