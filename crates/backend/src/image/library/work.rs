//! The folders under `work/`, in which jobs build things. A job's folder also lists the layers and trees that
//! the job needs, which no sweep deletes for as long as the folder exists.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Library, WORK, if_found};
use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::{lock_folder, make_private_dir};
use sandboxd_model::{Digest, random_id};

/// The file in a work folder that lists the keys of the layers and the ids of the trees that it keeps.
const KEPT: &str = ".kept";

/// A locked folder under `work/`, which starts out empty. It is removed when this value is dropped.
pub struct WorkDir {
    pub path: PathBuf,
    _lock: File,
}

impl Library {
    /// Takes the work folder for `purpose`. Returns `None` while another job, in any process, holds that
    /// folder. If a dead daemon left files in it, this also returns `None`, and the caller must try again.
    pub fn try_claim(&self, purpose: Digest) -> Result<Option<WorkDir>> {
        let path = self.item(WORK, purpose);
        make_private_dir(&path)?;
        let Some(lock) = lock_folder(&path, File::try_lock)? else { return Ok(None) };
        let work = WorkDir { path, _lock: lock };
        // If a dead daemon left files in the folder, dropping `work` removes it, and the next attempt creates
        // it again.
        Ok(fs::read_dir(&work.path)?.next().is_none().then_some(work))
    }

    /// Returns the layers and trees that the work folders other than `own` keep.
    pub(super) fn kept_by_others(&self, own: Option<&WorkDir>) -> io::Result<HashSet<Digest>> {
        let mut kept = HashSet::new();
        let folders = self.ids(WORK)?.into_iter().map(|purpose| self.item(WORK, purpose));
        for folder in folders.filter(|folder| own.is_none_or(|own| own.path != *folder)) {
            kept.extend(read_lines(&folder.join(KEPT))?.lines().filter_map(Digest::parse));
        }
        Ok(kept)
    }

    /// Moves a file or a folder out of the library. [`Self::remove_abandoned_work`] deletes it, which is slow
    /// but needs no lock.
    pub(super) fn discard(&self, path: &Path) -> io::Result<()> {
        fs::rename(path, self.dir.join(WORK).join(random_id()))
    }

    pub(super) fn remove_abandoned_work(&self) -> io::Result<()> {
        for entry in if_found(fs::read_dir(self.dir.join(WORK)))?.into_iter().flatten() {
            let path = entry?.path();
            if let Some(_lock) = lock_folder(&path, File::try_lock)? {
                ignore_missing(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })?;
            }
        }
        Ok(())
    }
}

impl WorkDir {
    /// Keeps a layer or a tree. The caller must have locked the library, and seen that the item exists.
    pub(super) fn keep(&self, id: Digest) -> io::Result<()> {
        append_line(&self.path.join(KEPT), &id.to_string())
    }

    /// Returns a path in this folder that nothing else uses.
    pub fn new_path(&self) -> PathBuf {
        self.path.join(random_id())
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// Adds a line to a file. The line break comes first, so that a torn line cannot spoil the next.
pub fn append_line(path: &Path, line: &str) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?.write_all(format!("\n{line}").as_bytes())
}

/// Reads a file that [`append_line`] may have written.
pub fn read_lines(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&if_found(fs::read(path))?.unwrap_or_default()).into_owned())
}
