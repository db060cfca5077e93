//! Opens the host's side of a mount. From then on it is a descriptor, which no rename or symlink can redirect.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::model::{Error, Mount, Reason, Result};

/// Their files are controls of the host's kernel, and the Run would be their owner.
const KERNEL_FILESYSTEMS: [libc::c_long; 8] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
    libc::DEBUGFS_MAGIC,
    libc::TRACEFS_MAGIC,
    libc::SECURITYFS_MAGIC,
    libc::BPF_FS_MAGIC,
];

/// Returns a detached copy of the source alone, without what is mounted beneath it.
pub fn open(mount: &Mount, state_dir: &Path) -> Result<OwnedFd> {
    let source = &mount.source;
    let refuse = |problem: &str| Error::invalid("mounts", format!("the source {source:?} {problem}"));
    let failed = |errno: Errno| match errno {
        Errno::NOENT | Errno::NOTDIR => {
            refuse("does not exist on the daemon's host; create it or correct the path")
        }
        Errno::XDEV => {
            let problem =
                format!("{source:?} leads through a symlink that is absolute or leaves the granted folder");
            Error::about(Reason::AboveProfileMax, "mounts", problem)
        }
        errno => refuse(&format!("cannot be mounted: {errno}")),
    };

    let opened = resolve(mount).map_err(failed)?;
    let kind = FileType::from_raw_mode(rustix::fs::fstat(&opened).map_err(failed)?.st_mode);
    if !kind.is_dir() && !kind.is_file() {
        return Err(refuse("is neither a folder nor a regular file"));
    }
    if KERNEL_FILESYSTEMS.contains(&rustix::fs::fstatfs(&opened).map_err(failed)?.f_type) {
        return Err(refuse("is part of the kernel's own filesystems"));
    }
    let real = fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd())).map_err(anyhow::Error::from)?;
    if real.starts_with(state_dir) || state_dir.starts_with(&real) {
        return Err(refuse("would expose the daemon's state directory; mount a narrower folder"));
    }
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    open_tree(&opened, "", flags).map_err(failed)
}

fn resolve(mount: &Mount) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let Some(within) = mount.within.as_ref().filter(|within| **within != mount.source) else {
        return rustix::fs::open(&mount.source, flags, Mode::empty());
    };
    let rest = mount.source.strip_prefix(within).map_err(|_| Errno::XDEV)?;
    let root = rustix::fs::open(within, flags, Mode::empty())?;
    // The kernel gives up on a `..` in a symlink if any mount or rename happens meanwhile.
    let attempt = || rustix::fs::openat2(&root, rest, flags, Mode::empty(), ResolveFlags::BENEATH);
    (0..16)
        .map(|_| attempt())
        .find(|result| !matches!(result, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}
