//! Mounts host files and folders in the Run. The daemon has opened each source as a detached mount (a
//! "tree"), and `jail::customize_root` calls this module after the pivot.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags, fstat, statx};
use sandboxd_proto::agent::JailMount;

use super::namespaces::id_map;
use super::protected_paths::protect;
use crate::{rootfs, sys};

/// Attaches each tree at its target. The files of the source's owner appear to belong to `owner`, which is a
/// (uid, gid) on the host. Returns the Run's caveats, and the mounts as the Run sees them.
pub fn attach(
    mounts: &[JailMount],
    trees: Vec<OwnedFd>,
    owner: (u32, u32),
    proc: &File,
) -> Result<(Vec<String>, Vec<OwnedFd>)> {
    ensure!(mounts.len() == trees.len(), "received {} of {} mounts", trees.len(), mounts.len());
    let (mut caveats, mut attached) = (Vec::new(), Vec::new());
    for (mount, tree) in mounts.iter().zip(trees) {
        caveats
            .extend(restrict(mount, &tree, owner, proc).with_context(|| format!("mount {}", mount.target))?);
        let is_folder = FileType::from_raw_mode(fstat(&tree)?.st_mode).is_dir();
        let make = if is_folder { |path| rootfs::make_folder(path, None) } else { rootfs::make_file };
        make(&mount.target)
            .and_then(|point| rootfs::attach(&tree, point))
            .with_context(|| format!("make the mount point {}; choose another target", mount.target))?;
        attached.push(protect(mount, tree).with_context(|| format!("mount {}", mount.target))?);
    }
    // Check that each target still leads to its mount. Symlinks in an image or a snapshot can make a path
    // lead elsewhere once a later mount is attached. A read-only mount could then fail to cover the part of a
    // writable mount that it is meant to protect.
    for (mount, tree) in mounts.iter().zip(&attached) {
        let identity = |file: &OwnedFd| {
            statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::INO)
                .map(|found| (found.stx_mnt_id, found.stx_ino))
        };
        let found =
            rootfs::open_in_run(mount.target.as_ref(), OFlags::PATH).and_then(|point| identity(&point));
        ensure!(
            found == Ok(identity(tree)?),
            "because of a symlink, {} does not resolve to its mount; choose another target",
            mount.target
        );
    }
    Ok((caveats, attached))
}

/// Sets a tree's id map and its nosuid, nodev and read-only attributes. If the tree cannot be id-mapped, a
/// read-only mount gets a caveat, and a writable one fails.
fn restrict(mount: &JailMount, tree: &OwnedFd, owner: (u32, u32), proc: &File) -> Result<Option<String>> {
    let read_only = if mount.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    let flags = rootfs::NOSUID_NODEV | read_only;
    let source = fstat(tree)?;
    let map = id_map(proc, (source.st_uid, source.st_gid), owner).context("create its id map")?;
    match sys::set_mount_attributes(tree.as_fd(), flags, Some(map.as_fd())) {
        Ok(()) => Ok(None),
        // The filesystem does not support id-mapped mounts. Without a map, the Run has only the permissions
        // of "others" on the mount's files.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            ensure!(
                !mount.writable,
                "its filesystem cannot be id-mapped, so it can only be mounted read-only"
            );
            sys::set_mount_attributes(tree.as_fd(), flags, None)?;
            let target = &mount.target;
            Ok(Some(format!("{target} cannot be id-mapped, so only its world-readable files can be read")))
        }
        Err(error) => Err(error.into()),
    }
}
