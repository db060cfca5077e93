//! Reads git's small files by their paths on the host, for `scan` and `quarantine`. Unlike `tree`, this follows
//! symlinks, as git does.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::tree::read_small;

pub fn open_path(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Reads a small file. A file whose size is zero is not read, because files in /proc report that size and
/// reading some of them blocks.
pub fn read(path: &Path) -> Option<Vec<u8>> {
    read_small(&open_path(path).ok().filter(|file| file.metadata().is_ok_and(|found| found.len() > 0))?)
}

/// Reads a file that holds one path after `prefix`.
pub fn read_path(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let content = read(file)?;
    let mut path = content.strip_prefix(prefix)?;
    while let [start @ .., b'\n' | b'\r'] = path {
        path = start;
    }
    (!path.is_empty()).then(|| as_path(path).into())
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
