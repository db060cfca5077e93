//! Mounts host files and folders in the Run. The daemon has opened each source as a detached mount (a
//! "tree"), and `jail::customize_root` calls this module after the pivot.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags, fstat, statx};
use sandboxd_proto::agent::{IdMap, IdRange, JailMount, Owner};

use super::namespaces::user_namespace;
use super::protected_paths::protect;
use crate::{rootfs, sys};

/// Attaches each tree at its target. The files of the source's owner appear to belong to `owner`, which is a
/// (uid, gid) on the host. Those of the owner's stand-in appear to belong to the root of `ids`, which are the
/// Run's ids. Returns the Run's caveats, and the mounts as the Run sees them.
pub fn attach(
    mounts: &[JailMount],
    trees: Vec<OwnedFd>,
    owner: (u32, u32),
    ids: &IdMap,
    proc: &File,
) -> Result<(Vec<String>, Vec<OwnedFd>)> {
    ensure!(mounts.len() == trees.len(), "received {} of {} mounts", trees.len(), mounts.len());
    let (mut caveats, mut attached) = (Vec::new(), Vec::new());
    for (mount, tree) in mounts.iter().zip(trees) {
        let caveat = restrict(mount, &tree, owner, ids, proc);
        caveats.extend(caveat.with_context(|| format!("mount {}", mount.target))?);
        let is_folder = FileType::from_raw_mode(fstat(&tree)?.st_mode).is_dir();
        let make = if is_folder { |path| rootfs::make_mount_point(path, &[]) } else { rootfs::make_file };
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
fn restrict(
    mount: &JailMount,
    tree: &OwnedFd,
    owner: (u32, u32),
    ids: &IdMap,
    proc: &File,
) -> Result<Option<String>> {
    let read_only = if mount.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    let flags = rootfs::NOSUID_NODEV | read_only;
    let source = fstat(tree)?;
    let on_disk = mount.owner.unwrap_or(Owner { uid: source.st_uid, gid: source.st_gid });
    let root = ids.to_host(0).context("the Run has no root")?;
    let uids = id_map((on_disk.uid, owner.0), mount.stand_in.map(|stand_in| (stand_in.uid, root)));
    let gids = id_map((on_disk.gid, owner.1), mount.stand_in.map(|stand_in| (stand_in.gid, root)));
    let map = user_namespace(proc, &uids, &with_other_groups(gids, ids)).context("create its id map")?;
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

/// Returns a mount's map of uids or of gids. Each argument is an id on disk and the host id that it appears
/// as. A map is one-to-one, so the stand-in is left out if the owner already appears as root.
///
/// No other uid is mapped, so no process of the Run can change the files of anyone else, such as the host's
/// root.
fn id_map(owner: (u32, u32), stand_in: Option<(u32, u32)>) -> IdMap {
    let pairs = std::iter::once(owner).chain(stand_in.filter(|stand_in| stand_in.1 != owner.1));
    IdMap { ranges: pairs.map(|(first, host_first)| IdRange { first, host_first, count: 1 }).collect() }
}

/// Extends a mount's map of gids so that every other group keeps its id, unless that id is one of the Run's.
///
/// Linux refuses to change a file whose group is not mapped, even for the file's owner. The added groups do
/// not exist in the Run, so no process can join one or give a file to one.
fn with_other_groups(mut gids: IdMap, run_ids: &IdMap) -> IdMap {
    let on_disk = gids.ranges.iter().map(|range| (range.first, range.count));
    let mut taken =
        Vec::from_iter(on_disk.chain(run_ids.ranges.iter().map(|run| (run.host_first, run.count))));
    taken.sort_unstable();
    let mut first = 0;
    for (start, count) in taken.into_iter().chain([(u32::MAX, 0)]) {
        if first < start {
            gids.ranges.push(IdRange { first, host_first: first, count: start - first });
        }
        first = first.max(start + count);
    }
    gids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_group_appears_as_one_of_the_runs() {
        let run_ids = IdMap::parse("0 1000 100\n5000 1100 1\n6000 9000 1");
        let gids = with_other_groups(id_map((50, 1007), Some((1001, 1000))), &run_ids);
        let expected = "50 1007 1\n1001 1000 1\n0 0 50\n51 51 949\n1101 1101 7899\n9001 9001 4294958294\n";
        assert_eq!(gids.to_text(), expected);
    }
}
