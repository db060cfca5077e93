//! Adds the members of an archive to a root filesystem, and applies a layer's whiteouts.
//!
//! The root is usually a scratch overlay, so deleting a file here makes overlayfs write its own whiteout. The
//! last component of a path is never followed.

use std::cell::Cell;
use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use tar::EntryType;

use super::folder::{FOLDER_FLAGS, Folder, check_depth, error_at};
use super::limits::{Meter, add_high_ids};
use super::metadata::{apply_metadata, clear_attributes, owner, read_attributes, times, valid_id};
use sandboxd_model::Result;
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::tarball::Member;

/// The prefix of a whiteout, which is a member that deletes the file of that name from the lower layers.
pub const WHITEOUT: &[u8] = b".wh.";
/// The name of the whiteout that deletes everything that the lower layers have in its folder.
const OPAQUE: &[u8] = b".wh..wh..opq";
const FOLDER_MODE: u32 = 0o755;

/// A root filesystem to which one layer is being added.
pub struct Tree<'a> {
    root: BorrowedFd<'a>,
    meter: &'a Meter,
    applies_whiteouts: bool,
    /// The uid and gid of the folders that are created because a path implies them.
    pub implied_owner: [u32; 2],
    /// The mode of those folders.
    pub implied_mode: u32,
    /// The owners and groups of the new files that are not among the ids that every Run has.
    pub high_ids: BTreeSet<u32>,
    /// The entries that the layer has created, which its own whiteouts must not delete. Each is stored as a
    /// hash of its folder and its name.
    in_current_layer: HashSet<u64>,
    /// The files of lower layers that overlayfs has copied into this layer, because a hard link names them.
    copied_up: HashSet<u64>,
    /// The inode numbers of the folders that have had a member of their own.
    listed_folders: HashSet<u64>,
    /// Whether a member so far could have had another effect on other lower layers.
    uses_lower_layers: Cell<bool>,
    hasher: RandomState,
    buffer: Vec<u8>,
}

/// Which entries a removal deletes: all of them, or only those that came from lower layers.
#[derive(Clone, Copy, PartialEq)]
enum Removal {
    All,
    LowerLayers,
}

impl<'a> Tree<'a> {
    pub fn new(root: BorrowedFd<'a>, meter: &'a Meter, applies_whiteouts: bool) -> Self {
        Self {
            root,
            meter,
            applies_whiteouts,
            implied_owner: [0, 0],
            implied_mode: FOLDER_MODE,
            high_ids: BTreeSet::new(),
            in_current_layer: HashSet::new(),
            copied_up: HashSet::new(),
            listed_folders: HashSet::new(),
            uses_lower_layers: Cell::new(false),
            hasher: RandomState::new(),
            buffer: vec![0; BUFFER_BYTES],
        }
    }

    /// Counts a member against the limits, and adds it. It replaces what is at its path, except that a folder
    /// is merged with a folder.
    pub fn add_member(&mut self, member: &Member, content: &mut impl Read) -> Result<()> {
        self.meter.count(member.size, 1)?;
        add_high_ids(&mut self.high_ids, [member.uid, member.gid].map(valid_id))?;
        self.add(member, content).map_err(|error| error_at(&member.path, error))
    }

    /// Whether a member so far has given the root folder its mode and owner.
    pub fn lists_root(&self) -> io::Result<bool> {
        Ok(self.listed_folders.contains(&fs::fstat(self.root)?.st_ino))
    }

    /// Whether the changes so far are right only on top of these lower layers.
    pub fn depends_on_parents(&self) -> io::Result<bool> {
        // Few layers list the root folder, so it counts only if it has inherited something unusual.
        let root = fs::fstat(self.root)?;
        let is_plain = (root.st_uid, root.st_gid, root.st_mode & 0o7777) == (0, 0, FOLDER_MODE)
            && read_attributes(self.root)?.is_empty();
        Ok(self.uses_lower_layers.get() || !(is_plain || self.lists_root()?))
    }

