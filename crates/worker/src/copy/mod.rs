//! The jobs behind a Dockerfile's COPY, ADD, WORKDIR and VOLUME. They behave as Docker's BuildKit does.
//!
//! `spec` describes an instruction, with `chmod` for its mode. `sources` finds what it names, and `walk`
//! reads that as a series of archive members. `destination` adds those to the image, with `owners` for
//! `--chown`. `paths` resolves symlinks on either side.

mod chmod;
mod destination;
mod owners;
mod paths;
mod sources;
mod spec;
mod walk;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use self::destination::Destination;
use self::spec::invalid;
pub use self::spec::{CopySource, CopySpec};
use super::folder::error_at;
use super::limits::{Limits, Meter, add_high_ids};
use super::process::{self, Check};
use super::protocol::Inputs;
use super::tree::Tree;
use crate::normalize::normalize;
use sandboxd_model::{Digest, Hasher, Result};
use sandboxd_parsers::image::compression::BUFFER_BYTES;

pub const COPY_JOB: &str = "copy";
pub const HASH_JOB: &str = "hash-sources";
pub const FOLDERS_JOB: &str = "make-folders";
/// The most folders that one call of [`make_folders`] creates.
const MAX_NEW_FOLDERS: u64 = 100_000;

/// What a job has added to a root filesystem.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Copied {
    /// How much counts against `images.max_size`.
    pub bytes: u64,
    /// How much counts against `images.max_entries`. It is 0 only if nothing has changed.
    pub entries: u64,
    /// The owners and groups that are not among the ids that every Run has.
    pub high_ids: BTreeSet<u32>,
}

/// Copies from `source` into `root`. Both are detached mounts.
pub fn copy(
    source: BorrowedFd,
    root: BorrowedFd,
    spec: &CopySpec,
    limits: Limits,
    check: Check,
) -> Result<Copied> {
    process::run::<Copied>(COPY_JOB, &(spec, limits), &[root, source], check, |_| Ok(()))?.checked(limits)
}

/// Hashes all that [`copy`] would read from `source`, except for the times. The digest does not cover the
/// destination, `chown` or `chmod`.
pub fn hash_sources(source: BorrowedFd, spec: &CopySpec, check: Check) -> Result<Digest> {
    process::run(HASH_JOB, spec, &[source], check, |_| Ok(()))
}

/// Creates the folders on `paths` that `root` lacks. They belong to `user`, or to root if that is empty.
pub fn make_folders(root: BorrowedFd, paths: &[String], user: &str, check: Check) -> Result<Copied> {
    process::run::<Copied>(FOLDERS_JOB, &(paths, user), &[root], check, |_| Ok(()))?.checked(folder_limits())
}

pub fn copy_work((spec, limits): (CopySpec, Limits), Inputs { folders, .. }: Inputs) -> Result<Copied> {
    let (root, source, meter) = (folders[0].as_fd(), folders[1].as_fd(), Meter::new(limits));
    let mut destination = Destination::new(root, &meter, &spec)?;
    let exclude = spec.exclusions().map_err(invalid)?;
    for found in sources::find(source, &spec)? {
        destination.add(source, &found, &exclude)?;
    }
    Ok(Copied::new(&meter, destination.into_high_ids()))
}

pub fn hash_work(spec: CopySpec, Inputs { folders, .. }: Inputs) -> Result<Digest> {
    let (source, mut hasher, mut buffer) = (folders[0].as_fd(), Hasher::default(), vec![0; BUFFER_BYTES]);
    let exclude = spec.exclusions().map_err(invalid)?;
    for found in sources::find(source, &spec)? {
        hasher.add(&Digest::sha256_parts(&[b"source", found.name.as_bytes()]).0);
        walk::walk(source, &found, &exclude, &mut |entry| {
            let member = &entry.member;
            let owner = spec.keep_owners.then_some((member.uid, member.gid));
            let fields = (member.kind.as_byte(), member.mode, owner, member.size, entry.is_implied);
            let fields = format!("{fields:?}");
            let mut parts = vec![fields.as_bytes(), &member.path, &member.link];
            parts.extend(member.attributes.iter().flat_map(|(name, value)| [&name[..], &value[..]]));
            hasher.add(&Digest::sha256_parts(&parts).0);
            while let count @ 1.. = entry.content.read(&mut buffer)? {
                hasher.add(&buffer[..count]);
            }
            Ok(())
        })?;
    }
    Ok(hasher.finish())
}

pub fn folders_work((paths, user): (Vec<String>, String), Inputs { folders, .. }: Inputs) -> Result<Copied> {
    let (root, meter) = (folders[0].as_fd(), Meter::new(folder_limits()));
    let mut tree = Tree::new(root, &meter, false);
    let (mut owner, mut high_ids) = (None, BTreeSet::new());
    for written in &paths {
        let path = normalize(written);
        if tree.open(&path).is_ok() {
            continue;
        }
        // The user is looked up only if a folder needs it, because a later step may still add that user.
        if owner.is_none() && !user.is_empty() {
            tree.implied_owner = *owner.insert(owners::look_up(root, &user)?);
            add_high_ids(&mut high_ids, tree.implied_owner)?;
        }
        destination::make_folder(&tree, &path).map_err(|error| error_at(written.as_bytes(), error))?;
    }
    Ok(Copied::new(&meter, high_ids))
}

impl Copied {
    fn new(meter: &Meter, high_ids: BTreeSet<u32>) -> Self {
        Self { bytes: meter.bytes.get(), entries: meter.entries.get(), high_ids }
    }

    /// Applies the limits again in the daemon, which does not trust a worker's answer.
    fn checked(self, limits: Limits) -> Result<Self> {
        let mut high_ids = BTreeSet::new();
        limits.spend(self.bytes, self.entries)?;
        add_high_ids(&mut high_ids, self.high_ids)?;
        Ok(Self { high_ids, ..self })
    }
}

fn folder_limits() -> Limits {
    Limits::new(0, MAX_NEW_FOLDERS)
}
