//! Opens, compares and copies single files in trees whose contents are untrusted, for `undo`. No symlink is
//! ever followed, and only folders and regular files are opened.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Metadata, Permissions};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use sandboxd_host::proc_fd_path;
use sandboxd_model::units::MIB;

/// The largest file that is read. A trust store or a user database is far smaller.
pub const MAX_FILE_BYTES: u64 = 16 * MIB;
/// The kernel's limit on an attribute's value, and on a file's list of attribute names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// A file's extended attributes, by name.
pub type Attributes = BTreeMap<String, Vec<u8>>;

/// A file of any type, and its metadata when it was found.
pub struct Node {
    handle: File,
    pub metadata: Metadata,
}

impl Node {
    /// Finds the file at a relative path, which is empty for `root` itself. A path through a symlink has
    /// none.
    pub fn find(root: BorrowedFd, path: &Path) -> io::Result<Option<Self>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let (path, resolve) = (Path::new(".").join(path), ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH);
        match rustix::fs::openat2(root, path, flags, Mode::empty(), resolve).map(File::from) {
            Ok(handle) => Ok(Some(Self { metadata: handle.metadata()?, handle })),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns a path that leads to this folder or regular file.
    pub fn path(&self) -> PathBuf {
        proc_fd_path(&self.handle)
    }

    pub fn owner(&self) -> (u32, u32) {
        (self.metadata.uid(), self.metadata.gid())
    }

    pub fn mode(&self) -> u32 {
        self.metadata.mode() & 0o7777
    }

    /// Returns the content, unless this is not a regular file or is too large.
    pub fn read(&self) -> io::Result<Option<Vec<u8>>> {
        (self.metadata.is_file() && self.metadata.len() <= MAX_FILE_BYTES)
            .then(|| fs::read(self.path()))
            .transpose()
    }

    /// Returns whether this is a folder or a regular file with nothing in it.
    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(match self.metadata.is_dir() {
            true => fs::read_dir(self.path())?.next().is_none(),
            false => self.metadata.is_file() && self.metadata.len() == 0,
        })
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        read_attributes(&self.path())
    }

    /// Returns whether both are folders, or regular files with the same content, and have the same owner,
    /// mode and attributes. The attributes that no Run can see do not count.
    pub fn equals(&self, other: &Self) -> io::Result<bool> {
        let visible = |node: &Self| {
            let attributes = node.attributes()?.into_iter();
            io::Result::Ok(Vec::from_iter(attributes.filter(|(name, _)| !name.starts_with("trusted."))))
        };
        if (self.metadata.mode(), self.owner()) != (other.metadata.mode(), other.owner()) {
            return Ok(false);
        }
        let content = self.read()?;
        let has_same_content = self.metadata.is_dir() || content.is_some() && content == other.read()?;
        Ok(has_same_content && visible(self)? == visible(other)?)
    }

    /// Gives this folder or regular file the modification time in `metadata`.
    pub fn set_time(&self, metadata: &Metadata) -> io::Result<()> {
        File::open(self.path())?.set_times(FileTimes::new().set_modified(metadata.modified()?))
    }

    /// Copies this file into `folder`, if it is a regular file or a symlink. `name` must not exist there.
    pub fn copy_to(&self, folder: &Self, name: &OsStr) -> io::Result<()> {
        let (path, (uid, gid)) = (folder.path().join(name), self.owner());
        if self.metadata.is_symlink() {
            let target = rustix::fs::readlinkat(&self.handle, "", [])?;
            symlink(OsStr::from_bytes(target.as_bytes()), &path)?;
            lchown(&path, Some(uid), Some(gid))?;
        } else if self.metadata.is_file() {
            let mut copy = File::create_new(&path)?;
            io::copy(&mut File::open(self.path())?, &mut copy)?;
            chown(&path, Some(uid), Some(gid))?;
            copy.set_permissions(Permissions::from_mode(self.mode()))?;
            copy.set_modified(self.metadata.modified()?)?;
        }
        Ok(())
    }
}

/// Reads the attributes of the folder or regular file at `path`. Names that are not UTF-8 are left out.
pub fn read_attributes(path: &Path) -> io::Result<Attributes> {
    let mut names = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
    rustix::fs::listxattr(path, spare_capacity(&mut names))?;
    let names = names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    let read = |name: &str| {
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
        rustix::fs::getxattr(path, name, spare_capacity(&mut value))?;
        value.shrink_to_fit();
        Ok((name.to_owned(), value))
    };
    names.filter(|name| !name.is_empty()).map(read).collect()
}