    fn add(&mut self, member: &Member, content: &mut impl Read) -> io::Result<()> {
        let path = checked_path(&member.path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return match member.kind {
                EntryType::Directory => self.update_folder(&self.open(Path::new(""))?, member),
                _ => Err(io::Error::other("the root must be a folder")),
            };
        };
        if let Some(target) = name.as_bytes().strip_prefix(WHITEOUT).filter(|_| self.applies_whiteouts) {
            self.uses_lower_layers.set(true);
            return self
                .apply_whiteout(parent, (name.as_bytes() != OPAQUE).then(|| OsStr::from_bytes(target)));
        }
        let folder = self.open_listed(parent).map_or_else(|| self.make_folder(parent), Ok)?;
        match member.kind.is_dir().then(|| folder.child(name)).transpose()?.flatten() {
            Some(existing) => self.update_folder(&existing, member)?,
            None => {
                // A folder that replaces a file becomes opaque, and would hide what other layers have in it.
                if self.remove(&folder, name, Removal::All, 0)? && member.kind.is_dir() {
                    self.uses_lower_layers.set(true);
                }
                self.create(&folder.fd, name, member, content)?;
            }
        }
        self.in_current_layer.insert(self.entry_key(&folder, name));
        folder.restore_time()
    }

    fn update_folder(&mut self, folder: &Folder, member: &Member) -> io::Result<()> {
        self.listed_folders.insert(folder.stat.st_ino);
        clear_attributes(&folder.fd).and_then(|()| apply_metadata(&folder.fd, member))
    }

