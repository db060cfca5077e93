//! Finds the free blocks of a Run's ext4 disk. Free blocks still hold deleted data, so a snapshot leaves them
//! out.
//!
//! The daemon uses this module on a jail's disk. A microVM's disk is read by the guest's own init instead,
//! because the host never parses what a guest's kernel wrote. Only the layout with which the daemon formats
//! disks is supported.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const BLOCK_BYTES: usize = 4096;
/// A block group has as many blocks as its one-block bitmap has bits.
const BLOCKS_PER_GROUP: u64 = 8 * BLOCK_BYTES as u64;

// The offsets of superblock fields within the disk's first block.
const BLOCK_COUNT: usize = 1024 + 0x04;
const GROUP_SIZE: usize = 1024 + 0x20;
const INCOMPATIBLE_FEATURES: usize = 1024 + 0x60;
/// The feature flags `meta_bg` and `64bit`, which would move and widen the group descriptors.
const UNSUPPORTED_FEATURES: u64 = 0x10 | 0x80;

const DESCRIPTOR_BYTES: usize = 32;
// The offsets of fields within a group descriptor.
const BITMAP_BLOCK: usize = 0x00;
const FLAGS: usize = 0x12;
/// The flag which says that no block of the group has ever been used, so the group has no bitmap yet.
const BLOCK_UNINIT: u8 = 0x02;

/// Returns the free blocks as byte ranges, in ascending order. The filesystem must have been synced, and
/// nothing may be writing to it.
pub fn free_ranges(disk: &File) -> io::Result<Vec<Range<u64>>> {
    let read = |block: u64, length| {
        let mut bytes = vec![0; length];
        disk.read_exact_at(&mut bytes, block * BLOCK_BYTES as u64).map(|()| bytes)
    };
    let first_block = read(0, BLOCK_BYTES)?;
    if read_u32(&first_block, GROUP_SIZE) != BLOCKS_PER_GROUP
        || read_u32(&first_block, INCOMPATIBLE_FEATURES) & UNSUPPORTED_FEATURES != 0
    {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the disk has an unknown layout"));
    }
    let blocks = read_u32(&first_block, BLOCK_COUNT);
    let descriptors = read(1, blocks.div_ceil(BLOCKS_PER_GROUP) as usize * DESCRIPTOR_BYTES)?;

    let mut free: Vec<Range<u64>> = Vec::new();
    for (group, descriptor) in (0..).zip(descriptors.chunks(DESCRIPTOR_BYTES)) {
        if descriptor[FLAGS] & BLOCK_UNINIT != 0 {
            continue;
        }
        let bitmap = read(read_u32(descriptor, BITMAP_BLOCK), BLOCK_BYTES)?;
        let is_used = bitmap.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        for (block, _) in (group * BLOCKS_PER_GROUP..blocks).zip(is_used).filter(|(_, is_used)| !is_used) {
            let bytes = block * BLOCK_BYTES as u64..(block + 1) * BLOCK_BYTES as u64;
            match free.last_mut() {
                Some(last) if last.end == bytes.start => last.end = bytes.end,
                _ => free.push(bytes),
            }
        }
    }
    Ok(free)
}

/// Reads the little-endian `u32` at `offset`.
fn read_u32(bytes: &[u8], offset: usize) -> u64 {
    u32::from_le_bytes(std::array::from_fn(|index| bytes[offset + index])).into()
}
