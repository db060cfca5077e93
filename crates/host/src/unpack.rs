//! Unpacks a tar archive that a Run made, so that nothing in it can reach outside the destination.
//!
//! The CLI's downloads and MCP installations use this. Files go through `staging` and count against a
//! [`Budget`].

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use tar::{Archive, Entry, EntryType};

use super::download_budget::Budget;
use super::staging::{Folder, Node, Staged, Staging};

/// The size limit of everything that comes before an entry's content: its names and a sparse file's table.
/// The `tar` crate reads those into memory, however long they claim to be.
const MAX_HEADER_BYTES: u64 = 128 << 10;
/// The disk space that each entry counts for, even if it is empty.
const ENTRY_BYTES: u64 = 4096;
const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 256;

/// Which of an archive's symlinks are unpacked.
#[derive(Clone, Copy)]
pub enum Symlinks {
    /// Every symlink. This is for a folder that only a Run will read.
    All,
    /// Only the symlinks that cannot lead out of the destination. The function is called with the path and
    /// the target of each symlink that is skipped.
    InsideOnly(fn(&Path, &Path)),
}

/// A reader that fails once more than `left` bytes have been read. The limit can be reset while it is in use.
struct LimitedReader<'a, R> {
    reader: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let too_long = || io::Error::other("an entry's header is too long");
        self.left.set(self.left.get().checked_sub(length as u64).ok_or_else(too_long)?);
        Ok(length)
    }
}

/// Unpacks `archive` into `destination`, and fails if the files would take more than `max_bytes`.
pub fn unpack(archive: impl Read, destination: &Path, symlinks: Symlinks, max_bytes: u64) -> io::Result<()> {
    fs::create_dir_all(destination)?;
    let mut staging = Staging::new(destination)?;
    let tree = stage(archive, &mut staging, symlinks, Budget::new(max_bytes))?;
    staging.install(tree, &mut |_, _, _| Ok(()))
}

/// Reads the whole archive into `staging`, and returns its tree.
pub fn stage(
    archive: impl Read,
    staging: &mut Staging,
    symlinks: Symlinks,
    mut budget: Budget,
) -> io::Result<Folder> {
    let (left, mut tree) = (Cell::new(MAX_HEADER_BYTES), Folder::default());
    let mut archive = Archive::new(LimitedReader { reader: archive, left: &left });
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        budget.spend(ENTRY_BYTES)?;
        left.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        stage_entry(&mut tree, staging, &path, &mut entry, symlinks, &mut budget)
            .map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))?;
        left.set(MAX_HEADER_BYTES);
    }
    // An archive whose writer failed halfway may look complete, so read on until the stream reports how it
    // ended.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(tree)
}

fn stage_entry(
    tree: &mut Folder,
    staging: &mut Staging,
    path: &Path,
    entry: &mut Entry<impl Read>,
    symlinks: Symlinks,
    budget: &mut Budget,
) -> io::Result<()> {
    let names = path_names(path).ok_or(io::Error::other("the path leaves the folder"))?;
    if names.len() > MAX_DEPTH {
        return Err(io::Error::other(format!("it is more than {MAX_DEPTH} folders deep")));
    }
    if names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(io::ErrorKind::InvalidFilename.into());
    }
    let Some((name, parents)) = names.split_last() else { return Ok(()) };
    // Drop the setuid, setgid and sticky bits. The umask applies to the rest.
    let mode = entry.header().mode()? & 0o777;
    let modified =
        entry.header().mtime().ok().and_then(|time| UNIX_EPOCH.checked_add(Duration::from_secs(time)));

    let node = match entry.header().entry_type() {
        EntryType::Directory => Node::Folder(Folder { mode: mode | 0o700, modified, ..Folder::default() }),
        EntryType::Regular | EntryType::GNUSparse => {
            budget.check_length(entry.size())?;
            Node::File(staging.add_file(mode, |file| {
                if budget.copy(entry, file)? != entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                modified.map_or(Ok(()), |time| file.set_modified(time))
            })?)
        }
        EntryType::Link => {
            // A hard link may point only to a file of this archive, never to a file that was already on this
            // machine.
            let original = find_file(tree, &entry.link_name()?.unwrap_or_default());
            let original = original.ok_or(io::Error::other("it is a hard link to no earlier file"))?;
            Node::File(staging.add_hard_link(original)?)
        }
        EntryType::Symlink => {
            let target = entry.link_name()?.unwrap_or_default();
            if let Symlinks::InsideOnly(skipped) = symlinks
                && !stays_inside(&target, parents.len())
            {
                skipped(path, &target);
                return Ok(());
            }
            Node::Symlink(staging.add_symlink(&target)?)
        }
        _ => return Err(io::Error::other("it is not a file, a folder or a link")),
    };
    match folder_at(tree, parents, budget)?.entries.insert((*name).into(), node) {
        None => Ok(()),
        Some(_) => Err(io::Error::other("the archive has it twice")),
    }
}

