//! Packs the Run's root filesystem as a tar archive, for a commit. The host never parses a guest's disk, so
//! this is how the files leave the guest.
//!
//! Init does this itself, because it keeps running while the workload is frozen, and because only it can read
//! the agent's [marks]. The archive has what an image can have: devices, sockets and other attributes are
//! left out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::mount::{OpenTreeFlags, open_tree};
use sandboxd_archive::ExactReader;
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::agent::{BootEvent, IdMap};
use sandboxd_proto::{frame, marks};
use tar::{Builder, EntryType, Header};

/// The deepest path that an image may have. It also bounds the recursion here.
const MAX_DEPTH: usize = 256;
/// The kernel's limit on the size of an attribute, and of a file's list of attributes.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
const NOBODY: u32 = 65534;

/// Sends the archive to the daemon. This process must be in the jail's mount namespace, and `ids` is the
/// jail's map.
pub fn send_root(daemon: &UnixStream, ids: &IdMap) -> Result<()> {
    // This copy of the root has none of the mounts on it.
    let root = open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    pack(root.as_fd(), ids, BufWriter::with_capacity(frame::CHUNK_BYTES, DataEvents(daemon)))
}

fn pack(root: BorrowedFd, ids: &IdMap, to: impl Write) -> Result<()> {
    let (archive, buffer) = (Builder::new(to), vec![0; MAX_ATTRIBUTE_BYTES]);
    let mut packer = Packer { archive, ids, first_paths: HashMap::new(), buffer };
    packer.add_tree(root, ".".as_ref(), Path::new("."))?;
    Ok(packer.archive.into_inner()?.flush()?)
}

/// Sends each write as a `data` event.
struct DataEvents<'a>(&'a UnixStream);

