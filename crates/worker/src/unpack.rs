//! Unpacks a tar archive, which may be compressed, into a root filesystem.

use std::collections::BTreeSet;
use std::io::{BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd};

use serde::{Deserialize, Serialize};

use super::decompress::{Decompressed, decompress};
use super::limits::{Limits, Meter, add_high_ids};
use super::process::{self, Check};
use super::protocol::Inputs;
use super::tree::Tree;
use sandboxd_model::{Digest, Result};
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::read_error;
use sandboxd_parsers::image::tarball::Tarball;

pub const JOB: &str = "unpack";

/// How to unpack an archive.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Unpack {
    /// Whether whiteouts apply. Otherwise they are ordinary files.
    pub is_layer: bool,
    pub limits: Limits,
}

/// What an archive has added to a root filesystem.
#[derive(Default, Serialize, Deserialize)]
pub struct Unpacked {
    /// The digest of the uncompressed archive.
    pub diff_id: Digest,
    /// How much counts against `images.max_size`.
    pub bytes: u64,
    /// How much counts against `images.max_entries`. It is 0 only if the archive is empty.
    pub entries: u64,
    /// The owners and groups that are not among the ids that every Run has.
    pub high_ids: BTreeSet<u32>,
    /// Whether the archive has a member for the root folder.
    pub lists_root: bool,
    /// If this is false, the changes are the same whatever the root held before, so they can be stacked on
    /// any other layers.
    pub depends_on_parents: bool,
}

/// Unpacks `archive` into `root`, which is a detached mount.
pub fn unpack(root: BorrowedFd, archive: impl Read + Send, how: Unpack, check: Check) -> Result<Unpacked> {
    let Decompressed { digest, bytes, value: answer } = decompress(archive, how.limits, check, |stream| {
        process::run::<Unpacked>(JOB, &how, &[root], check, |data| process::send(stream, data))
    })?;
    let (bytes, mut high_ids) = (bytes.max(answer.bytes), BTreeSet::new());
    how.limits.spend(bytes, answer.entries)?;
    add_high_ids(&mut high_ids, answer.high_ids)?;
    Ok(Unpacked { diff_id: digest, bytes, high_ids, ..answer })
}

pub fn work(how: Unpack, Inputs { data, folders }: Inputs) -> Result<Unpacked> {
    let meter = Meter::new(how.limits);
    let mut tree = Tree::new(folders[0].as_fd(), &meter, how.is_layer);
    let mut tarball = Tarball::new(BufReader::with_capacity(BUFFER_BYTES, data));
    while let Some(member) = tarball.next_member().map_err(read_error)? {
        tree.add_member(&member, &mut tarball)?;
    }
    Ok(Unpacked {
        bytes: meter.bytes.get(),
        entries: meter.entries.get(),
        lists_root: tree.lists_root().map_err(anyhow::Error::from)?,
        depends_on_parents: tree.depends_on_parents().map_err(anyhow::Error::from)?,
        high_ids: tree.high_ids,
        ..Default::default()
    })
}