/// Returns the folder at the path `names` beneath `folder`, and adds any folders that are missing on the way.
fn folder_at<'a>(
    mut folder: &'a mut Folder,
    names: &[&OsStr],
    budget: &mut Budget,
) -> io::Result<&'a mut Folder> {
    for name in names {
        if !folder.entries.contains_key(*name) {
            // The archive has no entry for this folder, so it has not been counted yet.
            budget.spend(ENTRY_BYTES)?;
        }
        match folder.entries.entry((*name).into()).or_insert(Node::Folder(Folder::default())) {
            Node::Folder(inner) => folder = inner,
            _ => return Err(io::ErrorKind::NotADirectory.into()),
        }
    }
    Ok(folder)
}

fn find_file(mut folder: &Folder, path: &Path) -> Option<Staged> {
    let names = path_names(path)?;
    let (name, parents) = names.split_last()?;
    for parent in parents {
        let Node::Folder(inner) = folder.entries.get(*parent)? else { return None };
        folder = inner;
    }
    if let Node::File(staged) = folder.entries.get(*name)? { Some(*staged) } else { None }
}

/// Splits a relative path into its names. Returns `None` if the path is absolute or contains `..`.
fn path_names(path: &Path) -> Option<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| if let Component::Normal(name) = part { Some(name) } else { None }).collect()
}

/// Whether the `target` of a symlink that is `depth` folders deep stays inside the destination. `..` is
/// allowed only at the start, where it climbs real folders. After a name, it could climb out of another
/// symlink's target.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
    let climbs = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    climbs <= depth && parts.all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    /// Builds an archive with the names exactly as given, which the `tar` crate's own setters would refuse.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name, link) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o6755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn no_entry_writes_outside() {
        let dir = tempfile::tempdir().unwrap();
        let (inside, outside) = (dir.path().join("in"), dir.path().join("out"));
        fs::create_dir(&inside).and_then(|()| fs::create_dir(&outside)).unwrap();
        symlink(&outside, inside.join("planted")).unwrap();
        let absolute = outside.join("x").display().to_string();
        for entry in [
            (EntryType::Regular, "../out/x", ""),
            (EntryType::Regular, &absolute, ""),
            (EntryType::Regular, "planted/x", ""),
            (EntryType::Link, "x", "../out"),
            (EntryType::Char, "x", ""),
        ] {
            assert!(unpack(&archive(&[entry])[..], &inside, Symlinks::All, u64::MAX).is_err(), "{entry:?}");
        }
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    }

    #[test]
    fn neither_many_entries_nor_an_endless_name_passes_the_limits() {
        let dir = tempfile::tempdir().unwrap();
        let two = archive(&[(EntryType::Regular, "a", ""), (EntryType::Regular, "b", "")]);
        assert!(unpack(&two[..], dir.path(), Symlinks::All, 2 * ENTRY_BYTES).is_ok());
        assert!(unpack(&two[..], dir.path(), Symlinks::All, 2 * ENTRY_BYTES - 1).is_err());
        let deep = archive(&[(EntryType::Regular, "c/d/e", "")]);
        assert!(unpack(&deep[..], dir.path(), Symlinks::All, 3 * ENTRY_BYTES - 1).is_err());

        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 26);
        header.set_cksum();
        let error = unpack(header.as_bytes().chain(io::repeat(b'a')), dir.path(), Symlinks::All, u64::MAX);
        assert!(error.unwrap_err().to_string().contains("too long"));
    }

    #[test]
    fn only_symlinks_that_stay_inside_are_made_and_no_file_is_setuid() {
        let dir = tempfile::tempdir().unwrap();
        let links = [("a/up", ".."), ("absolute", "/etc"), ("parent", ".."), ("through", "a/up/..")];
        let mut entries = links.map(|(name, target)| (EntryType::Symlink, name, target)).to_vec();
        entries.push((EntryType::Regular, "file", ""));
        unpack(&archive(&entries)[..], dir.path(), Symlinks::InsideOnly(|_, _| ()), u64::MAX).unwrap();
        assert_eq!(links.map(|(name, _)| dir.path().join(name).is_symlink()), [true, false, false, false]);
        assert_eq!(dir.path().join("file").metadata().unwrap().mode() & 0o7000, 0);
    }
}
