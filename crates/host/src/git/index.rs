//! Parses git's index, so that `scan` can list its submodules, and `quarantine` and the CLI can check its
//! paths.
//!
//! The format is described in gitformat-index(5).

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::config;
use super::names::is_in_work_tree;

/// The size limit of an index that is checked, which also applies to the total length of its paths.
const MAX_BYTES: u64 = 256 << 20;
const NAME_LENGTH_MASK: u16 = 0xfff;
const TYPE_MASK: u32 = 0o170000;
const GITLINK: u32 = 0o160000;
const HAS_EXTENDED_FLAGS: u16 = 0x4000;
const SKIP_WORKTREE: u16 = 0x4000;
const MAX_NAME_BYTES: u64 = 64 << 10;

/// A submodule that the index lists.
pub struct Submodule {
    pub path: PathBuf,
    /// Whether a sparse checkout leaves the submodule out, so that its folder is not expected to exist.
    pub is_skipped: bool,
}

struct Entry<'a> {
    path: &'a [u8],
    mode: u32,
    is_skipped: bool,
    /// Whether the lengths in the entry agree with `path`. If they do not, git may read a different path.
    is_consistent: bool,
}

/// Whether a file of this name in a git directory is the index, or the shared part of a split index.
pub fn is_index_name(name: &OsStr) -> bool {
    let name = name.as_bytes().to_ascii_lowercase();
    name == b"index" || name.starts_with(b"sharedindex.")
}

/// Returns at most `limit` of the submodules in the index, which is where `git status` looks for them. It
/// does not use `.gitmodules`. For a damaged index, this returns the submodules that come before the damage.
pub fn submodules(index: impl Read, hash_len: usize, limit: usize) -> Vec<Submodule> {
    let mut found = Vec::new();
    let _ = read_entries(&mut BufReader::new(index), hash_len, |Entry { path, mode, is_skipped, .. }| {
        if mode & TYPE_MASK == GITLINK && !path.is_empty() {
            found.push(Submodule { path: OsStr::from_bytes(path).into(), is_skipped });
        }
        found.len() < limit
    });
    found
}

/// Whether the index is well formed and all of its paths stay in the work tree and out of `.git`.
///
/// Git trusts the paths in its index, so `git checkout .` would write an entry named `.git/hooks/x`. `config`
/// is the repository's config file, which gives the length of a hash.
pub fn has_only_safe_paths(index: &File, config: &[u8]) -> bool {
    let check = || {
        let length = index.metadata().ok().map(|found| found.len()).filter(|length| *length <= MAX_BYTES)?;
        // The EOIE extension lets git find entries by their offsets, so git could see entries that this check
        // misses.
        let mut end = vec![0; length.min(80) as usize];
        index.read_exact_at(&mut end, length.saturating_sub(80)).ok()?;
        if end.windows(4).any(|word| word == b"EOIE") {
            return None;
        }
        let (mut reader, mut path_bytes) = (BufReader::new(index.take(length)), 0);
        let all_passed = read_entries(&mut reader, config::hash_len(config)?, |entry| {
            path_bytes += entry.path.len() as u64;
            path_bytes <= MAX_BYTES && entry.is_consistent && is_in_work_tree(entry.path)
        });
        all_passed.ok()
    };
    check().unwrap_or(false)
}

/// Calls `visit` with each entry, and stops early if it returns false. Returns whether it accepted every
/// entry.
fn read_entries(
    index: &mut impl BufRead,
    hash_len: usize,
    mut visit: impl FnMut(Entry) -> bool,
) -> io::Result<bool> {
    let damaged = || io::Error::from(io::ErrorKind::InvalidData);
    let (signature, version) = (read_array::<4>(index)?, u32::from_be_bytes(read_array(index)?));
    if &signature != b"DIRC" || !(2..=4).contains(&version) {
        return Err(damaged());
    }
    let mut name = Vec::new();
    for _ in 0..u32::from_be_bytes(read_array(index)?) {
        // The times, the device and the inode come first. The owner, the size and the hash follow the mode.
        skip(index, 24)?;
        let mode = u32::from_be_bytes(read_array(index)?);
        skip(index, 12 + hash_len)?;
        let flags = u16::from_be_bytes(read_array(index)?);
        let is_extended = flags & HAS_EXTENDED_FLAGS != 0;
        let extended_flags = if is_extended { u16::from_be_bytes(read_array(index)?) } else { 0 };

        // Version 4 stores only how a name differs from the one before it.
        let dropped = if version == 4 { varint(index)? } else { name.len() };
        let kept = name.len().checked_sub(dropped);
        name.truncate(kept.unwrap_or(0));
        index.by_ref().take(MAX_NAME_BYTES).read_until(0, &mut name)?;
        if name.pop() != Some(0) || mode == 0 || name.len() as u64 > MAX_NAME_BYTES {
            return Err(damaged());
        }
        if version < 4 {
            let length = 42 + hash_len + 2 * usize::from(is_extended) + name.len() + 1;
            skip(index, length.next_multiple_of(8) - length)?;
        }

        let is_consistent = kept.is_some()
            && name.len().min(NAME_LENGTH_MASK.into()) == usize::from(flags & NAME_LENGTH_MASK);
        if !visit(Entry { path: &name, mode, is_skipped: extended_flags & SKIP_WORKTREE != 0, is_consistent })
        {
            return Ok(false);
        }
    }
    Ok(true)
}

fn read_array<const N: usize>(index: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    index.read_exact(&mut bytes).map(|()| bytes)
}

fn skip(index: &mut impl Read, count: usize) -> io::Result<()> {
    index.read_exact(&mut [0; 64][..count])
}

/// Reads an integer in git's variable-length encoding, in which each continuation byte also adds one.
fn varint(index: &mut impl Read) -> io::Result<usize> {
    let mut value = 0usize;
    loop {
        let [byte] = read_array::<1>(index)?;
        value = value.saturating_add(usize::from(byte & 0x7f));
        if byte & 0x80 == 0 {
            return Ok(value);
        }
        value = value.saturating_add(1).saturating_mul(128);
    }
}
