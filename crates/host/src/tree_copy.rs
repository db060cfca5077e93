//! Copies the source of a mount for a microVM, with no more rights than the source's owner has.
//!
//! Other processes may be changing the source. So each step opens a single name relative to a descriptor and
//! follows no symlink, and nothing can lead the copy outside the source.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::proc_fd_path;

/// The depth is limited because each level holds descriptors and stack space.
const MAX_DEPTH: usize = 128;
/// The most entries that may be skipped. They take no space, so the drive's size alone would not limit the
/// work.
const MAX_SKIPPED: u64 = 100_000;
/// The flags for opening a source. `NONBLOCK` keeps the open from blocking if a file has been replaced by a
/// pipe.
const READ_FLAGS: OFlags =
    OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Copies the folder or file `source` to `name` in `parent`. The whole copy belongs to the source's owner,
/// and has no setuid or setgid bits. Returns how many entries were skipped: devices, sockets, pipes, and
/// whatever the owner may not read.
pub fn copy_as_owner(source: &OwnedFd, parent: &OwnedFd, name: &str) -> io::Result<u64> {
    let status = fs::fstat(source)?;
    let (uid, gid) = (Uid::from_raw(status.st_uid), Gid::from_raw(status.st_gid));
    fs::chownat(parent, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
    let copy = || {
        switch_fs_ids(uid, gid)?;
        let mut skipped = 0;
        let source = fs::openat(CWD, proc_fd_path(source), READ_FLAGS, Mode::empty())?;
        copy_opened(source, parent, &CString::new(name)?, 0, &mut skipped).map(|()| skipped)
    };
    // The copy runs on its own thread, because the thread can never get its privileges back.
    std::thread::scope(|scope| scope.spawn(copy).join()).map_err(|_| io::Error::other("the copy panicked"))?
}

/// Gives the calling thread the file access rights of `uid` and `gid`, and drops its capabilities. Only the
/// filesystem ids change, because with that user's real uid the user could send signals to the daemon.
fn switch_fs_ids(uid: Uid, gid: Gid) -> io::Result<()> {
    thread::set_thread_groups(&[])?;
    nix::unistd::setfsgid(gid.as_raw().into());
    nix::unistd::setfsuid(uid.as_raw().into());
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // `setfsuid` and `setfsgid` report no failure, but they return the previous id. So call them with an
    // invalid id to read the ids that are in force.
    let in_force =
        (nix::unistd::setfsuid(u32::MAX.into()).as_raw(), nix::unistd::setfsgid(u32::MAX.into()).as_raw());
    if in_force == (uid.as_raw(), gid.as_raw()) { Ok(()) } else { Err(Errno::PERM.into()) }
}

fn copy_opened(
    source: OwnedFd,
    parent: &OwnedFd,
    name: &CStr,
    depth: usize,
    skipped: &mut u64,
) -> io::Result<()> {
    let status = fs::fstat(&source)?;
    let copy = match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut copy = File::from(fs::openat(parent, name, flags, Mode::RUSR)?);
            io::copy(&mut File::from(source), &mut copy)?;
            copy.into()
        }
        FileType::Directory if depth == MAX_DEPTH => {
            return Err(io::Error::other(format!("its folders are more than {MAX_DEPTH} deep")));
        }
        FileType::Directory => {
            fs::mkdirat(parent, name, Mode::RWXU)?;
            let copy = fs::openat(parent, name, READ_FLAGS | OFlags::DIRECTORY, Mode::empty())?;
            copy_entries(source, &copy, depth + 1, skipped)?;
            copy
        }
        _ => return Err(Errno::NXIO.into()),
    };
    fs::fchmod(&copy, Mode::from_raw_mode(status.st_mode & 0o777))?;
    Ok(fs::futimens(&copy, &times(&status))?)
}

fn copy_entries(source: OwnedFd, copy: &OwnedFd, depth: usize, skipped: &mut u64) -> io::Result<()> {
    for entry in Dir::new(source.try_clone()?)? {
        let entry = entry?;
        if *skipped > MAX_SKIPPED {
            return Err(io::Error::other(format!(
                "more than {MAX_SKIPPED} of its entries would be left out"
            )));
        }
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match copy_entry(&source, copy, name, depth, skipped)
            .map_err(|error| (Errno::from_io_error(&error), error))
        {
            // An entry that was removed meanwhile is not missed, and an entry that was replaced may be listed
            // twice.
            Ok(()) | Err((Some(Errno::NOENT | Errno::EXIST), _)) => {}
            Err((Some(Errno::ACCESS | Errno::PERM | Errno::NXIO | Errno::LOOP), _)) => *skipped += 1,
            Err((_, error)) => return Err(error),
        }
    }
    Ok(())
}

fn copy_entry(
    source: &OwnedFd,
    copy: &OwnedFd,
    name: &CStr,
    depth: usize,
    skipped: &mut u64,
) -> io::Result<()> {
    let status = fs::statat(source, name, AtFlags::SYMLINK_NOFOLLOW)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::Symlink => {
            fs::symlinkat(fs::readlinkat(source, name, Vec::new())?, copy, name)?;
            Ok(fs::utimensat(copy, name, &times(&status), AtFlags::SYMLINK_NOFOLLOW)?)
        }
        FileType::RegularFile | FileType::Directory => copy_opened(
            fs::openat(source, name, READ_FLAGS | OFlags::NOFOLLOW, Mode::empty())?,
            copy,
            name,
            depth,
            skipped,
        ),
        _ => Err(Errno::NXIO.into()),
    }
}

/// Returns the timestamps for a copy. The modification time is kept because build tools depend on it.
fn times(status: &Stat) -> Timestamps {
    let modified = Timespec { tv_sec: status.st_mtime, tv_nsec: status.st_mtime_nsec as _ };
    Timestamps { last_access: modified, last_modification: modified }
}