impl Write for DataEvents<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let chunk = &data[..data.len().min(frame::CHUNK_BYTES)];
        let event = BootEvent { kind: Some(Kind::Data(Bytes::copy_from_slice(chunk))) };
        frame::write_blocking(&mut self.0, &event).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Packer<'a, W: Write> {
    archive: Builder<W>,
    ids: &'a IdMap,
    /// The path under which each file with several links was first packed, keyed by device and inode.
    first_paths: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<'_, W> {
    /// Adds the entry `name` of `parent` under `path`, and everything beneath it.
    fn add_tree(&mut self, parent: BorrowedFd, name: &OsStr, path: &Path) -> Result<()> {
        ensure!(path.iter().count() <= MAX_DEPTH + 1, "its folders are nested more than {MAX_DEPTH} deep");
        let added = self.add(parent, name, path).with_context(|| format!("pack {path:?}"))?;
        let Some(folder) = added else { return Ok(()) };
        let entries = Dir::read_from(&folder)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        for name in entries.collect::<Result<Vec<_>>>()? {
            if name != b"." && name != b".." {
                let name = OsStr::from_bytes(&name);
                self.add_tree(folder.as_fd(), name, &path.join(name))?;
            }
        }
        Ok(())
    }

    /// Adds one entry. If that is a folder, it is returned.
    fn add(&mut self, parent: BorrowedFd, name: &OsStr, path: &Path) -> Result<Option<File>> {
        let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => EntryType::Directory,
            FileType::RegularFile => EntryType::Regular,
            FileType::Symlink => EntryType::Symlink,
            FileType::Fifo => EntryType::Fifo,
            _ => return Ok(None),
        };
        let mut header = self.header(kind, &stat);
        if let Some(first_path) = self.earlier_path(&stat, path) {
            header.set_entry_type(EntryType::Link);
            self.archive.append_link(&mut header, path, first_path)?;
        } else if kind.is_symlink() {
            let target = fs::readlinkat(parent, name, [])?;
            // `append_link` would normalize a target that fits in the header.
            match header.set_link_name_literal(target.as_bytes()) {
                Ok(()) => self.archive.append_data(&mut header, path, io::empty())?,
                Err(_) => {
                    self.archive.append_link(&mut header, path, OsStr::from_bytes(target.as_bytes()))?
                }
            }
        } else if kind.is_fifo() {
            self.archive.append_data(&mut header, path, io::empty())?;
        } else {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = File::from(fs::openat(parent, name, flags, Mode::empty())?);
            self.add_attributes(&file)?;
            let size = if kind.is_dir() { 0 } else { stat.st_size as u64 };
            header.set_size(size);
            self.archive.append_data(&mut header, path, ExactReader((&file).take(size)))?;
            return Ok(kind.is_dir().then_some(file));
        }
        Ok(None)
    }

    fn header(&self, kind: EntryType, stat: &Stat) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(stat.st_mode & 0o7777);
        header.set_uid(self.ids.to_run(stat.st_uid).unwrap_or(NOBODY).into());
        header.set_gid(self.ids.to_run(stat.st_gid).unwrap_or(NOBODY).into());
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        header.set_size(0);
        header
    }

    /// Returns the path under which this file has been packed already, if any. Otherwise it notes `path`.
    fn earlier_path(&mut self, stat: &Stat, path: &Path) -> Option<PathBuf> {
        let is_linked = stat.st_nlink > 1 && !FileType::from_raw_mode(stat.st_mode).is_dir();
        match is_linked.then(|| self.first_paths.entry((stat.st_dev, stat.st_ino)))? {
            Entry::Occupied(first) => Some(first.get().clone()),
            Entry::Vacant(slot) => {
                slot.insert(path.into());
                None
            }
        }
    }

    /// Adds the extended header that gives the next entry the attributes of `file`, if it has any.
    fn add_attributes(&mut self, file: &File) -> Result<()> {
        let length = fs::flistxattr(file, &mut self.buffer[..])?;
        let names = String::from_utf8(self.buffer[..length].to_vec()).context("read an attribute's name")?;
        let mut records = Vec::new();
        for name in names.split_terminator('\0') {
            let is_capabilities = name == "security.capability";
            let packed_name = match name.strip_prefix(marks::PREFIX) {
                Some(mark) => format!("{}{mark}", marks::PREFIX_IN_ARCHIVE),
                None if name.starts_with(marks::PREFIX_IN_ARCHIVE) => continue,
                None if is_capabilities || name.starts_with("user.") => name.to_owned(),
                None => continue,
            };
            let length = fs::fgetxattr(file, name, &mut self.buffer[..])?;
            let value = &self.buffer[..length];
            let value = if is_capabilities { marks::without_root_id(value) } else { value.to_vec() };
            records.push((format!("SCHILY.xattr.{packed_name}"), value));
        }
        let records = records.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        Ok(self.archive.append_pax_extensions(records)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use sandboxd_proto::agent::IdRange;

    use super::*;

    #[test]
    fn links_owners_and_attributes_are_packed() {
        let root = tempfile::tempdir_in("/var/tmp").unwrap();
        let path = |name: &str| root.path().join(name);
        let long_name = format!("folder/{}", "n".repeat(200));
        std::fs::create_dir(path("folder")).unwrap();
        std::fs::write(path(&long_name), "text").unwrap();
        fs::setxattr(path(&long_name), "user.note", b"value", fs::XattrFlags::empty()).unwrap();
        std::fs::hard_link(path(&long_name), path("second")).unwrap();
        symlink("a//b/.", path("link")).unwrap();
        let host_first = root.path().metadata().unwrap().uid();
        let ids = IdMap { ranges: vec![IdRange { first: 3_000_000, host_first, count: 1 }] };
        let mut archive = Vec::new();
        pack(File::open(root.path()).unwrap().as_fd(), &ids, &mut archive).unwrap();

        let mut found = Vec::new();
        for entry in tar::Archive::new(&archive[..]).entries().unwrap() {
            let mut entry = entry.unwrap();
            assert_eq!(entry.header().uid().unwrap(), 3_000_000);
            let mut text = format!("{:?} ", entry.header().entry_type());
            for record in entry.pax_extensions().unwrap().into_iter().flatten().flatten() {
                text += &format!("{}={} ", record.key().unwrap(), record.value().unwrap());
            }
            if entry.header().entry_type().is_symlink() {
                text += &String::from_utf8_lossy(&entry.link_name_bytes().unwrap());
            }
            entry.read_to_string(&mut text).unwrap();
            found.push(text);
        }
        found.sort();
        let file = "Regular SCHILY.xattr.user.note=value text";
        assert_eq!(found, ["Directory ", "Directory ", "Link ", file, "Symlink a//b/."]);
    }
}
