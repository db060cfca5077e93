//! Makes a layer from a folder: it measures the folder, formats a file of that size, and copies the folder
//! in.

use std::fs::{self, File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, unlinkat};

use super::copy::{Whiteouts, copy_tree};
use super::measure::{Measures, measure};
use super::metacopy::Fill;
use super::walk::is_out_of_space;
use sandboxd_host::disk::{self, BLOCK_BYTES};
use sandboxd_host::loop_mount::MountedDisk;

/// The inodes that ext4 keeps for itself, and a few to spare.
const RESERVED_INODES: u64 = 16;
const INODES_PER_BLOCK: u64 = 16;
/// A block group has at most this many blocks, and this many inodes.
const GROUP_SIZE: u64 = 8 * BLOCK_BYTES as u64;
/// `mke2fs` wants nearly this many blocks in a group besides its inode table.
const MIN_BLOCKS: u64 = 64;
/// The first size is an estimate. Each further attempt has four times as much room to spare.
const MAX_ATTEMPTS: u32 = 6;

/// Makes a layer at `path`, which must not exist, and returns it open for reading. The file is read-only and
/// synced. A failure leaves no file.
///
/// `folder` is an overlay's upper folder, or a merged view to be flattened. Its contents are not trusted. The
/// layer keeps owners, modes, times, hard links, holes, special files, whiteouts, ACLs, capabilities,
/// `user.*` attributes, and the attributes that overlayfs reads in a lower layer.
pub fn seal(folder: BorrowedFd, path: &Path) -> Result<File> {
    seal_with(folder, path, SealOptions::default())
}

#[derive(Clone, Copy, Default)]
pub struct SealOptions<'a> {
    pub fill: Option<Fill<'a>>,
    /// Is called with the layer's size in bytes before it is written, and may refuse it.
    pub check_size: Option<&'a dyn Fn(u64) -> Result<()>>,
    /// Is called with the copy's root folder before it becomes read-only. Only a few blocks are free.
    pub edit: Option<&'a EditLayer<'a>>,
}

pub type EditLayer<'a> = dyn Fn(BorrowedFd) -> Result<()> + Send + 'a;

/// Does the same as [`seal`], with options.
pub fn seal_with(folder: BorrowedFd, path: &Path, options: SealOptions) -> Result<File> {
    ensure!(!path.try_exists()?, "{} exists already", path.display());
    let measures = measure(folder, options.fill).context("measure a layer")?;
    if let Some(check_size) = options.check_size {
        check_size(filesystem_size(&measures, 0).0 * BLOCK_BYTES as u64)?;
    }
    let write = || {
        let (file, disk) = copy_to_new_disk(folder, &measures, options.fill, path)?;
        if let Some(edit) = options.edit {
            edit(disk.open_root()?.as_fd()).inspect_err(|_| disk.discard_writes())?;
        }
        disk.seal()?;
        // Each VMM reads the file under its own uid. The folder's mode keeps other users out.
        file.set_permissions(Permissions::from_mode(0o444))?;
        file.sync_all()?;
        anyhow::Ok(File::open(path)?)
    };
    write().context("write a layer").inspect_err(|_| drop(fs::remove_file(path)))
}

fn copy_to_new_disk(
    folder: BorrowedFd,
    measures: &Measures,
    fill: Option<Fill>,
    path: &Path,
) -> Result<(File, MountedDisk)> {
    for attempt in 0..MAX_ATTEMPTS {
        let (blocks, inodes) = filesystem_size(measures, attempt);
        let file = disk::create_with_inodes(path, blocks * BLOCK_BYTES as u64, inodes)?;
        let disk = MountedDisk::new(&file)?;
        unlinkat(&disk.mount, "lost+found", AtFlags::REMOVEDIR)?;
        let Err(error) = copy_tree(folder, disk.mount.as_fd(), &measures.links, fill, Whiteouts::Keep) else {
            return Ok((file, disk));
        };
        disk.discard_writes();
        if !is_out_of_space(&error) {
            return Err(error);
        }
        fs::remove_file(path)?;
    }
    bail!("the files need much more room than was measured")
}

/// Returns the blocks and the inodes of a filesystem that has room for the measured tree.
fn filesystem_size(measures: &Measures, attempt: u32) -> (u64, u64) {
    let groups = 1 + measures.blocks.max(measures.inodes) / GROUP_SIZE;
    let inodes = measures.inodes + RESERVED_INODES * groups;
    // Each group has two bitmaps and a descriptor, and its inode table is rounded up.
    let used = measures.blocks + inodes.div_ceil(INODES_PER_BLOCK) + 4 * groups;
    // The kernel holds back 2% of the blocks, up to 4096. `mke2fs` drops a last group that is too short for
    // its inode table and 50 blocks.
    let held_back = (used / 48).min(4096);
    let dropped = if groups > 1 { inodes / groups / INODES_PER_BLOCK + MIN_BLOCKS } else { 0 };
    let spare = (16 + used / 256) << (2 * attempt);
    ((used + held_back + dropped + spare).max(inodes.div_ceil(INODES_PER_BLOCK) + MIN_BLOCKS), inodes)
}
