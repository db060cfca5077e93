//! Mounts a Run's volumes and its folders in memory. Unlike a host mount, these hold no file of the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use sandboxd_proto::agent::{JailMount, Settings};
use sandboxd_proto::v1::{Tmpfs, Volume};

use crate::launch::InvalidField;
use crate::{rootfs, sys};

/// A detached mount that is ready to be attached in the Run.
pub struct OwnFolder {
    target: String,
    tree: OwnedFd,
    /// The field of the CreateRun request that asked for it.
    field: &'static str,
}

impl OwnFolder {
    /// Prepares the detached mounts of volumes. They are id-mapped through the Run's user namespace, as its
    /// disk is, so a file that uid N makes in one Run belongs to uid N in the others.
    pub fn volumes(volumes: &[Volume], trees: Vec<OwnedFd>, id_map: BorrowedFd) -> Result<Vec<Self>> {
        ensure!(volumes.len() == trees.len(), "received {} of {} volumes", trees.len(), volumes.len());
        let prepare = |(volume, tree): (&Volume, OwnedFd)| {
            let read_only = if volume.read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
            sys::set_mount_attributes(tree.as_fd(), rootfs::NOSUID_NODEV | read_only, Some(id_map))
                .context("id-map a volume")?;
            Ok(Self { target: volume.target.clone(), tree, field: "volumes" })
        };
        volumes.iter().zip(trees).map(prepare).collect()
    }

    /// Makes each tmpfs that the settings ask for.
    pub fn in_memory(settings: &Settings) -> Result<Vec<Self>> {
        let make = |tmpfs: &Tmpfs| {
            let tree = make_tmpfs(tmpfs, settings.memory_bytes).context("make a tmpfs")?;
            Ok(Self { target: tmpfs.target.clone(), tree, field: "tmpfs" })
        };
        settings.tmpfs.iter().map(make).collect()
    }

    /// Returns whether this must be attached after the host mounts, because it lies inside one.
    pub fn is_inside_any(&self, mounts: &[JailMount]) -> bool {
        mounts.iter().any(|mount| Path::new(&self.target).starts_with(&mount.target))
    }
}

/// Attaches the folders, each after any that contains it.
pub fn attach(mut folders: Vec<OwnFolder>) -> Result<()> {
    folders.sort_by_key(|folder| folder.target.len());
    folders.into_iter().try_for_each(|OwnFolder { target, tree, field }| {
        rootfs::make_mount_point(&target, &["/etc"])
            .and_then(|point| rootfs::attach(&tree, point))
            .with_context(|| format!("make the mount point {target}; choose another target"))
            .context(InvalidField(field))
    })
}

fn make_tmpfs(tmpfs: &Tmpfs, memory_bytes: u64) -> rustix::io::Result<OwnedFd> {
    // The defaults are those of /dev/shm, and leave memory for the next call.
    let size = tmpfs.size_bytes.map_or(memory_bytes / 2, i64::unsigned_abs);
    let options = [
        ("size", size.to_string()),
        ("nr_inodes", (memory_bytes / (32 << 10)).to_string()),
        ("mode", format!("{:o}", tmpfs.mode())),
    ];
    let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(name, value)| mount::fsconfig_set_string(&context, *name, value))?;
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}
