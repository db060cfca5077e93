//! Packs a folder as a GNU tar archive, for the CLI's uploads and build contexts, and the agent's downloads.
//!
//! Only files, folders and links are packed. Setuid, setgid and sticky bits are kept only in a build context.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tar::{Builder, EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::{ExactReader, data_extents};

const TAR_BLOCK_BYTES: u64 = 512;

/// An I/O error, and the path at which it happened, relative to the folder that was being packed.
pub struct PackError(pub PathBuf, pub io::Error);

/// Writes one folder to `W` as a tar archive, keeping hard links and holes.
pub struct Packer<W: Write> {
    archive: Builder<W>,
    /// The name under which each hard-linked file was first packed, keyed by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    is_for_build: bool,
}

impl<W: Write> Packer<W> {
    pub fn new(to: W) -> Self {
        Self { archive: Builder::new(to), first_names: HashMap::new(), is_for_build: false }
    }

    /// Creates a packer for a build context. Its entries have their exact modes and belong to root. Holes are
    /// written as zeros, because the daemon refuses sparse entries.
    pub fn for_build(to: W) -> Self {
        Self { is_for_build: true, ..Self::new(to) }
    }

    /// Adds an entry named `.`, which carries the modification time of the folder itself.
    pub fn add_root(&mut self, folder: &Path) -> io::Result<()> {
        self.append(self.header_for(&folder.metadata()?), Path::new("."), io::empty())
    }

    /// Adds the symlink at `path` under `name`, and ends the archive.
    pub fn pack_symlink(mut self, path: &Path, name: &Path) -> io::Result<()> {
        self.append_link(self.header_for(&path.symlink_metadata()?), name, fs::read_link(path)?)?;
        self.finish()
    }

    /// Adds the folder's contents and ends the archive. Calls `skipped` for each pipe, socket and device.
    pub fn pack(mut self, folder: &Path, mut skipped: impl FnMut(&Path)) -> Result<(), PackError> {
        let mut pending = vec![PathBuf::new()];
        while let Some(subfolder) = pending.pop() {
            let mut names = fs::read_dir(folder.join(&subfolder))
                .and_then(|listing| {
                    listing
                        .map(|entry| Ok(subfolder.join(entry?.file_name())))
                        .collect::<io::Result<Vec<_>>>()
                })
                .map_err(|error| PackError(subfolder, error))?;
            names.sort();
            for name in names {
                match self.add(&folder.join(&name), &name, &mut skipped) {
                    Ok(true) => pending.push(name),
                    Ok(false) => {}
                    Err(error) => return Err(PackError(name, error)),
                }
            }
        }
        self.finish().map_err(|error| PackError(PathBuf::new(), error))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.archive.finish()
    }

    /// Adds the entry at `path` under `name`, without a folder's contents. Returns whether it is a folder.
    pub fn add(&mut self, path: &Path, name: &Path, skipped: &mut impl FnMut(&Path)) -> io::Result<bool> {
        let metadata = match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            metadata => metadata?,
        };
        let header = self.header_for(&metadata);
        if metadata.is_symlink() {
            self.append_link(header, name, fs::read_link(path)?)?;
        } else if metadata.is_dir() {
            self.append(header, name, io::empty())?;
        } else if metadata.is_file() {
            self.add_file(path, name)?;
        } else {
            skipped(name);
        }
        Ok(metadata.is_dir())
    }

    fn add_file(&mut self, path: &Path, name: &Path) -> io::Result<()> {
        // The file may have been replaced by a pipe since it was listed, and opening a pipe must not block.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it was replaced while it was being read"));
        }
        let mut header = self.header_for(&metadata);
        if metadata.nlink() > 1 {
            let inode = (metadata.dev(), metadata.ino());
            if let Some(first_name) = self.first_names.get(&inode) {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.append_link(header, name, first_name.clone());
            }
            self.first_names.insert(inode, name.into());
        }
        if !self.is_for_build
            && let Some(extents) = data_extents(&file, metadata.len())
        {
            return self.add_sparse(header, name, &file, extents, metadata.len());
        }
        file.rewind()?;
        // Exactly the size in the header must follow, even if the file changes while it is read.
        self.append(header, name, ExactReader(file.take(metadata.len())))
    }

    /// Adds a sparse file. The `tar` crate can do this too, but it writes any number of extents and keeps
    /// setuid bits.
    fn add_sparse(
        &mut self,
        mut header: Header,
        name: &Path,
        mut file: &File,
        mut extents: Vec<Range<u64>>,
        length: u64,
    ) -> io::Result<()> {
        let stored: u64 = extents.iter().map(|extent| extent.end - extent.start).sum();
        // An empty extent at the end gives the file its length.
        extents.push(length..length);
        header.set_entry_type(EntryType::GNUSparse);
        header.set_size(stored);
        let gnu = header.as_gnu_mut().expect("it was made as a GNU header");
        gnu.set_real_size(length);
        let mut unlisted = fill_sparse_table(&extents, &mut gnu.sparse);
        gnu.set_is_extended(!unlisted.is_empty());
        self.append(header, name, io::empty())?;

        let out = self.archive.get_mut();
        while !unlisted.is_empty() {
            let mut extension = GnuExtSparseHeader::new();
            unlisted = fill_sparse_table(unlisted, &mut extension.sparse);
            extension.set_is_extended(!unlisted.is_empty());
            out.write_all(extension.as_bytes())?;
        }
        for extent in &extents {
            file.seek(SeekFrom::Start(extent.start))?;
            io::copy(&mut ExactReader(file.take(extent.end - extent.start)), out)?;
        }
        io::copy(&mut io::repeat(0).take(stored.next_multiple_of(TAR_BLOCK_BYTES) - stored), out).map(drop)
    }

    fn append_link(&mut self, mut header: Header, name: &Path, target: PathBuf) -> io::Result<()> {
        self.store_path(&mut header.as_old_mut().linkname, &target, EntryType::GNULongLink)?;
        self.append(header, name, io::empty())
    }

    fn append(&mut self, mut header: Header, name: &Path, content: impl Read) -> io::Result<()> {
        self.store_path(&mut header.as_old_mut().name, name, EntryType::GNULongName)?;
        header.set_cksum();
        self.archive.append(&header, content)
    }

    /// Puts a path into a header's field, and also into an entry of type `long` if it does not fit. The `tar`
    /// crate can do this too, but it normalizes a symlink's target and refuses some names that are not UTF-8.
    fn store_path(&mut self, field: &mut [u8], path: &Path, long: EntryType) -> io::Result<()> {
        let bytes = path.as_os_str().as_encoded_bytes();
        let length = bytes.len().min(field.len());
        field[..length].copy_from_slice(&bytes[..length]);
        if length == bytes.len() {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.set_entry_type(long);
        header.set_size(bytes.len() as u64 + 1);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        self.append(header, Path::new("././@LongLink"), &[bytes, b"\0"].concat()[..])
    }

    fn header_for(&self, metadata: &Metadata) -> Header {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & if self.is_for_build { 0o7777 } else { 0o777 });
        if self.is_for_build {
            header.set_uid(0);
            header.set_gid(0);
        }
        header
    }
}

/// Fills the sparse table of one header block, and returns the extents that did not fit.
fn fill_sparse_table<'a>(extents: &'a [Range<u64>], rows: &mut [GnuSparseHeader]) -> &'a [Range<u64>] {
    for (row, extent) in rows.iter_mut().zip(extents) {
        row.set_offset(extent.start);
        row.set_length(extent.end - extent.start);
    }
    &extents[rows.len().min(extents.len())..]
}
