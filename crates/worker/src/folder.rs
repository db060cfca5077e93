//! Opens folders within a root filesystem, and turns the errors of file operations into the daemon's errors.
//!
//! The kernel resolves each folder as if that root were `/`. So a symlink leads where it would lead in a Run.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Dir, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::metadata::{modified, times};
use sandboxd_host::open_in_root_with;
use sandboxd_model::Error;
use sandboxd_parsers::image::bad_image;
use sandboxd_parsers::image::tarball::display_path;

pub const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const MAX_DEPTH: usize = 256;
/// The errors that are the host's fault, and not the image's.
const HOST_ERRORS: [Errno; 6] =
    [Errno::IO, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOSPC, Errno::ROFS];

pub struct Folder {
    pub fd: OwnedFd,
    /// The folder's status at the time when it was opened.
    pub stat: Stat,
}

impl Folder {
    /// Opens the folder at `path` in `root`. `resolve` adds restrictions.
    pub fn open(root: BorrowedFd, path: &Path, resolve: ResolveFlags) -> rustix::io::Result<Self> {
        Self::new(open_in_root_with(root, &Path::new(".").join(path), FOLDER_FLAGS, resolve)?)
    }

    fn new(fd: OwnedFd) -> rustix::io::Result<Self> {
        Ok(Self { stat: fs::fstat(&fd)?, fd })
    }

    /// Opens the subfolder `name`. Returns `None` if it is missing or is not a folder, which includes a
    /// symlink.
    pub fn child(&self, name: &OsStr) -> rustix::io::Result<Option<Self>> {
        match fs::openat(&self.fd, name, FOLDER_FLAGS | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => Self::new(opened?).map(Some),
        }
    }

    /// Returns the sorted names of the folder's entries.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&self.fd)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => names.push(OsStr::from_bytes(name).to_owned()),
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    /// Restores the modification time that the folder had when it was opened. A folder must keep the time
    /// from its own tar member, whatever is put in it afterwards.
    pub fn restore_time(&self) -> io::Result<()> {
        Ok(fs::futimens(&self.fd, &times(modified(&self.stat)))?)
    }
}

pub fn check_depth(depth: usize) -> io::Result<()> {
    if depth > MAX_DEPTH {
        Err(io::Error::other(format!("it is over {MAX_DEPTH} folders deep")))
    } else {
        Ok(())
    }
}

/// Converts an error that happened at `path`. It blames the image, unless the host is at fault.
pub fn error_at(path: &[u8], error: io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(typed) => typed,
        Err(error) if Errno::from_io_error(&error).is_some_and(|errno| HOST_ERRORS.contains(&errno)) => {
            anyhow::Error::from(error).context("access the image's files").into()
        }
        Err(error) => bad_image(format!("\"{}\": {error}", display_path(path))),
    }
}
