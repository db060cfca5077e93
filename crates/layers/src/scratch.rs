//! A writable overlay on a temporary disk, in which the next layer of a stack is prepared.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use rustix::fs::{Mode, fchmod, mkdirat};

use super::attributes::copy_attributes;
use super::overlay::{UPPER, WORK, mount_overlay};
use super::seal::seal;
use super::walk::{open_folder, stat_of};
use sandboxd_host::disk::{BYTES_PER_INODE, Formatter};
use sandboxd_host::loop_mount::MountedDisk;
use sandboxd_model::units::MIB;

/// The largest scratch disk, which is half of what ext4 can address without 64-bit block numbers.
const MAX_DISK_BYTES: u64 = 8 << 40;

static FORMATTER: LazyLock<Formatter> = LazyLock::new(Formatter::default);

/// A writable overlay on a sparse disk that has no name. Dropping it leaves nothing.
///
/// Renaming a folder of a lower layer fails with EXDEV.
pub struct Scratch {
    root: OwnedFd,
    upper: OwnedFd,
    disk: MountedDisk,
}

impl Scratch {
    /// Makes an overlay of `lower`, which is as for [`merged_view`](crate::merged_view), with its disk in
    /// `dir`. The disk has room for at least `max_bytes` in `max_entries` files, and is not an exact limit.
    pub fn new(dir: &Path, lower: &[OwnedFd], max_bytes: u64, max_entries: u64) -> Result<Self> {
        let path = dir.join(format!("scratch-{:016x}", rand::random::<u64>()));
        let file = FORMATTER.create(&path, disk_size(max_bytes, max_entries));
        let removed = fs::remove_file(&path);
        let disk = MountedDisk::new(&file.context("make a scratch disk")?)?;
        removed?;
        for name in [UPPER, WORK] {
            mkdirat(&disk.mount, name, Mode::RWXU)?;
        }
        // An overlay's root folder has the attributes of its upper folder.
        let upper = open_folder(&disk.mount, UPPER)?;
        match lower.last().map(|top| open_folder(top, ".")).transpose()? {
            Some(top) => copy_attributes(top.as_fd(), &stat_of(&top)?, upper.as_fd(), true)?,
            None => fchmod(&upper, Mode::from_raw_mode(0o755))?,
        }
        Ok(Self { root: mount_overlay(lower, Some(&disk.mount))?, upper, disk })
    }

    /// Returns a detached mount of the merged view. Like any mount's descriptor, it is opened with `O_PATH`.
    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// Returns the folder of changes.
    pub fn upper(&self) -> BorrowedFd<'_> {
        self.upper.as_fd()
    }

    /// Makes a layer of the changes, as [`seal`] does.
    pub fn seal(self, path: &Path) -> Result<File> {
        seal(self.upper(), path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.disk.discard_writes();
    }
}

/// Returns the size of a scratch disk. It is rounded coarsely, so that the formatter has few sizes to cache.
fn disk_size(max_bytes: u64, max_entries: u64) -> u64 {
    let for_entries = max_entries.saturating_mul(2 * BYTES_PER_INODE);
    let needed = max_bytes.saturating_add(max_bytes / 16 + 64 * MIB).saturating_add(for_entries);
    let needed = needed.min(MAX_DISK_BYTES);
    needed.next_multiple_of(needed.next_power_of_two() / 8)
}
