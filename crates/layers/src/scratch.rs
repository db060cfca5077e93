//! A writable overlay on a temporary disk, in which the next layer of a stack is prepared.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Mode, fchmod, fstatvfs, mkdirat};

use super::attributes::copy_attributes;
use super::overlay::{UPPER, WORK, mount_overlay, mount_upper};
use super::seal::seal;
use super::walk::{open_folder, stat_of};
use sandboxd_host::disk::{self, BYTES_PER_INODE};
use sandboxd_host::loop_mount::MountedDisk;
use sandboxd_model::units::MIB;

/// The largest scratch disk, which is half of what ext4 can address without 64-bit block numbers.
const MAX_DISK_BYTES: u64 = 8 << 40;

/// A writable overlay on a sparse disk that has no name. Dropping it leaves nothing.
///
/// Renaming a folder of a lower layer fails with EXDEV.
pub struct Scratch {
    root: OwnedFd,
    changes: Changes,
}

/// The upper folder of a [`Scratch`], with its disk. Dropping it makes every mount of that disk unreadable.
pub struct Changes {
    upper: OwnedFd,
    disk: MountedDisk,
}

impl Scratch {
    /// Makes an overlay of `lower`, which is as for [`merged_view`](crate::merged_view), with its disk in
    /// `dir`. The disk has room for at least `max_bytes` in `max_entries` files, and is not an exact limit.
    pub fn new(dir: &Path, lower: &[OwnedFd], max_bytes: u64, max_entries: u64) -> Result<Self> {
        let path = dir.join(format!("scratch-{:016x}", rand::random::<u64>()));
        // The disk needs a UUID of its own, because it may become a lower layer beside other scratch disks.
        let size = disk_size(max_bytes, max_entries);
        let file = disk::create_with_inodes(&path, size, size / BYTES_PER_INODE);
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
        Ok(Self { root: mount_overlay(lower, Some(&disk.mount))?, changes: Changes { upper, disk } })
    }

    /// Returns a detached mount of the merged view. Like any mount's descriptor, it is opened with `O_PATH`.
    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// Unmounts the overlay, and keeps what was changed in it.
    pub fn into_changes(self) -> Changes {
        self.changes
    }
}

impl Changes {
    /// Returns the space that the changes take.
    pub fn bytes(&self) -> Result<u64> {
        let disk = fstatvfs(&self.upper)?;
        Ok(disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize)
    }

    /// Returns a detached mount that can stand in for the sealed layer, in one overlay.
    pub fn mount(&self) -> Result<OwnedFd> {
        mount_upper(self.disk.mount_again()?)
    }

    /// Makes a layer of the changes, as [`seal`] does.
    pub fn seal(&self, path: &Path) -> Result<File> {
        seal(self.upper.as_fd(), path)
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        self.disk.discard_writes();
    }
}

fn disk_size(max_bytes: u64, max_entries: u64) -> u64 {
    let for_entries = max_entries.saturating_mul(2 * BYTES_PER_INODE);
    let needed = max_bytes.saturating_add(max_bytes / 16 + 64 * MIB).saturating_add(for_entries);
    needed.min(MAX_DISK_BYTES).next_multiple_of(MIB)
}
