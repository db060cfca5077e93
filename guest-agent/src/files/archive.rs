//! Whole folders, as tar streams. Only files, folders and links are carried, with no owners and no setuid bits.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Archive, Builder, Entry, EntryType, Header};

use super::{open_regular, write};
use crate::failure::describe;

pub fn pack(folder: &Path, to: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(to);
    let mut pending = vec![PathBuf::new()];
    while let Some(inner) = pending.pop() {
        let listing = fs::read_dir(folder.join(&inner)).map_err(|error| naming(&inner, error))?;
        let mut names =
            listing.map(|entry| Ok(inner.join(entry?.file_name()))).collect::<io::Result<Vec<_>>>()?;
        names.sort();
        for name in names {
            if pack_entry(&mut archive, &folder.join(&name), &name).map_err(|error| naming(&name, error))? {
                pending.push(name);
            }
        }
    }
    archive.finish()
}

/// Returns whether the entry is a folder.
fn pack_entry(archive: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<bool> {
    let metadata = match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        metadata => metadata?,
    };
    let mut header = Header::new_gnu();
    header.set_metadata(&metadata);
    header.set_mode(metadata.mode() & 0o777);
    if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)?;
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
    } else if metadata.is_file() {
        // The header has promised a size, whatever happens to the file meanwhile.
        let content = Exactly(open_regular(path, OpenOptions::new().read(true))?.take(metadata.len()));
        archive.append_data(&mut header, name, content)?;
    }
    Ok(metadata.is_dir())
}

pub fn unpack(folder: &Path, from: &mut impl Read) -> io::Result<()> {
    write::make_parents(folder)?;
    let mut new_folders = Vec::new();
    let mut archive = Archive::new(from);
    for entry in archive.entries().map_err(malformed)? {
        let mut entry = entry.map_err(malformed)?;
        let name = entry.path().map_err(malformed)?.into_owned();
        unpack_entry(folder, &name, &mut entry, &mut new_folders).map_err(|error| naming(&name, error))?;
    }
    // Last and innermost first, or a read-only folder could not have been filled.
    for (path, mode) in new_folders.into_iter().rev() {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    // Up to the sender's word that the upload is complete.
    io::copy(archive.into_inner(), &mut io::sink()).map(drop)
}

fn unpack_entry(
    folder: &Path,
    name: &Path,
    entry: &mut Entry<impl Read>,
    new_folders: &mut Vec<(PathBuf, u32)>,
) -> io::Result<()> {
    let kind = entry.header().entry_type();
    if kind == EntryType::XGlobalHeader {
        return Ok(());
    }
    let path = beneath(folder, name)?;
    let mode = entry.header().mode().map_err(malformed)? & 0o777;
    match kind {
        EntryType::Directory if path.is_dir() => Ok(()),
        EntryType::Directory => write::make_parents(&path).map(|()| new_folders.push((path, mode))),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = entry.size();
            write::supplant(&path, mode, &mut Exactly(entry.by_ref().take(size)))?;
            let modified = entry
                .header()
                .mtime()
                .ok()
                .and_then(|s| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(s)));
            // Build tools go by these times, but a file is no less there without one.
            let _ = modified.map(|time| File::open(&path).and_then(|file| file.set_modified(time)));
            Ok(())
        }
        EntryType::Symlink | EntryType::Link => {
            let target = entry.link_name().map_err(malformed)?.unwrap_or_default();
            let target =
                if kind == EntryType::Link { beneath(folder, &target)? } else { target.into_owned() };
            let parent = path.parent().unwrap_or(folder);
            write::make_parents(parent)?;
            let link = |at: &Path| {
                if kind == EntryType::Link { fs::hard_link(&target, at) } else { symlink(&target, at) }
            };
            let staged = tempfile::Builder::new().prefix(".upload-").make_in(parent, link)?;
            staged.persist(&path).map_err(|failed| failed.error)
        }
        other => Err(malformed(format!("only files, folders and links can be unpacked, not {other:?}"))),
    }
}

fn beneath(folder: &Path, name: &Path) -> io::Result<PathBuf> {
    match name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        true => Ok(folder.join(name).components().collect()),
        false => Err(malformed("the path is absolute or has `..` in it")),
    }
}

fn malformed(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("not a usable tar archive: {}", error.to_string()))
}

fn naming(name: &Path, error: io::Error) -> io::Error {
    match name.as_os_str().is_empty() {
        true => error,
        false => io::Error::new(error.kind(), format!("{name:?}: {}", describe(&error))),
    }
}

/// Fails where a plain `Take` would end early.
struct Exactly<R>(io::Take<R>);

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "it ended before its stated size"))
            }
            count => Ok(count),
        }
    }
}
