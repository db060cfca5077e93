//! Estimates the blocks and inodes that a tree needs in ext4, and counts the names of its hard-linked files.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use rustix::fs::FileType;

use super::metacopy::{Fill, Filler};
use super::walk::{Entry, FileId, Step, file_id, file_type, next_data, open_regular, walk};
use sandboxd_host::disk::BLOCK_BYTES;

const BLOCK: u64 = BLOCK_BYTES as u64;
/// A file with more blocks than this is opened, to leave out blocks that were allocated but never written.
const MAX_UNCHECKED_BLOCKS: u64 = 16;
/// The extents that fit in an inode, and in a block of an extent tree.
const EXTENTS_PER_INODE: u64 = 4;
const EXTENTS_PER_BLOCK: u64 = 340;

#[derive(Default)]
pub struct Measures {
    /// The blocks for data and folders, without those of the filesystem's own tables.
    pub blocks: u64,
    pub inodes: u64,
    /// The number of names in the tree, for each file that has several.
    pub links: HashMap<FileId, u32>,
}

pub fn measure(root: BorrowedFd, fill: Option<Fill>) -> Result<Measures> {
    let (mut total, mut filler) = (Measures::default(), Filler::new(fill)?);
    // This has the size of the entries of each folder from the root to the current one.
    let mut folder_bytes = vec![0];
    walk(root, |step| {
        filler.follow(&step)?;
        let mut add_name = |length| folder_bytes.last_mut().map(|bytes| *bytes += entry_bytes(length));
        match step {
            Step::File(entry) => {
                add_name(entry.name.count_bytes());
                total.add_file(entry, &filler)?;
            }
            Step::Enter(name) => {
                add_name(name.count_bytes());
                folder_bytes.push(0);
            }
            Step::Leave { .. } => total.add_folder(folder_bytes.pop().unwrap_or_default()),
        }
        Ok(())
    })?;
    total.links.retain(|_, names| *names > 1);
    // A copy keeps the hard-linked files in a temporary folder, under short names.
    total.add_folder(total.links.len() as u64 * entry_bytes(8));
    Ok(total)
}

impl Measures {
    fn add_file(&mut self, entry: &Entry, filler: &Filler) -> Result<()> {
        if entry.stat.stx_nlink > 1 {
            let names = self.links.entry(file_id(&entry.stat)).or_default();
            *names += 1;
            if *names > 1 {
                return Ok(());
            }
        }
        self.inodes += 1;
        self.blocks += file_blocks(entry, filler)?;
        Ok(())
    }

    fn add_folder(&mut self, bytes: u64) {
        let bytes = bytes + entry_bytes(1) + entry_bytes(2);
        self.inodes += 1;
        // A larger folder is a tree with an index, whose blocks are at least half full.
        self.blocks += if bytes <= BLOCK { 1 } else { 1 + (2 * bytes).div_ceil(BLOCK) };
    }
}

fn entry_bytes(name_length: usize) -> u64 {
    8 + name_length.next_multiple_of(4) as u64
}

fn file_blocks(entry: &Entry, filler: &Filler) -> Result<u64> {
    let allocated = (entry.stat.stx_blocks * 512).div_ceil(BLOCK);
    let is_large = allocated > MAX_UNCHECKED_BLOCKS && file_type(&entry.stat) == FileType::RegularFile;
    let file = match filler.open_data(entry)? {
        Some(data) => data,
        None if is_large => open_regular(entry.folder, entry.name)?,
        None => return Ok(allocated),
    };
    let (mut position, mut blocks, mut extents) = (0, 0, 0);
    while let Some(data) = next_data(&file, position..entry.stat.stx_size)? {
        blocks += (data.end - data.start).div_ceil(BLOCK);
        extents += 1;
        position = data.end;
    }
    Ok(blocks + if extents > EXTENTS_PER_INODE { extents.div_ceil(EXTENTS_PER_BLOCK) } else { 0 })
}
