//! A watchdog that ends a Run before it fills the host filesystem behind a writable mount.
//!
//! The agent runs the watchdog, so that it keeps working while the daemon is down. It watches the
//! filesystem's free space, which also reflects files that are deleted but still open. [`writes`] measures
//! what the Run has written, [`reserve`] decides whether the Run caused a loss of space, and [`fallocate`]
//! checks allocations before they happen.

mod fallocate;
mod reserve;
mod writes;

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sandboxd_proto::agent::JailPlan;
use sandboxd_proto::{BYTES_PER_INODE, FULL_MOUNT_FILE};

use self::fallocate::Grants;
use self::reserve::Reserve;
use self::writes::WriteTracker;
use crate::process::Cgroups;
use crate::sys;

/// The highest rates at which a Run is assumed to consume bytes and inodes, for each second of its CPU time
/// in the kernel.
const BYTES_PER_SECOND: f64 = 8e9;
const INODES_PER_SECOND: f64 = 5e5;

/// The bounds on the time between two checks. Checks become more frequent as free space shrinks.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
const MAX_INTERVAL: Duration = Duration::from_millis(250);

pub struct MountWatch {
    mounts: RefCell<Vec<WatchedMount>>,
    grants: RefCell<Grants>,
    /// The [`FULL_MOUNT_FILE`], which tells the daemon which mount was being filled.
    report: File,
}

struct WatchedMount {
    /// The mount's index among the Run's mounts.
    position: usize,
    tree: OwnedFd,
    writes: WriteTracker,
    bytes: Reserve,
    /// The reserve of inodes, or `None` if the filesystem has no limit on inodes.
    inodes: Option<Reserve>,
}

/// Creates the empty file through which the daemon later learns that the watchdog ended the Run. Returns
/// `None` if the Run has no writable mount, and so needs no watchdog. This must be called before the pivot,
/// because the file is on the host.
pub fn create_report(plan: &JailPlan) -> io::Result<Option<File>> {
    let is_needed = plan.mounts.iter().any(|mount| mount.writable);
    is_needed.then(|| File::create(Path::new(&plan.staging_dir).join(FULL_MOUNT_FILE))).transpose()
}

impl MountWatch {
    /// Starts observing the writable mounts. `trees` has one entry for each mount in the plan. The caller
    /// must still have its capabilities on the host, which fanotify requires.
    pub fn new(plan: &JailPlan, trees: Vec<OwnedFd>, report: File) -> Result<Self> {
        let mut mounts = Vec::new();
        let is_watched = |position: usize| plan.mounts[position].writable && !plan.mounts[position].may_fill;
        for (position, tree) in trees.into_iter().enumerate().filter(|(at, _)| is_watched(*at)) {
            let space = rustix::fs::fstatvfs(&tree).context("measure a writable mount")?;
            let wanted = plan.mount_reserve_bytes;
            mounts.push(WatchedMount {
                position,
                writes: WriteTracker::new(&tree),
                tree,
                bytes: Reserve::new(
                    wanted,
                    space.f_bavail * space.f_frsize,
                    space.f_blocks * space.f_frsize,
                    BYTES_PER_SECOND,
                ),
                inodes: (space.f_files > 0).then(|| {
                    Reserve::new(wanted / BYTES_PER_INODE, space.f_ffree, space.f_files, INODES_PER_SECOND)
                }),
            });
        }
        Ok(Self { mounts: mounts.into(), grants: RefCell::default(), report })
    }

    /// Checks the mounts periodically. Completes only after it has killed the Run's processes for filling
    /// one, and the agent must then exit.
    pub async fn run(&self, cgroups: &Cgroups) -> io::Result<()> {
        let mut kernel_time = cgroups.kernel_time();
        loop {
            let earlier = std::mem::replace(&mut kernel_time, cgroups.kernel_time());
            let mut interval = MAX_INTERVAL;
            for mount in self.mounts.borrow_mut().iter_mut() {
                if mount.is_being_filled(kernel_time.saturating_sub(earlier)) {
                    let _ = sys::kill(-1, libc::SIGKILL);
                    // The mount's index plus one is stored as the file's length, because that needs no free
                    // space on the state disk.
                    return self.report.set_len(mount.position as u64 + 1);
                }
                let reserves = mount.inodes.iter().chain([&mount.bytes]);
                interval = reserves.map(Reserve::safe_interval).fold(interval, Duration::min);
            }
            tokio::time::sleep(interval.max(MIN_INTERVAL)).await;
        }
    }

    /// Returns whether `thread` may allocate `length` bytes with `fallocate`, and records it if so.
    pub fn grant_fallocate(&self, thread: u32, length: u64) -> bool {
        // The kernel itself rejects a length that is not positive.
        if length.cast_signed() <= 0 {
            return true;
        }
        let mounts = self.mounts.borrow();
        let filesystems = mounts.iter().filter_map(|mount| {
            let space = rustix::fs::fstatvfs(&mount.tree).ok().filter(|space| space.f_blocks > 0)?;
            Some((space.f_bavail * space.f_frsize, mount.bytes.size()))
        });
        self.grants.borrow_mut().grant(thread, length, filesystems)
    }
}

impl WatchedMount {
    /// Measures the filesystem, and returns whether the Run is consuming its reserve. `kernel_time` is the
    /// Run's CPU time in the kernel since the last check.
    fn is_being_filled(&mut self, kernel_time: Duration) -> bool {
        let growth = self.writes.take_growth();
        // If the filesystem cannot be measured, it has failed and accepts no writes either.
        let Ok(space) = rustix::fs::fstatvfs(&self.tree) else { return false };
        let now = Instant::now();
        let lacks_inodes = self
            .inodes
            .as_mut()
            .is_some_and(|inodes| inodes.update(space.f_ffree, growth.files, kernel_time, now));
        self.bytes.update(space.f_bavail * space.f_frsize, growth.bytes, kernel_time, now) || lacks_inodes
    }
}
