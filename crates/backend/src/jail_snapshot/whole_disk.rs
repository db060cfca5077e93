//! Handles the jails of release 0.1.0, whose snapshots are copies of their disks.
//!
//! Beside the overlay's upper folder, such a disk has three folders that the jail mounted over the overlay. A
//! jail that is still alive is saved in that format too, and each such snapshot is converted before its first
//! use.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, mkdirat};
use rustix::io::Errno;
use sandboxd_proto::ext4;

use super::stack::{inherited_name, write_sizes};
use crate::check_size;
use crate::image::Images;
use sandboxd_host::state_dir::DISK;
use sandboxd_host::{disk, open_in_root, proc_fd_path};
use sandboxd_layers::{LayerMounts, Scratch, UPPER, copy_into_overlay, open_folder, seal};
use sandboxd_model::{Error, Reason, RunSpec};

/// Each of the three folders, with its path in the Run.
const DISK_FOLDERS: [(&str, &str); 3] = [("workspace", "workspace"), ("tmp", "tmp"), ("var-tmp", "var/tmp")];

/// Copies the disk of the Run in `run_dir` into the snapshot folder `dir`. `mount` is a mount of that disk.
///
/// The workload is frozen, but a frozen process can be killed, and its exit can change the filesystem. The
/// host's kernel will mount the copy, so the copy is kept only if nothing was written while it was made.
pub fn save_whole_disk(run_dir: &Path, mount: BorrowedFd, dir: &Path) -> Result<()> {
    let (root, file) = (open_folder(mount, ".")?, File::open(run_dir.join(DISK))?);
    let sync_and_get_mtime = || anyhow::Ok(rustix::fs::syncfs(&root).map(|()| file.metadata())??.modified()?);
    for _ in 0..3 {
        let last_write = sync_and_get_mtime()?;
        // A file's modification time advances in clock ticks. Wait for one, so that a later write changes it.
        std::thread::sleep(Duration::from_millis(11));
        let free = ext4::free_ranges(&file).context("read the disk's block bitmaps")?;
        disk::copy_without(&file, &dir.join(DISK), file.metadata()?.len(), free)?;
        if sync_and_get_mtime()? == last_write {
            return Ok(());
        }
        fs::remove_file(dir.join(DISK))?;
    }
    Err(Error::new(Reason::RunBusy, "its disk keeps changing; try again").into())
}

/// Writes layers into `dir` that have the same files as the disk of the snapshot in `old_dir`, which is not
/// changed. The upper folder becomes one layer, and the three other folders become a second.
pub fn convert_whole_disk(images: &Images, spec: &RunSpec, old_dir: &Path, dir: &Path) -> Result<()> {
    let size = spec.granted.caps.disk;
    check_size(old_dir, DISK, size)?;
    images.check_unchanged(spec, old_dir)?;
    let mounts = LayerMounts::default();
    let old = mounts.mount(File::open(old_dir.join(DISK))?)?;
    let upper = seal(open_folder(&old, UPPER)?.as_fd(), &dir.join(inherited_name(0)))?;

    let temporary = dir.join("temporary");
    fs::create_dir(&temporary)?;
    let mut layers = images.mount_for_jail(spec, &temporary)?.layers;
    layers.push(mounts.mount(upper)?);
    let scratch = Scratch::new(&temporary, &layers, size, size / disk::BYTES_PER_INODE)?;
    for (name, path) in DISK_FOLDERS {
        let (from, to) = (open_folder(&old, name)?, make_folder(scratch.root(), path.as_ref())?);
        // The jail did not mount the folder if the overlay had files in its place.
        if !is_empty(&from)? || is_empty(&to)? {
            copy_into_overlay(from.as_fd(), to.as_fd()).with_context(|| format!("copy /{path}"))?;
        }
    }
    scratch.into_changes().seal(&dir.join(DISK))?;
    fs::remove_dir_all(temporary)?;
    Ok(write_sizes(dir)?)
}

/// Opens a folder within `root`, and creates it and its parents if they are missing.
fn make_folder(root: BorrowedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let open = || open_in_root(root, &Path::new(".").join(path), OFlags::DIRECTORY);
    match (open(), path.parent(), path.file_name()) {
        (Err(Errno::NOENT), Some(parent), Some(name)) => {
            mkdirat(make_folder(root, parent)?, name, Mode::from_raw_mode(0o755))?;
            let folder = open()?;
            // The daemon's umask may have cleared some of the bits.
            rustix::fs::fchmod(&folder, Mode::from_raw_mode(0o755)).map(|()| folder)
        }
        (opened, ..) => opened,
    }
}

fn is_empty(folder: &OwnedFd) -> Result<bool> {
    Ok(fs::read_dir(proc_fd_path(folder))?.next().is_none())
}
