//! Writes a whole root filesystem as a tar archive that can serve as an image's only layer.
//!
//! The same files always give the same bytes. Devices and sockets are left out, as they are when an image is
//! unpacked.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use tar::EntryType;

use super::folder::{Folder, check_depth, error_at};
use super::metadata::{modified, read_attributes};
use super::process::{self, Check};
use super::protocol::Inputs;
use super::tree::WHITEOUT;
use sandboxd_model::Result;
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::read_error;
use sandboxd_parsers::image::tar_writer::{END_OF_ARCHIVE, write_member};
use sandboxd_parsers::image::tarball::Member;

pub const JOB: &str = "pack";

/// Writes a tar archive of `root`, which is a detached mount, to `to`. The caller must limit its size.
pub fn pack(root: BorrowedFd, mut to: impl Write, check: Check) -> Result<()> {
    process::run(JOB, &(), &[root], check, |data| {
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, data), &mut to).map(drop).map_err(read_error)
    })
}

pub fn work((): (), Inputs { data, folders }: Inputs) -> Result<()> {
    let mut packer =
        Packer { out: BufWriter::with_capacity(BUFFER_BYTES, data), first_paths: HashMap::new() };
    let root = Folder::open(folders[0].as_fd(), Path::new(""), ResolveFlags::empty());
    let added = root.map_err(Into::into).and_then(|root| packer.add_folder(&root, b"", 0));
    let ended = added.and_then(|()| packer.out.write_all(&END_OF_ARCHIVE)).and_then(|()| packer.out.flush());
    ended.map_err(|error| error_at(b"/", error))
}

struct Packer {
    out: BufWriter<UnixStream>,
    /// The path under which each file with several links was first written, keyed by device and inode.
    first_paths: HashMap<(u64, u64), Vec<u8>>,
}

impl Packer {
    /// Adds a folder and its contents. `prefix` is its path with a final slash, or empty for the root.
    fn add_folder(&mut self, folder: &Folder, prefix: &[u8], depth: usize) -> io::Result<()> {
        let mut member = member(EntryType::Directory, if depth == 0 { b"./" } else { prefix }, &folder.stat);
        member.attributes = read_attributes(&folder.fd)?;
        write_member(&mut self.out, &member, io::empty())?;
        for name in folder.names()? {
            let path = [prefix, name.as_bytes()].concat();
            self.add(folder, &name, &path, depth + 1)
                .map_err(|error| io::Error::other(error_at(&path, error)))?;
        }
        Ok(())
    }

    fn add(&mut self, folder: &Folder, name: &OsStr, path: &[u8], depth: usize) -> io::Result<()> {
        check_depth(depth)?;
        if name.as_bytes().starts_with(WHITEOUT) {
            return Err(io::Error::other(
                "in a layer, a name that starts with `.wh.` deletes a file; rename it",
            ));
        }
        if let Some(child) = folder.child(name)? {
            return self.add_folder(&child, &[path, b"/"].concat(), depth);
        }
        let stat = fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => EntryType::Regular,
            FileType::Symlink => EntryType::Symlink,
            FileType::Fifo => EntryType::Fifo,
            _ => return Ok(()),
        };
        let mut member = member(kind, path, &stat);
        if let Some(first_path) = self.earlier_path(&stat, path) {
            (member.kind, member.link) = (EntryType::Link, first_path);
        } else if kind.is_symlink() {
            member.link = fs::readlinkat(&folder.fd, name, [])?.into_bytes();
        } else if kind.is_file() {
            let file =
                File::from(fs::openat(&folder.fd, name, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
            (member.size, member.attributes) = (stat.st_size as u64, read_attributes(&file)?);
            return write_member(&mut self.out, &member, file.take(member.size));
        }
        write_member(&mut self.out, &member, io::empty())
    }

    /// Returns the path under which this file has been written already, if any. Otherwise it notes `path`.
    fn earlier_path(&mut self, stat: &Stat, path: &[u8]) -> Option<Vec<u8>> {
        match (stat.st_nlink > 1).then(|| self.first_paths.entry((stat.st_dev, stat.st_ino)))? {
            Entry::Occupied(first) => Some(first.get().clone()),
            Entry::Vacant(slot) => {
                slot.insert(path.into());
                None
            }
        }
    }
}

fn member(kind: EntryType, path: &[u8], stat: &Stat) -> Member {
    Member {
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid.into(),
        gid: stat.st_gid.into(),
        modified: modified(stat),
        ..Member::new(kind, path)
    }
}
