//! Makes parts of a writable mount read-only, and prevents the folders that lead to them from being renamed
//! or removed ("pins" them).
//!
//! The daemon chooses the paths. They are the ones through which a Run could make git on the host execute
//! code, such as a repository's config and hooks. `host_mounts` calls this module for each mount.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{OpenTreeFlags, open_tree};
use sandboxd_proto::agent::JailMount;

use crate::{rootfs, sys};

/// Applies the mount's pinned and read-only paths. `tree` must already be attached. Returns the mount that
/// the Run will see at the target.
pub fn protect(mount: &JailMount, mut tree: OwnedFd) -> Result<OwnedFd> {
    if !mount.pinned_paths.is_empty() {
        // A process cannot rename or remove a folder that is a mount point anywhere in its own mount
        // namespace, so each pinned path is mounted on itself. Those mounts are then hidden under a second
        // copy of the tree, because a rename or a hard link from one pinned folder to another would otherwise
        // cross mounts and fail with EXDEV.
        let cover = clone_of(&tree)?;
        for path in &mount.pinned_paths {
            mount_on_itself(&tree, path, 0)?;
        }
        rootfs::attach(&cover, &tree)?;
        tree = cover;
    }
    for path in &mount.read_only_paths {
        mount_on_itself(&tree, path, libc::MOUNT_ATTR_RDONLY)?;
    }
    Ok(tree)
}

/// Bind-mounts `path` on itself with the given mount attributes. A symlink at the end of `path` is not
/// followed, and becomes a mount point itself.
fn mount_on_itself(tree: &OwnedFd, path: &[u8], attributes: u64) -> Result<()> {
    let path = OsStr::from_bytes(path);
    let bind = || {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let point = openat2(tree, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let copy = clone_of(&point)?;
        sys::set_mount_attributes(copy.as_fd(), attributes, None)?;
        rootfs::attach(&copy, point)
    };
    bind().with_context(|| format!("protect {path:?}, which git uses"))
}

/// Returns a detached bind mount of `file`. It keeps the id map and the attributes of the mount that contains
/// `file`.
fn clone_of(file: &OwnedFd) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(open_tree(file, "", flags)?)
}
