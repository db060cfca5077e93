//! Stores the images that were pulled, imported, built or committed. They are kept as files, and not in the
//! store, because private daemons share them.
//!
//! A tree is a stack of layers with a config. A link ([`ImageLink`](sandboxd_model::ImageLink)) gives a tree
//! a name, and a step is an entry of the build cache that refers to a tree.
//!
//! ```text
//! names/HASH         one link
//! steps/KEY          one step
//! trees/ID/record    one tree; each Run or snapshot that uses the tree has a hard link to this file
//! trees/ID/flat      the tree as one ext4 file, once a microVM has needed that
//! layers/KEY         one layer, as an ext4 file
//! notes/KEY          what that layer contains, and the repositories from which it has been pulled
//! work/NAME          something that is being built or deleted; it is garbage unless it is locked
//! total              an upper bound of the bytes that the trees and layers take
//! ```
//!
//! Each item is added or removed by a single rename, and reaches the disk before anything that refers to it.
//! Reading or holding an image takes a shared lock on the whole library, and changing it takes an exclusive
//! one.
//!
//! `names`, `steps`, `trees`, `layers` and `work` each manage one folder, and `json` is the format of links
//! and records. `sweep` deletes what nothing refers to. `space` and `quota` enforce the limits of the host
//! and of a tenant. `flatten` serves microVMs, and `format_1` opens the images of release 0.1.0.

mod flatten;
mod format_1;
mod json;
mod layers;
mod names;
mod quota;
mod space;
mod steps;
mod sweep;
#[cfg(test)]
mod tests;
mod trees;
mod work;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use anyhow::Result;

pub use self::names::not_found;
use self::sweep::Tally;
pub use self::trees::Tree;
pub(super) use self::trees::removed_meanwhile;
pub use self::work::WorkDir;
use sandboxd_host::state_dir::make_private_dir;
use sandboxd_layers::LayerMounts;
use sandboxd_model::Digest;

const NAMES: &str = "names";
const STEPS: &str = "steps";
const TREES: &str = "trees";
const LAYERS: &str = "layers";
const NOTES: &str = "notes";
const WORK: &str = "work";
const RECORD: &str = "record";
const FLAT: &str = "flat";

/// The `library/` folder of the state directory.
pub struct Library {
    dir: PathBuf,
    /// Returns the current value of `images.max_total`.
    max_total: Box<dyn Fn() -> u64 + Send + Sync>,
    pub(super) mounts: Arc<LayerMounts>,
    /// The bytes that this process's unfinished copies of whole images may still write.
    promised_bytes: AtomicU64,
    /// An upper bound of what each tenant is using, if it has built something since garbage was last
    /// collected.
    usage_by_tenant: Mutex<HashMap<String, Tally>>,
}

impl Library {
    pub fn new(state_dir: &Path, max_total: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        Self {
            dir: state_dir.join("library"),
            max_total: Box::new(max_total),
            mounts: Arc::default(),
            promised_bytes: AtomicU64::default(),
            usage_by_tenant: Mutex::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    fn lock(&self, lock: fn(&File) -> io::Result<()>) -> Result<File> {
        self.make_folders()?;
        let dir = File::open(&self.dir)?;
        Ok(lock(&dir).map(|()| dir)?)
    }

    fn make_folders(&self) -> Result<()> {
        if !self.dir.join(LAYERS).exists() {
            for folder in [NAMES, STEPS, TREES, NOTES, WORK, LAYERS] {
                make_private_dir(&self.dir.join(folder))?;
            }
            sync(&self.dir)?;
        }
        Ok(())
    }

    fn item(&self, folder: &str, id: Digest) -> PathBuf {
        self.dir.join(folder).join(id.to_string())
    }

    /// Returns the ids of the items in `folder`.
    fn ids(&self, folder: &str) -> io::Result<Vec<Digest>> {
        let entries = if_found(fs::read_dir(self.dir.join(folder)))?.into_iter().flatten();
        let parse = |entry: fs::DirEntry| Digest::parse(entry.file_name().to_str()?);
        entries.filter_map(|entry| entry.map(parse).transpose()).collect()
    }
}

/// Turns a "not found" error into `None`.
fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Returns the space that a file takes, which is 0 if it does not exist.
fn file_bytes(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.blocks() * 512)
}
