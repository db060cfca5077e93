//! Opens and creates paths in a root filesystem whose contents are untrusted, and [marks] what it creates.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FsWord, Gid, Mode, OFlags, ResolveFlags, Uid, XattrFlags, fchown, fsetxattr, fstatfs,
    mkdirat, openat, openat2, readlinkat, unlinkat,
};
use rustix::io::Errno;
use sandboxd_proto::marks;

/// The pseudo-filesystems whose files [`open_in_run`] refuses to open.
const KERNEL_FILESYSTEMS: [FsWord; 5] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
    libc::DEVPTS_SUPER_MAGIC,
];

/// Opens a path in the Run's root safely.
///
/// Any part of the path may be a symlink from the image, and this process may still be root on the host. So
/// this function follows no magic link in /proc, where the agent's own descriptors lead to the host, and it
/// refuses files on the kernel's pseudo-filesystems.
pub fn open_in_run(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::from_raw_mode(0o644) } else { Mode::empty() };
    let file = openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS)?;
    if KERNEL_FILESYSTEMS.contains(&fstatfs(&file)?.f_type) { Err(Errno::PERM) } else { Ok(file) }
}

/// Opens a regular file in the Run for reading, with the precautions of [`open_in_run`]. It never opens a
/// named pipe, which would block despite `O_NONBLOCK` while a process holds the pipe's lock.
pub fn open_regular_in_run(path: &Path) -> io::Result<File> {
    let handle = File::from(open_in_run(path, OFlags::PATH)?);
    if !handle.metadata()?.is_file() {
        return Err(Errno::NXIO.into());
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match rustix::fs::open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty()) {
        // A microVM's init is not in the Run's /proc. It reads files only while the Run's calls cannot run.
        Err(Errno::NOENT) => open_in_run(path, flags),
        reopened => reopened,
    };
    Ok(file?.into())
}

/// Opens a folder in the Run, first creating it and its parents if they are missing. New folders belong to
/// `owner`, which is a (uid, gid) on the host.
pub fn make_folder(path: impl AsRef<Path>, owner: Option<(u32, u32)>) -> io::Result<OwnedFd> {
    let path = path.as_ref();
    match (open_in_run(path, OFlags::PATH | OFlags::DIRECTORY), path.parent(), path.file_name()) {
        (Err(Errno::NOENT), Some(parent), Some(name)) => {
            let above = make_folder(parent, owner)?;
            // The name may be a dangling symlink, in which case its target is created. The recursion ends,
            // because a symlink loop would have made the open fail with ELOOP.
            if let Ok(target) = readlinkat(&above, name, []) {
                return make_folder(parent.join(OsStr::from_bytes(target.as_bytes())), owner);
            }
            mkdirat(above, name, Mode::from_raw_mode(0o755))?;
            let folder = open_in_run(path, OFlags::DIRECTORY | OFlags::NOFOLLOW)?;
            mark(&folder, marks::CREATED, name.as_bytes());
            if let Some((uid, gid)) = owner {
                fchown(&folder, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
            }
            Ok(folder)
        }
        (opened, ..) => Ok(opened?),
    }
}

/// Opens a folder in the Run for use as a mount point, first creating it if it is missing. A symlink must not
/// lead to one of the `reserved` folders, the root or /dev, because the agent relies on the files there.
pub fn make_mount_point(path: &str, reserved: &[&str]) -> io::Result<OwnedFd> {
    let folder = make_folder(path, None)?;
    let identity = |found: rustix::fs::Stat| (found.st_dev, found.st_ino);
    let found = Ok(identity(rustix::fs::fstat(&folder)?));
    let is_reserved = ["/", "/dev"]
        .iter()
        .chain(reserved)
        .any(|reserved| rustix::fs::stat(*reserved).map(identity) == found);
    if is_reserved { Err(Errno::PERM.into()) } else { Ok(folder) }
}

/// Opens a file in the Run for use as a mount point, first creating it and its parents if they are missing.
pub fn make_file(path: &str) -> io::Result<OwnedFd> {
    let path = Path::new(path);
    make_folder(path.parent().unwrap_or(path), None)?;
    match open_in_run(path, OFlags::PATH) {
        Err(Errno::NOENT) => {
            let file = open_in_run(path, OFlags::CREATE | OFlags::EXCL)?;
            mark(&file, marks::CREATED, path.file_name().unwrap_or_default().as_bytes());
            Ok(file)
        }
        opened => Ok(opened?),
    }
}

/// Opens a real folder for reading, replacing any symlink or file that the image has at `path`. Through a
/// symlink, /proc could be mounted in one place and masked in another.
pub fn make_real_folder(path: &str) -> io::Result<OwnedFd> {
    let open = || open_in_run(path.as_ref(), OFlags::DIRECTORY | OFlags::NOFOLLOW);
    if let Ok(folder) = open() {
        return Ok(folder);
    }
    let (parent, name) = path.rsplit_once('/').unwrap_or_default();
    match unlinkat(make_folder(format!("{parent}/"), None)?, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => make_folder(path, None),
        Err(error) => Err(error.into()),
    }
}

/// Creates an empty file. Whatever the image has under that name is unlinked first, so a symlink is never
/// followed.
pub fn replace_file(folder: &OwnedFd, name: &str) -> io::Result<File> {
    let _ = unlinkat(folder, name, AtFlags::empty());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::from_raw_mode(0o644))?.into())
}

pub fn is_in_overlay(file: impl AsFd) -> bool {
    fstatfs(file).is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}

/// Sets one of the [marks] on a file that was not opened with `O_PATH`. A file in a mount is the host's, and
/// gets none.
pub fn mark(file: impl AsFd, name: &str, value: impl AsRef<[u8]>) {
    if is_in_overlay(&file) {
        // The disk of a microVM's snapshot may be full, and its Run must still start.
        let _ = fsetxattr(file, name, value.as_ref(), XattrFlags::empty());
    }
}

/// Like [`mark`], for the folder at `path`.
pub fn mark_folder(path: &str, name: &str, value: impl AsRef<[u8]>) -> io::Result<()> {
    mark(open_in_run(path.as_ref(), OFlags::DIRECTORY)?, name, value);
    Ok(())
}
