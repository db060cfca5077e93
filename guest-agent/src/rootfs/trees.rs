//! Makes and attaches detached mounts, which this crate calls "trees".

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::CWD;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};

use crate::sys;

/// The mount attributes under which no file can raise privileges or give access to a device.
pub const NOSUID_NODEV: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;

/// Returns a detached copy of the mount at `path`, including the mounts beneath it.
pub fn clone_tree(path: &str) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(CWD, path, flags)?)
}

pub fn read_only_clone(path: &str) -> io::Result<OwnedFd> {
    let tree = clone_tree(path)?;
    sys::set_mount_attributes(tree.as_fd(), NOSUID_NODEV | libc::MOUNT_ATTR_RDONLY, None)?;
    Ok(tree)
}

/// Attaches a detached mount at the mount point `point`.
pub fn attach(tree: &OwnedFd, point: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", point, "", flags)?)
}
