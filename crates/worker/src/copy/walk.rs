//! Reads a source as a series of archive members, in a fixed order. Both copying and hashing use this.
//!
//! Symlinks inside a folder are not followed. Devices and sockets are left out, as they are when an image is
//! unpacked.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use tar::EntryType;

use super::paths;
use super::sources::{Found, Kind};
use crate::folder::{Folder, check_depth, error_at};
use crate::metadata::{modified, read_attributes};
use sandboxd_model::Result;
use sandboxd_parsers::dockerignore::{IgnoreRules, State};
use sandboxd_parsers::image::tarball::Member;

pub struct Entry<'a> {
    /// Its path, and the target of a hard link, are relative to the source. So a source that is a file has an
    /// empty path. A source that is a folder has no entry of its own.
    pub member: Member,
    pub content: &'a mut dyn Read,
    /// Whether it is a folder that no pattern selects, but that holds something selected.
    pub is_implied: bool,
}

pub type Visit<'a> = &'a mut dyn FnMut(Entry) -> io::Result<()>;

/// Calls `visit` for each entry of `found` that `exclude` does not ignore.
pub fn walk(root: BorrowedFd, found: &Found, exclude: &IgnoreRules, visit: Visit) -> Result<()> {
    let no_rules = IgnoreRules::default();
    let unselected = if let Kind::Folder(_, rules) = &found.kind { rules } else { &no_rules };
    let filters = [exclude, unselected];
    let mut walker = Walker { filters, visit, implied: Vec::new(), first_paths: HashMap::new() };
    let walked = match &found.kind {
        Kind::Folder(path, _) => paths::open(root, path).map_err(Into::into).and_then(|folder| {
            walker.folder(&folder, Path::new(""), &filters.map(|rules| rules.start().clone()))
        }),
        _ if is_excluded(found, exclude) => Ok(()),
        Kind::File(path) => paths::open(root, path.parent().unwrap_or(path))
            .map_err(Into::into)
            .and_then(|folder| walker.file(&folder, path.file_name().unwrap_or_default(), Path::new(""))),
        Kind::Inline(text) => {
            let member = Member { size: text.len() as u64, ..Member::new(EntryType::Regular, b"") };
            walker.emit(member, &mut text.as_bytes())
        }
    };
    walked.map_err(|error| error_at(found.name.as_bytes(), error))
}

/// Whether `exclude` ignores a source that is no folder, by its name.
pub fn is_excluded(found: &Found, exclude: &IgnoreRules) -> bool {
    exclude.ignores(&exclude.advance(exclude.start(), &found.name.to_string_lossy()))
}

struct Walker<'a, 'b> {
    /// An entry is selected if neither of these ignores it.
    filters: [&'a IgnoreRules; 2],
    visit: Visit<'b>,
    /// The folders on the current path that are not selected, and have not been visited yet.
    implied: Vec<Member>,
    /// The first path of each file with several links, keyed by device and inode.
    first_paths: HashMap<(u64, u64), Vec<u8>>,
}

impl Walker<'_, '_> {
    /// Visits a folder's contents. `states` are those of the filters after its path and a slash.
    fn folder(&mut self, folder: &Folder, path: &Path, states: &[State; 2]) -> io::Result<()> {
        check_depth(path.iter().count())?;
        for name in folder.names()? {
            let path = path.join(&name);
            self.child(folder, &name, &path, states)
                .map_err(|error| io::Error::other(error_at(paths::bytes(&path), error)))?;
        }
        Ok(())
    }

    fn child(&mut self, folder: &Folder, name: &OsStr, path: &Path, states: &[State; 2]) -> io::Result<()> {
        let filters = self.filters;
        let advance = |states: &[State; 2], text: &str| {
            [0, 1].map(|index| filters[index].advance(&states[index], text))
        };
        let states = advance(states, &name.to_string_lossy());
        let is_selected = !filters.iter().zip(&states).any(|(rules, state)| rules.ignores(state));
        let Some(child) = folder.child(name)? else {
            return if is_selected { self.file(folder, name, path) } else { Ok(()) };
        };
        let attributes = read_attributes(&child.fd)?;
        let member = Member { attributes, ..member(EntryType::Directory, path, &child.stat) };
        let (states, implied_above) = (advance(&states, "/"), self.implied.len());
        if is_selected {
            self.emit(member, &mut io::empty())?;
        } else {
            self.implied.push(member);
        }
        if !filters.iter().zip(&states).any(|(rules, state)| rules.ignores_all_in(state)) {
            self.folder(&child, path, &states)?;
        }
        self.implied.truncate(implied_above);
        Ok(())
    }

    fn file(&mut self, folder: &Folder, name: &OsStr, path: &Path) -> io::Result<()> {
        let stat = fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let inode = (stat.st_dev, stat.st_ino);
        let (kind, link) = match (FileType::from_raw_mode(stat.st_mode), self.first_paths.get(&inode)) {
            (FileType::RegularFile, Some(first_path)) => (EntryType::Link, first_path.clone()),
            (FileType::RegularFile, None) => (EntryType::Regular, Vec::new()),
            (FileType::Symlink, _) => {
                (EntryType::Symlink, fs::readlinkat(&folder.fd, name, [])?.into_bytes())
            }
            (FileType::Fifo, _) => (EntryType::Fifo, Vec::new()),
            _ => return Ok(()),
        };
        let member = Member { link, ..member(kind, path, &stat) };
        if !kind.is_file() {
            return self.emit(member, &mut io::empty());
        }
        if stat.st_nlink > 1 {
            self.first_paths.insert(inode, member.path.clone());
        }
        let file =
            File::from(fs::openat(&folder.fd, name, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
        let (size, attributes) = (stat.st_size as u64, read_attributes(&file)?);
        self.emit(Member { size, attributes, ..member }, &mut file.take(size))
    }

    fn emit(&mut self, member: Member, content: &mut dyn Read) -> io::Result<()> {
        for member in self.implied.drain(..) {
            (self.visit)(Entry { member, content: &mut io::empty(), is_implied: true })?;
        }
        (self.visit)(Entry { member, content, is_implied: false })
    }
}

fn member(kind: EntryType, path: &Path, stat: &Stat) -> Member {
    Member {
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid.into(),
        gid: stat.st_gid.into(),
        modified: modified(stat),
        ..Member::new(kind, paths::bytes(path))
    }
}
