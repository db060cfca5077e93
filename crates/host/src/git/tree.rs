//! Walks and reads the source of a mount as a Run sees it, for `scan` and `quarantine`.
//!
//! Other Runs may be changing the source at the same time, so no symlink in it is followed.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::proc_fd_path;
use crate::tree_walk::PendingFolders;
use sandboxd_model::clip;

/// The source of one mount.
#[derive(Clone, Copy)]
pub struct MountTree<'a> {
    /// The source's real path on the host.
    pub source: &'a Path,
    /// A detached mount of the source.
    pub root: BorrowedFd<'a>,
}

/// Identifies a file on one filesystem by its inode and creation time, which survive a rename and a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(u64, Option<SystemTime>);

impl FileId {
    pub fn from_metadata(metadata: &Metadata) -> Self {
        Self(metadata.ino(), metadata.created().ok())
    }
}

impl MountTree<'_> {
    /// Opens a path within the tree, without following a symlink at its end. An empty path opens the root.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        match path.as_os_str().is_empty() {
            true => Ok(self.root.try_clone_to_owned()?.into()),
            false => open_beneath(self.root, path),
        }
    }

    /// Calls `visit` with each folder and its path within the tree, and enters those for which it returns
    /// true. A folder that cannot be read does not end the walk. The first such error is returned afterwards.
    pub fn walk(&self, mut visit: impl FnMut(&Path, &File) -> bool) -> io::Result<()> {
        let mut pending = PendingFolders::starting_at(Path::new(""));
        let mut outcome = Ok(());
        while let Some(path) = pending.pop() {
            let mut enter = || {
                let folder = self.open(&path)?;
                if folder.metadata()?.is_dir() && visit(&path, &folder) {
                    for_each_entry(&folder, |name, kind, _| {
                        if matches!(kind, FileType::Directory | FileType::Unknown) {
                            pending.push(&path, name.into());
                        }
                    })?;
                }
                io::Result::Ok(())
            };
            if let Err(error) = enter()
                && !is_gone(&error)
                && outcome.is_ok()
            {
                let shown = clip(&self.source.join(&path).to_string_lossy(), 300);
                outcome = Err(io::Error::new(error.kind(), format!("cannot search {shown:?}: {error}")));
            }
        }
        outcome
    }
}

/// Whether the error means that a path no longer leads to anything.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

/// Opens `path` beneath `folder` as an `O_PATH` descriptor, which cannot be read. So opening a device or a
/// pipe has no side effect.
pub fn open_beneath(folder: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(folder, path.as_ref(), flags, Mode::empty(), resolve)?.into())
}

/// Calls `visit` with the name, the type and the inode number of each entry.
pub fn for_each_entry(folder: &File, mut visit: impl FnMut(&OsStr, FileType, u64)) -> io::Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    for entry in Dir::new(rustix::fs::openat(folder, ".", flags, Mode::empty())?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            visit(name, entry.file_type(), entry.ino());
        }
    }
    Ok(())
}

/// Whether `folder` has an entry `name`. The filesystem looks the name up, so its own rules on letter case
/// apply.
pub fn has_entry(folder: &File, name: &str) -> bool {
    rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// Whether git could treat the folder as a git directory, whatever its name is.
pub fn is_git_dir(folder: &File) -> bool {
    has_entry(folder, "HEAD")
        && (has_entry(folder, "commondir") || (has_entry(folder, "objects") && has_entry(folder, "refs")))
}

/// Opens the file behind an `O_PATH` descriptor for reading, if it is a regular file.
pub fn reopen(handle: &File) -> Option<File> {
    handle.metadata().ok()?.is_file().then(|| File::open(proc_fd_path(handle)).ok())?
}

/// Reads the file behind an `O_PATH` descriptor. Returns `None` unless it is a regular file of at most 4 MiB.
pub fn read_small(handle: &File) -> Option<Vec<u8>> {
    const LIMIT: usize = 4 << 20;
    let mut content = Vec::new();
    reopen(handle)?.take(LIMIT as u64 + 1).read_to_end(&mut content).ok()?;
    (content.len() <= LIMIT).then_some(content)
}
