//! Creates, copies and checksums disk files. A Run's disk is one sparse ext4 file whose size is the Run's
//! disk cap.
//!
//! The backends use this for Runs and snapshots, and the `layers` crate uses it for the files of layers.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, SeekFrom};

use super::find_program;
use sandboxd_model::lock;

pub const BLOCK_BYTES: usize = 4096;
/// The ratio of bytes to inodes on the disks that sandboxd formats. It is half of ext4's default, which
/// `sandboxd_proto::BYTES_PER_INODE` holds, because trees such as node_modules need twice as many inodes.
pub const BYTES_PER_INODE: u64 = 8192;
const MAX_CACHED_SIZES: usize = 16;

/// The non-zero blocks of an empty filesystem, as pairs of an offset and bytes.
pub struct EmptyFilesystem(Vec<(u64, Vec<u8>)>);

impl EmptyFilesystem {
    /// Writes the filesystem to a file or a device that holds only zeros.
    pub(super) fn write_to(&self, file: &File) -> io::Result<()> {
        self.0.iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset))
    }
}

/// Makes empty disks. It runs `mke2fs` once for each size, and copies the result from then on. So its disks
/// share UUIDs, and overlayfs could not tell them apart as lower layers.
#[derive(Default)]
pub struct Formatter {
    /// The empty filesystems of the latest sizes, each with its size. The newest comes first.
    cache: Mutex<VecDeque<(u64, Arc<EmptyFilesystem>)>>,
}

impl Formatter {
    /// Creates a sparse file at `path` that holds an empty ext4 filesystem of `size` bytes.
    pub fn create(&self, path: &Path, size: u64) -> Result<File> {
        let filesystem = self.empty_filesystem(path, size)?;
        let file = create_sparse(path, size)?;
        Ok(filesystem.write_to(&file).map(|()| file)?)
    }

    /// Returns an empty ext4 filesystem of `size` bytes. It may briefly use a new file at `scratch`.
    pub fn empty_filesystem(&self, scratch: &Path, size: u64) -> Result<Arc<EmptyFilesystem>> {
        if let Some((_, known)) = lock(&self.cache).iter().find(|(known, _)| *known == size) {
            return Ok(known.clone());
        }
        let file = create_sparse(scratch, size)?;
        format(scratch, &["-i", &BYTES_PER_INODE.to_string()])?;
        let filesystem = Arc::new(read_blocks(&file)?);
        std::fs::remove_file(scratch)?;
        let mut cache = lock(&self.cache);
        cache.push_front((size, filesystem.clone()));
        cache.truncate(MAX_CACHED_SIZES);
        Ok(filesystem)
    }
}

/// Creates a sparse file at `path` that holds an empty ext4 filesystem of `size` bytes, with a UUID of its
/// own and with at least `inodes` inodes.
pub fn create_with_inodes(path: &Path, size: u64, inodes: u64) -> Result<File> {
    let file = create_sparse(path, size)?;
    format(path, &["-N", &inodes.to_string(), "-O", "large_dir"]).map(|()| file)
}

/// Copies the first `length` bytes of `source` to a new file at `path`, with a hole for each block of zeros.
/// The filesystem in the file is never parsed, so it is safe to copy a disk that a guest has written.
///
/// The copy shares no blocks with the source, even where the host's filesystem could, because the daemon
/// counts each disk's blocks as space that this disk has used.
pub fn copy(source: &File, path: &Path, length: u64) -> io::Result<File> {
    copy_without(source, path, length, Vec::new())
}

/// Does the same as [`copy`], and leaves holes for the `skipped` ranges too. They may be in any order, and
/// may overlap.
pub fn copy_without(
    source: &File,
    path: &Path,
    length: u64,
    mut skipped: Vec<Range<u64>>,
) -> io::Result<File> {
    let (file, mut position) = (create_sparse(path, length)?, 0);
    skipped.sort_by_key(|range| range.start);
    skipped.push(length..length);
    for range in skipped {
        for_each_extent(source, position..range.start.min(length), |offset, bytes| {
            file.write_all_at(bytes, offset)
        })?;
        position = range.end.clamp(position, length);
    }
    Ok(file)
}

/// Turns a file's blocks of zeros into holes.
pub fn punch_zeros(file: &File) -> io::Result<()> {
    let punch = |zeros: Range<u64>| match zeros.is_empty() {
        true => Ok(()),
        false => rustix::fs::fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            zeros.start,
            zeros.end - zeros.start,
        ),
    };
    let (length, mut position) = (file.metadata()?.len(), 0);
    for_each_extent(file, 0..length, |offset, bytes| {
        punch(position..offset)?;
        position = offset + bytes.len() as u64;
        Ok(())
    })?;
    Ok(punch(position..length)?)
}

