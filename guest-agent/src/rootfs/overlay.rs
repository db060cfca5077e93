//! Mounts the overlay of a Run's layers and its disk, for `rootfs::enter`.
//!
//! Older kernels accept only layers that are attached in the mounter's namespace. So the disk, the layers and
//! then the overlay are all stacked on one mount point, and the options name each by its descriptor. A layer
//! thus needs no folder, and only a few bytes of the options, which must fit in a page. Attaching is also
//! faster than it looks: closing a mount that is still detached waits for an RCU grace period, whereas the
//! whole stack shares the one wait for detaching the host's root.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Gid, Mode, StatVfsMountFlags, Uid, chmodat, chownat, fstat, mkdirat, statat};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use sandboxd_proto::agent::JailPlan;

use super::trees::{NOSUID_NODEV, attach};
use crate::sys;

/// The kernel silently cuts off longer options, if its pages have the smallest size.
const MAX_OPTIONS_BYTES: usize = 4095;

/// The folder on the disk that stands in for the layers if there are none, because an overlay needs one.
const EMPTY_LAYER: &str = "empty";

/// Mounts the overlay on the plan's staging folder, and makes it the working directory.
pub fn mount_and_enter(
    plan: &JailPlan,
    with_32_bit: bool,
    disk: &OwnedFd,
    layers: Vec<OwnedFd>,
    id_map: BorrowedFd,
) -> Result<()> {
    let staging_dir = std::path::absolute(&plan.staging_dir)?;
    // The disk and the overlay honor setuid bits and file capabilities. The kernel does so only for processes
    // in this mount namespace, and the id map lets a file name only the Run's own users.
    sys::set_mount_attributes(disk.as_fd(), libc::MOUNT_ATTR_NODEV, Some(id_map))
        .context("id-map the disk")?;
    attach(disk, File::open(&staging_dir)?).context("attach the disk")?;
    let mut top = disk;
    for layer in &layers {
        sys::set_mount_attributes(layer.as_fd(), NOSUID_NODEV | libc::MOUNT_ATTR_RDONLY, Some(id_map))
            .context("id-map the image; the state directory must be on ext4, XFS or Btrfs")?;
        attach(layer, top).context("attach a layer")?;
        top = layer;
    }
    make_folders(disk, top).context("make the overlay's folders on the disk")?;
    if layers.is_empty() {
        mkdirat(disk, EMPTY_LAYER, Mode::RWXU).context("make an empty layer")?;
    }

    let options = options(disk, &layers, plan.keep_hard_links, with_32_bit);
    ensure!(options.len() <= MAX_OPTIONS_BYTES, "an overlay cannot have {} layers", layers.len());
    rustix::process::chdir("/proc/self/fd")?;
    mount::mount("overlay", &staging_dir, "overlay", MountFlags::NODEV, &*CString::new(options)?)
        .context("mount the overlay; the kernel needs overlayfs with id-mapped layers")?;
    rustix::process::chdir(&staging_dir)?;

    // If overlayfs cannot do what the options ask, it only logs a warning.
    let flags = rustix::fs::statvfs(".")?.f_flag;
    ensure!(!flags.contains(StatVfsMountFlags::RDONLY), "the overlay came up read-only");
    ensure!(
        !plan.keep_hard_links || statat(disk, "work/index", AtFlags::empty()).is_ok(),
        "the overlay cannot keep hard links; the kernel's log says why it fell back to index=off"
    );
    Ok(())
}

/// Creates the upper and the work folder. The upper folder becomes the root, so it gets the mode and the
/// owner of the top layer's root.
fn make_folders(disk: &OwnedFd, top_layer: &OwnedFd) -> rustix::io::Result<()> {
    let usual_mode = Mode::from_raw_mode(0o755);
    mkdirat(disk, "upper", usual_mode)?;
    mkdirat(disk, "work", usual_mode)?;
    let root = fstat(top_layer)?;
    let mode = Mode::from_raw_mode(root.st_mode);
    // An image that was packed from a private folder has a root that only its owner can enter. No other user
    // could run anything, and Docker ignores such a mode too.
    if mode.contains(Mode::XOTH) {
        chmodat(disk, "upper", mode, AtFlags::empty())?;
    }
    let (uid, gid) = (Uid::from_raw(root.st_uid), Gid::from_raw(root.st_gid));
    match chownat(disk, "upper", Some(uid), Some(gid), AtFlags::empty()) {
        // The owner is an id that the Run does not have, which is possible in an installed image.
        Err(Errno::OVERFLOW) => Ok(()),
        changed => changed,
    }
}

/// Returns the overlay's options, whose paths are relative to `/proc/self/fd`. They name every feature,
/// because the defaults depend on the kernel's configuration.
fn options(disk: &OwnedFd, layers: &[OwnedFd], keep_hard_links: bool, with_32_bit: bool) -> String {
    let lower = Vec::from_iter(layers.iter().rev().map(|layer| layer.as_raw_fd().to_string())).join(":");
    let (disk, switch) = (disk.as_raw_fd(), |is_on| if is_on { "on" } else { "off" });
    let lower = if layers.is_empty() { format!("{disk}/{EMPTY_LAYER}") } else { lower };
    // Without xino, a file has another device number than its folder, and so looks like a mount point. With
    // it, the layers' inode numbers exceed 32 bits, for which `stat` and `readdir` fail in a 32-bit program
    // that was built without large file support.
    let (index, xino) = (switch(keep_hard_links), switch(!with_32_bit));
    // Without redirect_dir, renaming a folder of a layer fails with EXDEV. With an index, removing one of a
    // file's hard links copies the file up, and metacopy keeps that from copying its data.
    format!(
        "lowerdir={lower},upperdir={disk}/upper,workdir={disk}/work,\
         redirect_dir=on,nfs_export=off,index={index},metacopy={index},xino={xino}"
    )
}
