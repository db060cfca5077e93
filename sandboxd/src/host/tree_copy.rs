//! Copies a folder that others may be changing, with no more rights than its owner has.
//!
//! Each step goes from a descriptor by one name and follows no symlink, so nothing can lead it outside.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::path_of;

/// Each level holds descriptors and stack.
const MAX_DEPTH: usize = 128;
/// What is left out takes no room, so a full drive alone would not bound the work.
const MAX_LEFT_OUT: u64 = 100_000;
/// A pipe must not block the open, if one has been put in a file's place.
const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Copies the folder or file `source` to `name` in `parent`. All of the copy is the owner's, and none of it is
/// setuid or setgid. Returns how many entries were left out: devices, sockets, pipes, and what the owner may not read.
pub fn copy_as_owner(source: &OwnedFd, parent: &OwnedFd, name: &str) -> io::Result<u64> {
    let status = fs::fstat(source)?;
    let (uid, gid) = (Uid::from_raw(status.st_uid), Gid::from_raw(status.st_gid));
    fs::chownat(parent, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
    let copy = || {
        take_rights_of(uid, gid)?;
        let mut left_out = 0;
        let source = fs::openat(CWD, path_of(source), READ, Mode::empty())?;
        copy_opened(source, parent, &CString::new(name)?, 0, &mut left_out).map(|()| left_out)
    };
    // On a thread of its own, which never gets its rights back.
    std::thread::scope(|scope| scope.spawn(copy).join()).map_err(|_| io::Error::other("the copy panicked"))?
}

/// For files only. With the owner's real uid, the owner could signal the daemon.
fn take_rights_of(uid: Uid, gid: Gid) -> io::Result<()> {
    thread::set_thread_groups(&[])?;
    nix::unistd::setfsgid(gid.as_raw().into());
    nix::unistd::setfsuid(uid.as_raw().into());
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // Those two calls report no failure, but each returns the id that was in force.
    let in_force =
        (nix::unistd::setfsuid(u32::MAX.into()).as_raw(), nix::unistd::setfsgid(u32::MAX.into()).as_raw());
    if in_force == (uid.as_raw(), gid.as_raw()) { Ok(()) } else { Err(Errno::PERM.into()) }
}

fn copy_opened(
    source: OwnedFd,
    parent: &OwnedFd,
    name: &CStr,
    depth: usize,
    left_out: &mut u64,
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
            let copy = fs::openat(parent, name, READ | OFlags::DIRECTORY, Mode::empty())?;
            copy_entries(source, &copy, depth + 1, left_out)?;
            copy
        }
        _ => return Err(Errno::NXIO.into()),
    };
    fs::fchmod(&copy, Mode::from_raw_mode(status.st_mode & 0o777))?;
    Ok(fs::futimens(&copy, &times(&status))?)
}

fn copy_entries(source: OwnedFd, copy: &OwnedFd, depth: usize, left_out: &mut u64) -> io::Result<()> {
    for entry in Dir::new(source.try_clone()?)? {
        let entry = entry?;
        if *left_out > MAX_LEFT_OUT {
            return Err(io::Error::other(format!(
                "more than {MAX_LEFT_OUT} of its entries would be left out"
            )));
        }
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match copy_entry(&source, copy, name, depth, left_out)
            .map_err(|error| (Errno::from_io_error(&error), error))
        {
            // What has been removed meanwhile is no loss, and what has been replaced may be listed twice.
            Ok(()) | Err((Some(Errno::NOENT | Errno::EXIST), _)) => {}
            Err((Some(Errno::ACCESS | Errno::PERM | Errno::NXIO | Errno::LOOP), _)) => *left_out += 1,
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
    left_out: &mut u64,
) -> io::Result<()> {
    let status = fs::statat(source, name, AtFlags::SYMLINK_NOFOLLOW)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::Symlink => {
            fs::symlinkat(fs::readlinkat(source, name, Vec::new())?, copy, name)?;
            Ok(fs::utimensat(copy, name, &times(&status), AtFlags::SYMLINK_NOFOLLOW)?)
        }
        FileType::RegularFile | FileType::Directory => copy_opened(
            fs::openat(source, name, READ | OFlags::NOFOLLOW, Mode::empty())?,
            copy,
            name,
            depth,
            left_out,
        ),
        _ => Err(Errno::NXIO.into()),
    }
}

/// Build tools go by them.
fn times(status: &Stat) -> Timestamps {
    let modified = Timespec { tv_sec: status.st_mtime, tv_nsec: status.st_mtime_nsec as _ };
    Timestamps { last_access: modified, last_modification: modified }
}