/// Returns a CRC-32 of the non-zero blocks and their offsets. It does not depend on which zeros are stored as
/// holes.
pub fn checksum(file: &File) -> io::Result<u32> {
    let mut crc = flate2::Crc::new();
    for_each_extent(file, 0..file.metadata()?.len(), |offset, bytes| {
        for (offset, block) in (offset..).step_by(BLOCK_BYTES).zip(bytes.chunks(BLOCK_BYTES)) {
            crc.update(&offset.to_le_bytes());
            crc.update(block);
        }
        Ok(())
    })?;
    Ok(crc.sum())
}

pub fn create_sparse(path: &Path, size: u64) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.set_len(size).map(|()| file)
}

pub fn find_mke2fs() -> Result<PathBuf> {
    let usual =
        ["/usr/sbin/mke2fs", "/sbin/mke2fs"].map(PathBuf::from).into_iter().find(|path| path.is_file());
    usual.or_else(|| find_program("mke2fs")).context("mke2fs is missing; install e2fsprogs")
}

pub(super) fn format(path: &Path, extra_arguments: &[&str]) -> Result<()> {
    let output = Command::new(find_mke2fs()?)
        .env_clear()
        // Ignore the host's mke2fs.conf, which could turn on any feature.
        .env("MKE2FS_CONFIG", "/dev/null")
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-m", "0"])
        // Use no journal and no backup superblocks, because a Run's disk never has to survive a crash.
        .args(["-O", "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file"])
        .args(["-O", "huge_file,uninit_bg,dir_nlink,extra_isize"])
        .args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"])
        .args(extra_arguments)
        .arg(path)
        .stdin(Stdio::null())
        .output()
        .context("run mke2fs")?;
    ensure!(output.status.success(), "mke2fs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn read_blocks(file: &File) -> io::Result<EmptyFilesystem> {
    let mut blocks = Vec::new();
    let keep = |offset, bytes: &[u8]| {
        blocks.push((offset, bytes.into()));
        Ok(())
    };
    for_each_extent(file, 0..file.metadata()?.len(), keep).map(|()| EmptyFilesystem(blocks))
}

/// Calls `visit` with the offset and the bytes of each run of non-zero blocks in `range`, in order.
fn for_each_extent(
    file: &File,
    range: Range<u64>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    // An allocated block that was never written counts as a hole only until it is cached. Readahead would
    // cache each following hole and so turn it into data, and the whole disk would be read. So turn readahead
    // off.
    let metadata = file.metadata()?;
    if metadata.blocks() * 512 >= metadata.len() / 2 {
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random)?;
    }
    let (mut position, mut buffer) = (range.start, vec![0; 64 * BLOCK_BYTES]);
    while position < range.end {
        let data = match rustix::fs::seek(file, SeekFrom::Data(position)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            start => start?,
        };
        // Round to whole blocks, because the host's filesystem may have smaller ones.
        position = position.max(data - data % BLOCK_BYTES as u64);
        let hole =
            rustix::fs::seek(file, SeekFrom::Hole(data))?.next_multiple_of(BLOCK_BYTES as u64).min(range.end);
        if hole <= position {
            return Ok(());
        }
        while position < hole {
            let chunk = &mut buffer[..(hole - position).min(64 * BLOCK_BYTES as u64) as usize];
            file.read_exact_at(chunk, position)?;
            let is_zero = Vec::from_iter(
                chunk.chunks(BLOCK_BYTES).map(|block| *block == [0; BLOCK_BYTES][..block.len()]),
            );
            let mut rest = &chunk[..];
            for blocks in is_zero.chunk_by(PartialEq::eq) {
                let bytes;
                (bytes, rest) = rest.split_at(rest.len().min(blocks.len() * BLOCK_BYTES));
                if !blocks[0] {
                    visit(position, bytes)?;
                }
                position += bytes.len() as u64;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_are_allocated_but_were_never_written_are_not_read() {
        let file = tempfile::tempfile_in("/var/tmp").unwrap();
        file.write_all_at(&vec![1; 2 << 20], 0).unwrap();
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, 128 << 20).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        checksum(&file).unwrap();
        assert!(rustix::fs::seek(&file, SeekFrom::Hole(0)).unwrap() < 16 << 20);
    }
}