    fn create(
        &mut self,
        folder: &OwnedFd,
        name: &OsStr,
        member: &Member,
        content: &mut impl Read,
    ) -> io::Result<()> {
        match member.kind {
            EntryType::Regular => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(fs::openat(folder, name, flags, Mode::empty())?);
                while let count @ 1.. = content.read(&mut self.buffer)? {
                    file.write_all(&self.buffer[..count])?;
                }
                apply_metadata(file, member)
            }
            EntryType::Directory => {
                let created = make_subfolder(folder, name)?;
                self.listed_folders.insert(fs::fstat(&created)?.st_ino);
                apply_metadata(created, member)
            }
            EntryType::Fifo => {
                fs::mknodat(folder, name, FileType::Fifo, Mode::empty(), 0)?;
                let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                apply_metadata(fs::openat(folder, name, flags, Mode::empty())?, member)
            }
            EntryType::Symlink => {
                let (uid, gid) = owner(member);
                fs::symlinkat(&member.link[..], folder, name)?;
                fs::chownat(folder, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(fs::utimensat(folder, name, &times(member.modified), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            EntryType::Link => {
                let target = checked_path(&member.link)?;
                let (from, old_name) = target.parent().zip(target.file_name()).ok_or(Errno::PERM)?;
                let from = self.open_listed(from).map_or_else(|| self.open(from), Ok)?;
                let key = self.entry_key(&from, old_name);
                if !self.in_current_layer.contains(&key) && self.copied_up.insert(key) {
                    self.uses_lower_layers.set(true);
                    let size = fs::statat(&from.fd, old_name, AtFlags::SYMLINK_NOFOLLOW)?.st_size;
                    self.count(size as u64, 0)?;
                }
                Ok(fs::linkat(from.fd, old_name, folder, name, AtFlags::empty())?)
            }
            // Devices are skipped. A Run has its own /dev, and overlayfs treats some device nodes as
            // whiteouts. The member still deletes what was at its path.
            EntryType::Char | EntryType::Block => {
                self.uses_lower_layers.set(true);
                Ok(())
            }
            kind => {
                Err(io::Error::other(format!("it is of the unknown kind {:?}", char::from(kind.as_byte()))))
            }
        }
    }

    /// Deletes what the lower layers have at `name` in `parent`, or in all of `parent` if `name` is `None`.
    fn apply_whiteout(&self, parent: &Path, name: Option<&OsStr>) -> io::Result<()> {
        if name.is_some_and(|name| name.is_empty() || name == "." || name == "..") {
            return Err(io::Error::other("this whiteout names no file"));
        }
        let folder = match self.open(parent) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(()),
            folder => folder?,
        };
        match name {
            Some(name) => self.remove(&folder, name, Removal::LowerLayers, 0).map(drop)?,
            None => self.remove_contents(&folder, Removal::LowerLayers, 0)?,
        }
        folder.restore_time()
    }

    /// Returns whether there was an entry of that name.
    fn remove(&self, folder: &Folder, name: &OsStr, removal: Removal, depth: usize) -> io::Result<bool> {
        let child = folder.child(name)?;
        if let Some(child) = &child {
            self.remove_contents(child, removal, depth + 1).and_then(|()| child.restore_time())?;
        }
        let flags = if child.is_some() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let must_stay =
            removal == Removal::LowerLayers && self.in_current_layer.contains(&self.entry_key(folder, name));
        match (!must_stay).then(|| fs::unlinkat(&folder.fd, name, flags)) {
            Some(Ok(())) => Ok(true),
            Some(Err(Errno::NOENT)) => Ok(false),
            // An entry that stays could be visited again by each of a million whiteouts, so every visit is
            // counted.
            None | Some(Err(Errno::NOTEMPTY)) => self.count(0, 1).map(|()| true),
            Some(Err(error)) => Err(error.into()),
        }
    }

    fn remove_contents(&self, folder: &Folder, removal: Removal, depth: usize) -> io::Result<()> {
        check_depth(depth)?;
        // A folder never shrinks on disk, so reading even an empty one can take much work. Count its size.
        self.count((folder.stat.st_size as u64).saturating_sub(folder.stat.st_blksize as u64), 0)?;
        folder.names()?.iter().try_for_each(|name| self.remove(folder, name, removal, depth).map(drop))
    }

    /// Opens a folder, first creating any missing folders on its path, including the target of a dangling
    /// symlink.
    pub fn make_folder(&self, path: &Path) -> io::Result<Folder> {
        self.make_folder_at_depth(path, 0)
    }

    fn make_folder_at_depth(&self, path: &Path, depth: usize) -> io::Result<Folder> {
        let (opened, above) = (self.open(path), path.parent());
        let (Err(Errno::NOENT), Some(above)) = (&opened, above) else { return Ok(opened?) };
        check_depth(depth)?;
        self.count(0, 1)?;
        let parent = self.make_folder_at_depth(above, depth + 1)?;
        match path.file_name().map(|name| (name, make_subfolder(&parent.fd, name))) {
            None => {}
            Some((name, Err(Errno::EXIST))) => {
                let target = fs::readlinkat(&parent.fd, name, [])?;
                self.make_folder_at_depth(&above.join(OsStr::from_bytes(target.as_bytes())), depth + 1)?;
            }
            Some((_, created)) => {
                let (created, [uid, gid]) = (created?, self.implied_owner);
                fs::fchown(&created, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
                fs::fchmod(&created, Mode::from(self.implied_mode))?;
                parent.restore_time()?;
            }
        }
        Ok(self.open(path)?)
    }

    /// Opens a folder if the layer has listed it, and its path has no symlink. Where any other path leads,
    /// and what the folder there looks like, is up to the lower layers.
    fn open_listed(&self, path: &Path) -> Option<Folder> {
        let is_listed =
            |folder: &Folder| path.file_name().is_none() || self.listed_folders.contains(&folder.stat.st_ino);
        let folder = Folder::open(self.root, path, ResolveFlags::NO_SYMLINKS).ok().filter(is_listed);
        self.uses_lower_layers.set(self.uses_lower_layers.get() || folder.is_none());
        folder
    }

    pub fn open(&self, path: &Path) -> rustix::io::Result<Folder> {
        Folder::open(self.root, path, ResolveFlags::empty())
    }

    fn count(&self, bytes: u64, entries: u64) -> io::Result<()> {
        self.meter.count(bytes, entries).map_err(io::Error::other)
    }

    fn entry_key(&self, folder: &Folder, name: &OsStr) -> u64 {
        self.hasher.hash_one((folder.stat.st_ino, name))
    }
}

fn make_subfolder(folder: &OwnedFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::mkdirat(folder, name, Mode::empty())?;
    fs::openat(folder, name, FOLDER_FLAGS | OFlags::NOFOLLOW, Mode::empty())
}

fn checked_path(bytes: &[u8]) -> io::Result<&Path> {
    let path = Path::new(OsStr::from_bytes(bytes));
    check_depth(path.components().count())?;
    match path.components().any(|part| part == Component::ParentDir) {
        true => Err(io::Error::other("a path may not have `..` in it")),
        false => Ok(path),
    }
}
