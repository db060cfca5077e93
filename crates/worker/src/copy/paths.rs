//! Resolves the paths of an instruction inside a root filesystem, which neither `..` nor a symlink can leave.
//!
//! The resulting paths are relative to that root, and the empty path is the root itself.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, ResolveFlags};
use rustix::io::Errno;

use crate::folder::Folder;

/// The kernel's limit on the symlinks in one path.
const MAX_SYMLINKS: usize = 40;

/// Returns the path without symlinks to which `path` leads. Nothing needs to exist there.
pub fn resolve(root: BorrowedFd, path: &Path) -> io::Result<PathBuf> {
    let (mut resolved, mut symlinks_left) = (PathBuf::new(), MAX_SYMLINKS);
    follow(root, &mut resolved, path, &mut symlinks_left).map(|()| resolved)
}

fn follow(
    root: BorrowedFd,
    resolved: &mut PathBuf,
    path: &Path,
    symlinks_left: &mut usize,
) -> io::Result<()> {
    for part in path.components() {
        match part {
            Component::RootDir => resolved.clear(),
            Component::ParentDir => _ = resolved.pop(),
            Component::Normal(name) => {
                match open(root, resolved).and_then(|folder| fs::readlinkat(&folder.fd, name, [])) {
                    Err(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => resolved.push(name),
                    target => {
                        *symlinks_left = symlinks_left.checked_sub(1).ok_or(Errno::LOOP)?;
                        follow(
                            root,
                            resolved,
                            Path::new(OsStr::from_bytes(target?.as_bytes())),
                            symlinks_left,
                        )?;
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// Opens the folder at a path that has no symlinks.
pub fn open(root: BorrowedFd, path: &Path) -> rustix::io::Result<Folder> {
    Folder::open(root, path, ResolveFlags::NO_SYMLINKS)
}

/// Returns the type of what is at `path`, without following its last name.
pub fn kind_at(root: BorrowedFd, path: &Path) -> io::Result<Option<FileType>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        return Ok(Some(FileType::Directory));
    };
    let folder = Folder::open(root, parent, ResolveFlags::empty());
    match folder.and_then(|folder| fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW)) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        stat => Ok(Some(FileType::from_raw_mode(stat?.st_mode))),
    }
}

pub fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
