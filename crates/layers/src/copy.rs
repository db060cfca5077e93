//! Copies an untrusted tree, file by file, into a folder that only the daemon can reach.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use rustix::fs::{self, Advice, AtFlags, FileType, Mode, OFlags, SeekFrom};

use super::attributes::{copy_attributes, copy_special_attributes, hide_whiteouts};
use super::measure::measure;
use super::metacopy::{Fill, Filler};
use super::walk::{
    Changed, Entry, FileId, Step, file_id, file_type, next_data, open_folder, open_regular, walk,
};

/// The most bytes that are copied at once.
const CHUNK_BYTES: u64 = 8 << 20;
/// A chunk of this size is written out at once, so that the disk works while the rest is copied.
const EARLY_WRITE_BYTES: usize = 256 << 10;

/// What a copy does with whiteouts, which are character devices with the number 0.
#[derive(Clone, Copy)]
pub enum Whiteouts {
    Keep,
    Skip,
}

/// Copies the contents and the attributes of the folder `from` into `to`, which is a folder of an overlay.
/// Whiteouts are left out, because an overlay cannot show them and refuses to create them.
pub fn copy_into_overlay(from: BorrowedFd, to: BorrowedFd) -> Result<()> {
    copy_tree(from, to, &measure(from, None)?.links, None, Whiteouts::Skip)
}

/// Copies the contents and the attributes of the folder `from` into `to`. `links` is from its measures.
pub fn copy_tree(
    from: BorrowedFd,
    to: BorrowedFd,
    links: &HashMap<FileId, u32>,
    fill: Option<Fill>,
    whiteouts: Whiteouts,
) -> Result<()> {
    let mut filler = Filler::new(fill)?;
    let mut links = HardLinks::new(to, links)?;
    let mut current = open_folder(to, ".")?;
    walk(from, |step| {
        filler.follow(&step)?;
        match step {
            Step::File(entry) => {
                let stat = &entry.stat;
                if file_type(stat) == FileType::CharacterDevice && stat.stx_rdev_major == 0 {
                    match whiteouts {
                        Whiteouts::Keep => hide_whiteouts(current.as_fd())?,
                        Whiteouts::Skip => return Ok(()),
                    }
                }
                links.link_or_copy(entry, current.as_fd(), || copy_file(entry, current.as_fd(), &filler))?;
            }
            Step::Enter(name) => {
                fs::mkdirat(&current, name, Mode::RWXU)?;
                current = open_folder(&current, name)?;
            }
            // A folder gets its attributes last, so that its files do not change its time or inherit its ACL.
            Step::Leave { folder, stat, is_root: true } => {
                links.remove_folder(to)?;
                copy_attributes(folder, stat, current.as_fd(), true)?;
            }
            Step::Leave { folder, stat, .. } => {
                copy_attributes(folder, stat, current.as_fd(), false)?;
                current = open_folder(&current, "..")?;
            }
        }
        Ok(())
    })
}

fn copy_file(entry: &Entry, to: BorrowedFd, filler: &Filler) -> Result<()> {
    let Entry { folder, name, stat } = entry;
    match file_type(stat) {
        FileType::RegularFile => {
            let (source, data) = (open_regular(*folder, name)?, filler.open_data(entry)?);
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let copy = File::from(fs::openat(to, *name, flags, Mode::RUSR)?);
            copy_data(data.as_ref().unwrap_or(&source), &copy, stat.stx_size)?;
            return Ok(copy_attributes(source.as_fd(), stat, copy.as_fd(), data.is_some())?);
        }
        FileType::Symlink => fs::symlinkat(fs::readlinkat(folder, *name, [])?, to, *name)?,
        other => {
            let device = fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor);
            fs::mknodat(to, *name, other, Mode::empty(), device)?;
        }
    }
    Ok(copy_special_attributes(entry, to)?)
}

/// Copies the first `size` bytes, and keeps the holes.
fn copy_data(from: &File, to: &File, size: u64) -> Result<()> {
    let mut position = 0;
    while let Some(data) = next_data(from, position..size)? {
        if data.start != position {
            position = fs::seek(to, SeekFrom::Start(data.start))?;
        }
        while position < data.end {
            let wanted = (data.end - position).min(CHUNK_BYTES) as usize;
            let copied = fs::sendfile(to, from, Some(&mut position), wanted)?;
            ensure!(copied > 0, Changed);
            if copied >= EARLY_WRITE_BYTES {
                fs::fadvise(to, position - copied as u64, None, Advice::DontNeed)?;
            }
        }
    }
    if position < size {
        to.set_len(size)?;
    }
    Ok(())
}

/// The copies of the files that have more names to come. Each has a temporary name in one folder, because its
/// first name may be too deep for a path.
struct HardLinks<'a> {
    counts: &'a HashMap<FileId, u32>,
    folder_name: String,
    folder: OwnedFd,
    /// The temporary name of each such file, which is a number, and how many of its names are still to come.
    pending: HashMap<FileId, (u64, u32)>,
    last_number: u64,
}

impl<'a> HardLinks<'a> {
    fn new(root: BorrowedFd, counts: &'a HashMap<FileId, u32>) -> Result<Self> {
        let folder_name = format!("links-{:032x}", rand::random::<u128>());
        fs::mkdirat(root, &folder_name, Mode::RWXU)?;
        let folder = open_folder(root, &folder_name)?;
        Ok(Self { counts, folder_name, folder, pending: HashMap::new(), last_number: 0 })
    }

    /// Gives the earlier copy of `entry` a name in the folder `to`, or calls `copy` if there is none.
    fn link_or_copy(
        &mut self,
        entry: &Entry,
        to: BorrowedFd,
        copy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let id = file_id(&entry.stat);
        match self.pending.remove(&id) {
            // The last name replaces the temporary one, because the file may have as many as ext4 allows.
            Some((number, 1)) => fs::renameat(&self.folder, number.to_string(), to, entry.name)?,
            Some((number, left)) => {
                fs::linkat(&self.folder, number.to_string(), to, entry.name, AtFlags::empty())?;
                self.pending.insert(id, (number, left - 1));
            }
            None => {
                copy()?;
                if let Some(count) = self.counts.get(&id) {
                    self.last_number += 1;
                    fs::linkat(to, entry.name, &self.folder, self.last_number.to_string(), AtFlags::empty())?;
                    self.pending.insert(id, (self.last_number, count - 1));
                }
            }
        }
        Ok(())
    }

    fn remove_folder(&self, root: BorrowedFd) -> Result<()> {
        ensure!(self.pending.is_empty(), Changed);
        Ok(fs::unlinkat(root, &self.folder_name, AtFlags::REMOVEDIR)?)
    }
}
