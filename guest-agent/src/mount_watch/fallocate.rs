//! Decides whether to allow an `fallocate` in a Run that has a writable mount. A single `fallocate` could
//! fill a filesystem between two of `MountWatch`'s checks, so seccomp suspends each one, unless it punches a
//! hole, until the agent has answered.
//!
//! The agent cannot see which file the system call is for, so it allows only an allocation that would fit in
//! each of the writable mounts. The error is EOPNOTSUPP, as on a filesystem without `fallocate`. Programs
//! then fall back to writing the file, which `MountWatch` can observe.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::process::Cgroups;

/// An allocation of at most this size is no more dangerous than an ordinary write, so it needs to leave only
/// half of the reserve free. A larger one must leave all of it.
const SMALL_BYTES: u64 = 1 << 20;
/// How long an allowed allocation is assumed to take before it is reflected in the free space.
const ASSUMED_DURATION: Duration = Duration::from_secs(2);

/// The length and the time of the last allocation that was allowed for each thread.
#[derive(Default)]
pub struct Grants(HashMap<u32, (u64, Instant)>);

impl Grants {
    /// Records the allocation and returns true if it fits, together with those still in progress, on every
    /// filesystem. `filesystems` yields (free bytes, reserve) for each.
    pub fn grant(
        &mut self,
        thread: u32,
        length: u64,
        mut filesystems: impl Iterator<Item = (u64, u64)>,
    ) -> bool {
        // A thread that makes a new request, or has exited, has finished its previous allocation.
        self.0.retain(|other, (_, time)| {
            *other != thread && time.elapsed() < ASSUMED_DURATION && Cgroups::number_of(*other).is_ok()
        });
        let wanted = self.0.values().fold(length, |sum, (length, _)| sum.saturating_add(*length));
        let fits = filesystems.all(|(free, reserve)| {
            wanted <= free.saturating_sub(if length <= SMALL_BYTES { reserve / 2 } else { reserve })
        });
        if fits {
            self.0.insert(thread, (length, Instant::now()));
        }
        fits
    }
}
