//! Reads a tree that a hostile Run may have written, and may still be changing.
//!
//! Each step is relative to a descriptor, follows no symlink and crosses no mount. Only folders and regular
//! files are opened. A tree may have any depth, because a walk does not recurse and keeps one folder open. It
//! holds the names of the folders that it has yet to enter in memory.

use std::ffi::{CStr, CString, OsStr};
use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, SeekFrom, Statx, StatxFlags};
use rustix::io::Errno;
use rustix::path::Arg;

use sandboxd_host::proc_fd_path;
use sandboxd_model::clip;

/// The device numbers and the inode number of a file.
pub type FileId = (u32, u32, u64);

/// Anything in a folder that is not a folder itself.
pub struct Entry<'a> {
    pub folder: BorrowedFd<'a>,
    pub name: &'a CStr,
    pub stat: Statx,
}

impl Entry<'_> {
    /// Returns a path for the system calls that take no descriptor. Its last part may be a symlink.
    pub fn path(&self) -> PathBuf {
        proc_fd_path(&self.folder).join(OsStr::from_bytes(self.name.to_bytes()))
    }
}

/// The error for a tree that changed while it was read.
#[derive(Debug)]
pub struct Changed;

impl fmt::Display for Changed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the files changed while they were read")
    }
}

/// Returns whether `error` means that a tree changed while it was read, so that another attempt may succeed.
pub fn was_changing(error: &anyhow::Error) -> bool {
    error.is::<Changed>() || matches!(errno_of(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::EXIST))
}

pub fn is_out_of_space(error: &anyhow::Error) -> bool {
    errno_of(error) == Some(Errno::NOSPC)
}

/// Returns the system call's error that caused `error`, if one did.
fn errno_of(error: &anyhow::Error) -> Option<Errno> {
    let from_io = || error.downcast_ref::<io::Error>().and_then(Errno::from_io_error);
    error.downcast_ref::<Errno>().copied().or_else(from_io)
}

/// What a walk reports. A folder's files come before its subfolders.
pub enum Step<'a> {
    File(&'a Entry<'a>),
    /// The walk has entered the subfolder with this name.
    Enter(&'a CStr),
    /// The walk is done with a folder. The root is left too, although it is never entered.
    Leave {
        folder: BorrowedFd<'a>,
        stat: &'a Statx,
        is_root: bool,
    },
}

/// A folder on the path from the root to the current folder.
struct Level {
    name: CString,
    id: FileId,
    subfolders: Vec<CString>,
}

/// Calls `visit` for each step through the tree beneath `root`. An error names the folder where it happened.
pub fn walk(root: BorrowedFd, mut visit: impl FnMut(Step) -> Result<()>) -> Result<()> {
    let mut levels = Vec::new();
    walk_levels(root, &mut levels, &mut visit).with_context(|| {
        let names = Vec::from_iter(levels.iter().skip(1).take(100).map(|level| level.name.to_string_lossy()));
        format!("in the folder /{}", clip(&names.join("/"), 200))
    })
}

fn walk_levels(
    root: BorrowedFd,
    levels: &mut Vec<Level>,
    visit: &mut dyn FnMut(Step) -> Result<()>,
) -> Result<()> {
    let mut folder = open_folder(root, ".")?;
    read_folder(&folder, CString::default(), levels, visit)?;
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.subfolders.pop() {
            folder = open_folder(&folder, name.as_c_str())?;
            visit(Step::Enter(&name))?;
            read_folder(&folder, name, levels, visit)?;
            continue;
        }
        visit(Step::Leave { folder: folder.as_fd(), stat: &stat_of(&folder)?, is_root: levels.len() == 1 })?;
        levels.pop();
        if let Some(parent) = levels.last() {
            folder = open_folder(&folder, "..")?;
            ensure!(file_id(&stat_of(&folder)?) == parent.id, Changed);
        }
    }
    Ok(())
}

/// Visits the files in `folder`, and adds a level with its subfolders.
fn read_folder(
    folder: &OwnedFd,
    name: CString,
    levels: &mut Vec<Level>,
    visit: &mut dyn FnMut(Step) -> Result<()>,
) -> Result<()> {
    let depth = levels.len();
    levels.push(Level { name, id: file_id(&stat_of(folder)?), subfolders: Vec::new() });
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let stat = rustix::fs::statx(folder, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS)?;
        match file_type(&stat) {
            FileType::Directory => levels[depth].subfolders.push(name.to_owned()),
            _ => visit(Step::File(&Entry { folder: folder.as_fd(), name, stat }))?,
        }
    }
    Ok(())
}

pub fn open_folder(parent: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOATIME | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    Ok(rustix::fs::openat2(parent, name, flags, Mode::empty(), resolve)?)
}

/// Opens a regular file for reading. Its type is checked first, in case it has been replaced.
pub fn open_regular(folder: BorrowedFd, name: &CStr) -> Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = rustix::fs::openat(folder, name, flags, Mode::empty())?;
    ensure!(file_type(&stat_of(&handle)?) == FileType::RegularFile, Changed);
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(rustix::fs::open(proc_fd_path(&handle), flags, Mode::empty())?.into())
}

/// Returns the first range of `file` within `within` that is not a hole.
pub fn next_data(file: &File, within: Range<u64>) -> io::Result<Option<Range<u64>>> {
    if within.is_empty() {
        return Ok(None);
    }
    let start = match rustix::fs::seek(file, SeekFrom::Data(within.start)) {
        Err(Errno::NXIO) => return Ok(None),
        start => start?,
    };
    let data = start..rustix::fs::seek(file, SeekFrom::Hole(start))?.min(within.end);
    Ok((!data.is_empty()).then_some(data))
}

pub fn stat_of(opened: impl AsFd) -> io::Result<Statx> {
    Ok(rustix::fs::statx(opened, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?)
}

pub fn file_id(stat: &Statx) -> FileId {
    (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
}

pub fn file_type(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}
