//! Unpacks an archive that a Run made, so that nothing in it reaches outside the destination.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, symlinkat, unlinkat};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use crate::model::random_id;
use crate::model::units::format_size;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// All that comes before an entry's content. Its names are read into memory, however long they claim to be.
const MAX_HEADER_BYTES: u64 = 16 << 10;
/// What even an empty entry takes of a disk.
const ENTRY_BYTES: u64 = 4096;
const MAX_DEPTH: usize = 256;

#[derive(Clone, Copy)]
pub enum Symlinks {
    /// For a folder that only a Run will look into.
    All,
    /// Those that cannot lead out of the destination. The function is told of each other one, and of its target.
    Inward(fn(&Path, &Path)),
}

/// Fails once more has been read than is `left`.
struct Rationed<'a, R> {
    reader: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let too_long = || io::Error::other("an entry's header is too long");
        self.left.set(self.left.get().checked_sub(length as u64).ok_or_else(too_long)?);
        Ok(length)
    }
}

struct Budget {
    spent: u64,
    max: u64,
}

impl Budget {
    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.spent = self.spent.saturating_add(bytes);
        let too_much = || io::Error::other(format!("they take more than {}", format_size(self.max)));
        (self.spent <= self.max).then_some(()).ok_or_else(too_much)
    }
}

pub fn unpack(archive: impl Read, destination: &Path, symlinks: Symlinks, max_bytes: u64) -> io::Result<()> {
    fs::create_dir_all(destination)?;
    let root = rustix::fs::open(destination, FOLDER, Mode::empty())?;
    let (left, mut budget) = (Cell::new(MAX_HEADER_BYTES), Budget { spent: 0, max: max_bytes });
    let mut archive = Archive::new(Rationed { reader: archive, left: &left });
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        budget.spend(entry.size().saturating_add(ENTRY_BYTES))?;
        left.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        unpack_entry(&root, &path, &mut entry, symlinks, &mut budget)
            .map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))?;
        left.set(MAX_HEADER_BYTES);
    }
    // An archive that failed halfway may look complete. The stream's own end says whether it is.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

fn unpack_entry(
    root: &OwnedFd,
    path: &Path,
    entry: &mut Entry<impl Read>,
    symlinks: Symlinks,
    budget: &mut Budget,
) -> io::Result<()> {
    let names = plain_names(path).ok_or(io::Error::other("the path leaves the folder"))?;
    if names.len() > MAX_DEPTH {
        return Err(io::Error::other(format!("it is more than {MAX_DEPTH} folders deep")));
    }
    let Some((name, parents)) = names.split_last() else { return Ok(()) };
    let parent = parents.iter().try_fold(root.try_clone()?, |parent, name| {
        match openat(&parent, *name, FOLDER, Mode::empty()) {
            // No entry has paid for this one.
            Err(Errno::NOENT) => budget.spend(ENTRY_BYTES).and_then(|()| enter(&parent, name, 0o755)),
            opened => Ok(opened?),
        }
    })?;
    // No setuid, setgid or sticky bit, and the umask applies.
    let mode = entry.header().mode()? & 0o777;
    let staged = format!(".download-{}", random_id());

    let made = match entry.header().entry_type() {
        EntryType::Directory => return enter(&parent, name, mode | 0o700).map(drop),
        EntryType::Regular => write_file(&parent, &staged, mode, entry),
        EntryType::Symlink => {
            let target = entry.link_name()?.unwrap_or_default();
            if let Symlinks::Inward(skipped) = symlinks
                && !stays_inside(&target, parents.len())
            {
                skipped(path, &target);
                return Ok(());
            }
            symlinkat(&*target, &parent, &staged).map_err(Into::into)
        }
        _ => Err(io::Error::other("it is not a file, a folder or a symlink")),
    };
    // A rename replaces a symlink of that name, and never follows it.
    made.and_then(|()| Ok(renameat(&parent, &staged, &parent, *name)?)).inspect_err(|_| {
        let _ = unlinkat(&parent, &staged, AtFlags::empty());
    })
}

fn write_file(parent: &OwnedFd, name: &str, mode: u32, entry: &mut Entry<impl Read>) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(parent, name, flags, Mode::from_raw_mode(mode))?);
    if copy_with_holes(entry, &mut file)? != entry.size() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    UNIX_EPOCH
        .checked_add(Duration::from_secs(entry.header().mtime()?))
        .map_or(Ok(()), |time| file.set_modified(time))
}

/// A huge sparse file costs a Run nothing, and must not fill the disk that it is copied to.
pub fn copy_with_holes(from: &mut impl Read, to: &mut File) -> io::Result<u64> {
    const BLOCK_BYTES: usize = 64 << 10;
    let (mut block, mut length) = (Vec::with_capacity(BLOCK_BYTES), 0);
    while from.take(BLOCK_BYTES as u64).read_to_end(&mut block)? > 0 {
        if block != [0; BLOCK_BYTES] {
            to.write_all_at(&block, length)?;
        }
        length += block.len() as u64;
        block.clear();
    }
    to.set_len(length).map(|()| length)
}

/// Opens a real folder, first making it if need be.
fn enter(parent: &OwnedFd, name: &OsStr, mode: u32) -> io::Result<OwnedFd> {
    match mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Ok(()) | Err(Errno::EXIST) => Ok(openat(parent, name, FOLDER, Mode::empty())?),
        Err(errno) => Err(errno.into()),
    }
}

fn plain_names(path: &Path) -> Option<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| if let Component::Normal(name) = part { Some(name) } else { None }).collect()
}

/// `..` may come only first, where it climbs real folders. After a name, it could climb out of another symlink.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
    let climbs = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    climbs <= depth && parts.all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    /// Writes names as they are, which the tar crate's own setters would refuse to.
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
        unpack(&archive(&entries)[..], dir.path(), Symlinks::Inward(|_, _| ()), u64::MAX).unwrap();
        assert_eq!(links.map(|(name, _)| dir.path().join(name).is_symlink()), [true, false, false, false]);
        assert_eq!(dir.path().join("file").metadata().unwrap().mode() & 0o7000, 0);
    }
}
