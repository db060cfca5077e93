//! Decides whether a call ran out of space or inodes on the Run's disk.
//!
//! The kernel keeps no count of ENOSPC errors, and many programs delete their partial files before they exit.
//! So this looks at the free space at the start, at the end and at intervals in between. For a disk that
//! filled up and was cleared between two samples, it also considers how much the call wrote: a writer that
//! stops at ENOSPC has written just what was free.

use std::cell::Cell;
use std::convert::Infallible;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use sandboxd_proto::agent::FullDisk;
use tokio::time::{Instant, sleep};

/// The time between samples while the free space is changing. It is shorter if the disk could fill up sooner,
/// at [`BYTES_PER_SECOND`], but never below [`MIN_INTERVAL`].
const BUSY_INTERVAL: Duration = Duration::from_millis(10);
const MIN_INTERVAL: Duration = Duration::from_millis(1);
const BYTES_PER_SECOND: f64 = 8e9;
/// The time between samples once the free space has not changed for a while.
const MAX_INTERVAL: Duration = Duration::from_secs(2);

/// A disk with less free space than this counts as full.
const FULL_BYTES: u64 = 64 << 10;
/// How much space a failed write can leave free. The kernel reserves space for up to 2 MiB of a file at once,
/// and gives all of that back if only a part of it fits.
const NEARLY_FULL_BYTES: u64 = (2 << 20) + FULL_BYTES;

/// What is free on the disk.
#[derive(Clone, Copy, PartialEq)]
struct Free {
    bytes: u64,
    inodes: u64,
}

/// The samples of one call so far.
pub struct DiskWatch<'a> {
    disk: BorrowedFd<'a>,
    history: History,
    /// It is set for the whole Run once the disk has been full, whichever call has filled it.
    was_full: &'a Cell<bool>,
}

/// How the disk's free space changed during one call.
pub struct History {
    total_inodes: u64,
    first: Free,
    /// The least of each resource in any sample.
    lowest: Free,
    last: Free,
    written_bytes: u64,
}

impl<'a> DiskWatch<'a> {
    pub fn start(disk: BorrowedFd<'a>, was_full: &'a Cell<bool>) -> Option<Self> {
        let (free, total_inodes) = measure(disk)?;
        let history = History { total_inodes, first: free, lowest: free, last: free, written_bytes: 0 };
        Some(Self { disk, history, was_full })
    }

    pub async fn keep_sampling(&mut self) -> Infallible {
        let mut last_change = Instant::now();
        loop {
            let time_to_fill = Duration::from_secs_f64(self.history.last.bytes as f64 / BYTES_PER_SECOND);
            let shortest = time_to_fill.clamp(MIN_INTERVAL, BUSY_INTERVAL);
            sleep((last_change.elapsed() / 8).clamp(shortest, MAX_INTERVAL)).await;
            let previous = self.history.last;
            self.sample();
            if self.history.last != previous {
                last_change = Instant::now();
            }
        }
    }

    /// Takes the last sample. `written_bytes` is how much the call is known to have written to the disk.
    pub fn finish(mut self, written_bytes: u64, has_failed: bool) -> History {
        self.sample();
        let history = History { written_bytes, ..self.history };
        self.was_full.update(|was_full| was_full || history.was_full_between_samples(has_failed));
        history
    }

    fn sample(&mut self) {
        let Some((free, _)) = measure(self.disk) else { return };
        let History { lowest, last, .. } = &mut self.history;
        *lowest = Free { bytes: lowest.bytes.min(free.bytes), inodes: lowest.inodes.min(free.inodes) };
        *last = free;
        let full_bytes = self.history.nearly_full_bytes();
        self.was_full.update(|was_full| was_full || free.bytes < full_bytes || free.inodes == 0);
    }
}

/// Returns what is free, and how many inodes the disk has in total.
fn measure(disk: BorrowedFd) -> Option<(Free, u64)> {
    let space = rustix::fs::fstatvfs(disk).ok()?;
    Some((Free { bytes: space.f_bavail * space.f_frsize, inodes: space.f_ffree }, space.f_files))
}

impl History {
    /// Returns what the call ran out of, if anything. `reports_error` says whether the call's output reports
    /// ENOSPC. It is called only if the disk may have been full.
    pub fn verdict(
        &self,
        was_alone: bool,
        has_failed: bool,
        reports_error: impl Fn() -> bool,
    ) -> Option<FullDisk> {
        let Self { first, lowest, last, .. } = self;
        let inodes = |freed| FullDisk { inodes: Some(self.total_inodes), freed };
        let bytes = |freed| FullDisk { inodes: None, freed };

        // If the disk went from having room to being full while nothing else ran, this call filled it. A
        // failed write can leave some space free, so the threshold for "full" is higher if the call failed.
        let full_bytes = if has_failed { self.nearly_full_bytes() } else { FULL_BYTES };
        if was_alone && first.inodes > 0 && lowest.inodes == 0 {
            return Some(inodes(last.inodes > 0));
        } else if was_alone && first.bytes >= full_bytes && lowest.bytes < full_bytes {
            return Some(bytes(last.bytes >= NEARLY_FULL_BYTES));
        } else if has_failed && self.was_full_between_samples(has_failed) {
            return Some(bytes(true));
        }

        // Otherwise the call's output must confirm it. A sample rarely catches the moment at which the disk
        // is full, so it is enough that most of what is free now was in use at some point.
        let suspected = if last.inodes == 0 {
            inodes(false)
        } else if last.bytes < NEARLY_FULL_BYTES {
            bytes(false)
        } else if lowest.inodes < last.inodes / 2 && !self.bytes_fell_further() {
            inodes(true)
        } else if lowest.bytes < last.bytes / 2 || self.written_bytes + last.bytes / 4 >= first.bytes {
            bytes(true)
        } else {
            return None;
        };
        reports_error().then_some(suspected)
    }

    /// Returns how much space a failed write is taken to leave free. It is less than [`NEARLY_FULL_BYTES`] on a
    /// disk that is so small that it started nearly full.
    fn nearly_full_bytes(&self) -> u64 {
        (self.first.bytes / 16).clamp(FULL_BYTES, NEARLY_FULL_BYTES)
    }

    /// Returns whether the call wrote just what was free at its start, and freed space again. A call that
    /// writes and deletes in turns can reach that total by chance, so the call must also have failed, or a
    /// sample must have found over half of that space in use.
    fn was_full_between_samples(&self, has_failed: bool) -> bool {
        let (Self { first, lowest, last, .. }, margin) = (self, self.nearly_full_bytes());
        self.written_bytes > margin
            && self.written_bytes.abs_diff(first.bytes) < margin
            && last.bytes >= margin
            && (has_failed || lowest.bytes < first.bytes / 2)
    }

    /// Returns whether the free bytes fell to a smaller share of their final value than the free inodes did.
    fn bytes_fell_further(&self) -> bool {
        let Self { lowest, last, .. } = self;
        u128::from(lowest.bytes) * u128::from(last.inodes)
            < u128::from(lowest.inodes) * u128::from(last.bytes)
    }
}
