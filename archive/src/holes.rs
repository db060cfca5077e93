//! Sparse files: finds the holes in a file, and turns blocks of zeros into holes when a file is copied.
//!
//! [`crate::Packer`] and both ends of a file transfer use this, so that a sparse file stays sparse.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const BLOCK_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 64 * BLOCK_BYTES;
/// The most extents that are listed for one file. This keeps its header in an archive to about 100 KiB.
const MAX_EXTENTS: usize = 4096;

/// A number of bytes that a copy is about to write, or to leave as a hole.
pub enum Segment {
    Data(u64),
    Hole(u64),
}

/// Copies `from` into the empty file `to`, leaving a hole for each block of zeros. Returns the file's length.
///
/// `allow` is called before each segment, and can end the copy by returning an error.
pub fn copy_with_holes(
    from: &mut impl Read,
    to: &File,
    mut allow: impl FnMut(Segment) -> io::Result<()>,
) -> io::Result<u64> {
    let (mut buffer, mut length) = (Vec::with_capacity(BUFFER_BYTES), 0);
    while from.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut buffer)? > 0 {
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            let is_zero = |block: &[u8]| [0; BLOCK_BYTES].starts_with(block);
            let is_hole = rest.chunks(BLOCK_BYTES).take(1).all(is_zero);
            let same_kind = rest.chunks(BLOCK_BYTES).take_while(|block| is_zero(block) == is_hole);
            let (segment, after) = rest.split_at(same_kind.map(<[u8]>::len).sum());
            if is_hole {
                allow(Segment::Hole(segment.len() as u64))?;
            } else {
                allow(Segment::Data(segment.len() as u64))?;
                to.write_all_at(segment, length)?;
            }
            length += segment.len() as u64;
            rest = after;
        }
        buffer.clear();
    }
    to.set_len(length).map(|()| length)
}

/// Returns the ranges of data in the first `size` bytes of `file`, or `None` if those bytes have no holes.
///
/// If there are too many ranges, the shortest holes are treated as data. This moves the file's position.
pub fn data_extents(file: &File, size: u64) -> Option<Vec<Range<u64>>> {
    let (mut extents, mut end, mut shortest_hole) = (Vec::new(), 0, 1);
    while end < size {
        let start = match seek(file, SeekFrom::Data(end)) {
            Ok(start) if start < size => start,
            Ok(_) | Err(Errno::NXIO) => break,
            // This filesystem cannot tell where the holes are.
            Err(_) => return None,
        };
        end = seek(file, SeekFrom::Hole(start)).ok()?.clamp(start + 1, size);
        push_or_merge(&mut extents, start..end, shortest_hole);
        while extents.len() > MAX_EXTENTS {
            shortest_hole *= 2;
            for extent in std::mem::take(&mut extents) {
                push_or_merge(&mut extents, extent, shortest_hole);
            }
        }
    }
    let is_dense = size == 0 || extents.first() == Some(&(0..size));
    (!is_dense).then_some(extents)
}

/// Appends `extent`, or merges it with the last extent if the gap is shorter than `shortest_hole`.
fn push_or_merge(extents: &mut Vec<Range<u64>>, extent: Range<u64>, shortest_hole: u64) {
    match extents.last_mut() {
        Some(last) if extent.start.saturating_sub(last.end) < shortest_hole => last.end = extent.end,
        _ => extents.push(extent),
    }
}
