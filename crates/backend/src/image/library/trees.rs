//! Adds and reads the library's trees, and protects those that are in use.
//!
//! A Run or a snapshot *holds* a tree, by a hard link to its record. A job *keeps* it, in its work folder.
//! Either stops it from being deleted. A *lease* is a shared lock on the record, which only stops
//! eviction. It covers the time between finding an image and holding or keeping it.
//!
//! The record's ctime changes with each of its links, and so is the time of the tree's last use.

use std::collections::BTreeSet;
use std::fs::{self, File, FileTimes, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::work::WorkDir;
use super::{LAYERS, Library, RECORD, TREES, file_bytes, if_found, json, sync};
use sandboxd_host::state_dir::{IMAGE_HOLD, make_private_dir};
use sandboxd_model::{Digest, Error, ImageConfig, ImageLease, ImageLink, Reason};

/// The content of an image or of a build step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tree {
    /// The keys of the layers, lowest first.
    pub layers: Vec<Digest>,
    pub config: ImageConfig,
    /// The ids of the files' owners and of the config's user that are not among those that every Run has.
    pub high_ids: BTreeSet<u32>,
}

/// The inode and the modification time of a record, which differ once the tree has been made again.
pub type RecordVersion = (u64, i64, i64);

/// A locked file. It is unlocked explicitly, because a child that was just forked shares the descriptor.
struct Locked(File);

impl Tree {
    /// Returns a hash of the tree, which can serve as its id.
    pub fn id(&self) -> Digest {
        Digest::sha256(serde_json::to_vec(self).expect("a tree's maps have strings as keys"))
    }
}

impl Library {
    /// Stores `tree`, whose layers `work` must keep, and makes `work` keep it too. If a tree with this id
    /// exists already, it stays as it is.
    pub fn add_tree(&self, work: &WorkDir, id: Digest, tree: &Tree) -> Result<()> {
        if self.keep_tree(work, id)?.is_some() {
            return Ok(());
        }
        for &key in &tree.layers {
            ensure!(self.item(LAYERS, key).exists(), "the layer {key} is missing");
        }
        sync(&self.dir.join(LAYERS))?;
        let folder = work.new_path();
        make_private_dir(&folder)?;
        json::write(&folder, RECORD, tree)?;
        self.admit(work, id, &folder, &self.item(TREES, id), file_bytes(&folder.join(RECORD)))
    }

    /// Makes `work` keep the tree `id` and its layers. Returns `None` if there is no such tree.
    pub fn keep_tree(&self, work: &WorkDir, id: Digest) -> Result<Option<Tree>> {
        let _guard = self.lock(File::lock_shared)?;
        let Some(tree) = self.read_tree(id)? else { return Ok(None) };
        work.keep(id)?;
        self.mark_as_used(id);
        Ok(Some(tree))
    }

    /// Marks the image as used by the Run in `run_dir`, which keeps its tree from being deleted.
    pub fn hold(&self, link: &ImageLink, run_dir: &Path) -> Result<Tree> {
        let _guard = self.lock(File::lock_shared)?;
        let tree = self.read_tree(link.tree)?.ok_or_else(|| removed_meanwhile(link))?;
        fs::hard_link(self.record_path(link.tree), run_dir.join(IMAGE_HOLD))?;
        Ok(tree)
    }

    pub fn version(&self, link: &ImageLink) -> Result<(Digest, RecordVersion)> {
        let record = if_found(self.record_path(link.tree).metadata())?;
        Ok((link.tree, record_version(&record.ok_or_else(|| removed_meanwhile(link))?)))
    }

    pub(super) fn read_tree(&self, id: Digest) -> Result<Option<Tree>> {
        json::read_with(&self.record_path(id), |format, json| match format {
            1 => self.open_format_1(id, serde_json::from_slice(json)?),
            _ => Ok(serde_json::from_slice(json)?),
        })
    }

    /// Returns how many Runs, pooled sandboxes and snapshots hold a tree.
    pub(super) fn user_count(&self, id: Digest) -> u64 {
        self.record_path(id).metadata().map_or(0, |record| record.nlink() - 1)
    }

    /// Advances the record's ctime. A failure only makes the tree be evicted sooner.
    pub(super) fn mark_as_used(&self, id: Digest) {
        let times = FileTimes::new().set_accessed(SystemTime::now());
        let _ = File::open(self.record_path(id)).and_then(|record| record.set_times(times));
    }

    /// Takes a lease on a tree. The caller must have locked the library.
    pub(super) fn lease(&self, id: Digest) -> io::Result<ImageLease> {
        let record = File::open(self.record_path(id))?;
        record.lock_shared()?;
        Ok(Some(Arc::new(Locked(record))))
    }

    /// Whether any process has a lease on a tree. The caller must have locked the library exclusively.
    pub(super) fn is_leased(&self, id: Digest) -> bool {
        File::open(self.record_path(id)).is_ok_and(|record| Locked(record).0.try_lock().is_err())
    }

    pub(super) fn record_path(&self, id: Digest) -> PathBuf {
        self.item(TREES, id).join(RECORD)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub fn record_version(record: &Metadata) -> RecordVersion {
    (record.ino(), record.mtime(), record.mtime_nsec())
}

/// Returns the error for an image whose tree has gone since it was looked up.
pub fn removed_meanwhile(link: &ImageLink) -> Error {
    let problem = format!("{} was removed or replaced meanwhile; try again", link.name);
    Error::for_field(Reason::ImageNotFound, "image", problem)
}
