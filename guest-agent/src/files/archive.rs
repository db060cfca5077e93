//! The file helper's `pack` and `unpack` operations, which transfer a whole folder as a tar stream. Only
//! files, folders and links are transferred, without owners or setuid bits.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandboxd_archive::{ExactReader, PackError, Packer};
use tar::{Archive, Entry, EntryType};

use super::write::{self, Zeros};
use crate::failure::describe;

pub fn pack(folder: &Path, to: impl Write) -> io::Result<()> {
    Packer::new(to).pack(folder, |_| ()).map_err(|PackError(name, error)| with_entry_name(&name, error))
}

pub fn unpack(folder: &Path, from: &mut impl Read) -> io::Result<()> {
    write::make_parents(folder)?;
    let (mut new_folders, mut folder_times) = (Vec::new(), Vec::new());
    let mut archive = Archive::new(from);
    for entry in archive.entries().map_err(malformed)? {
        let mut entry = entry.map_err(malformed)?;
        let name = entry.path().map_err(malformed)?.into_owned();
        unpack_entry(folder, &name, &mut entry, &mut new_folders)
            .map_err(|error| with_entry_name(&name, error))?;
        if entry.header().entry_type() == EntryType::Directory {
            folder_times.push((folder.join(name), modification_time(&entry)));
        }
    }
    // Folder times are set afterwards, because creating an entry in a folder changes its modification time.
    for (path, time) in folder_times {
        set_time(&path, time);
    }
    // Folder modes are set last and innermost first, because a read-only folder could not have been filled.
    for (path, mode) in new_folders.into_iter().rev() {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    // Read on to the sender's `done`, which confirms that the upload is complete.
    io::copy(archive.into_inner(), &mut io::sink()).map(drop)
}

/// Unpacks one entry. A folder that it creates is added to `new_folders` with its mode, for the caller to
/// apply.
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
    let path = safe_join(folder, name)?;
    let mode = entry.header().mode().map_err(malformed)? & 0o777;
    match kind {
        EntryType::Directory if path.is_dir() => Ok(()),
        EntryType::Directory => write::make_parents(&path).map(|()| new_folders.push((path, mode))),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = entry.size();
            let zeros = if kind == EntryType::GNUSparse { Zeros::AsHoles } else { Zeros::Written };
            write::force_replace(&path, mode, &mut ExactReader(entry.by_ref().take(size)), zeros)?;
            set_time(&path, modification_time(entry));
            Ok(())
        }
        EntryType::Symlink | EntryType::Link => {
            let target = entry.link_name().map_err(malformed)?.unwrap_or_default();
            let target =
                if kind == EntryType::Link { safe_join(folder, &target)? } else { target.into_owned() };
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

fn modification_time(entry: &Entry<impl Read>) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime().ok()?))
}

/// Sets a modification time, on which build tools rely. A failure is ignored, because the file itself is
/// still usable.
fn set_time(path: &Path, time: Option<SystemTime>) {
    let _ = time.map(|time| File::open(path).and_then(|file| file.set_modified(time)));
}

/// Joins `name` to `folder`, and refuses a name that is absolute or contains `..`.
fn safe_join(folder: &Path, name: &Path) -> io::Result<PathBuf> {
    match name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        true => Ok(folder.join(name).components().collect()),
        false => Err(malformed("the path is absolute or has `..` in it")),
    }
}

fn malformed(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("not a usable tar archive: {}", error.to_string()))
}

/// Prefixes an error's message with the name of the entry that caused it.
fn with_entry_name(name: &Path, error: io::Error) -> io::Error {
    match name.as_os_str().is_empty() {
        true => error,
        false => io::Error::new(error.kind(), format!("{name:?}: {}", describe(&error))),
    }
}
