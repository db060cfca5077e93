//! Copies files into and out of a data folder, for `data_folder`.
//!
//! The folder's server is not trusted, and may be changing the files meanwhile. So each step opens one name
//! relative to a descriptor and follows no symlink. Only folders and regular files are copied, and the copies
//! are private and not executable.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;

use sandboxd_host::proc_fd_path;
use sandboxd_model::clip;

/// The depth is limited because each level holds descriptors and stack space.
const MAX_DEPTH: usize = 64;
/// The space that each entry counts for, in addition to its contents.
const ENTRY_BYTES: u64 = 4096;
const MAX_NAMED: usize = 10;
/// `NONBLOCK` keeps the open from blocking if a file has been replaced by a pipe.
const READ_FLAGS: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// The entries that a copy has left out.
#[derive(Default)]
pub struct Skipped {
    pub count: u64,
    /// The first few paths, each with the reason.
    pub examples: Vec<(PathBuf, &'static str)>,
}

pub struct FileCopy {
    bytes_left: u64,
    replaces_files: bool,
    pub skipped: Skipped,
}

impl FileCopy {
    pub fn new(max_bytes: u64, replaces_files: bool) -> Self {
        Self { bytes_left: max_bytes, replaces_files, skipped: Skipped::default() }
    }

    /// Copies the entries of the folder `from` into the folder `to`. `path` is that of both within the copy.
    pub fn copy_folder(&mut self, from: &OwnedFd, to: &OwnedFd, path: &Path) -> Result<()> {
        for entry in fs::read_dir(proc_fd_path(from))? {
            let entry = entry?;
            let (path, kind) = (path.join(entry.file_name()), entry.file_type()?);
            let left_out = match kind.is_dir() || kind.is_file() {
                true => self.copy_entry(from, to, &path)?,
                false => Some("it is neither a file nor a folder"),
            };
            if let Some(why) = left_out {
                self.skipped.count += 1;
                self.skipped.examples.push((path, why));
                self.skipped.examples.truncate(MAX_NAMED);
            }
        }
        Ok(())
    }

    /// Copies one entry, or returns the reason for leaving it out.
    fn copy_entry(&mut self, from: &OwnedFd, to: &OwnedFd, path: &Path) -> Result<Option<&'static str>> {
        let source = match openat(from, name_of(path), READ_FLAGS, Mode::empty()) {
            Err(Errno::NOENT | Errno::LOOP | Errno::NXIO) => return Ok(Some("it changed during the copy")),
            opened => File::from(opened.with_context(|| describe(path))?),
        };
        let metadata = source.metadata()?;
        let length = if metadata.is_file() { metadata.len() } else { 0 };
        let Some(bytes_left) = self.bytes_left.checked_sub(length + ENTRY_BYTES) else {
            return Ok(Some("the copy would be over twice the size of the data folder"));
        };
        self.bytes_left = bytes_left;
        if metadata.is_file() {
            self.write_file(source.take(length), to, path)?;
        } else if !metadata.is_dir() {
            return Ok(Some("it changed during the copy"));
        } else if path.iter().count() > MAX_DEPTH {
            return Ok(Some("it is nested too deeply"));
        } else {
            // If this fails and the folder does not exist, opening it reports that.
            let _ = mkdirat(to, name_of(path), Mode::RWXU);
            let copy = openat(to, name_of(path), READ_FLAGS | OFlags::DIRECTORY, Mode::empty());
            self.copy_folder(&source.into(), &copy.with_context(|| describe(path))?, path)?;
        }
        Ok(None)
    }

    /// Writes a file in the folder `to`, atomically and durably. Its name is the last part of `path`.
    pub fn write_file(&self, mut contents: impl Read, to: &OwnedFd, path: &Path) -> Result<()> {
        let mut write = || {
            let (folder, name) = (proc_fd_path(to), name_of(path));
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            io::copy(&mut contents, file.as_file_mut())?;
            file.as_file().sync_all()?;
            match self.replaces_files {
                true => file.persist(folder.join(name))?,
                false => file.persist_noclobber(folder.join(name))?,
            };
            File::open(folder)?.sync_all()
        };
        write().with_context(|| describe(path))
    }
}

fn name_of(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

fn describe(path: &Path) -> String {
    format!("copy {}", clip(&path.to_string_lossy(), 200))
}
