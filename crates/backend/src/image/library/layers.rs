//! Adds, keeps and mounts the library's layers, and stores notes about them.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::work::{WorkDir, append_line, read_lines};
use super::{LAYERS, Library, NOTES, file_bytes, sync};
use sandboxd_host::ignore_missing;
use sandboxd_model::Digest;

impl Library {
    /// Moves the file `sealed` into the library as the layer `key`, which `work` then keeps. If the layer
    /// exists already, it stays as it is. This evicts or fails if the layer would exceed `images.max_total`.
    pub fn add_layer(&self, work: &WorkDir, key: Digest, sealed: &Path) -> Result<()> {
        if !self.keep_layer(work, key)? {
            self.add_file(work, key, sealed, &self.item(LAYERS, key))?;
        }
        Ok(ignore_missing(fs::remove_file(sealed))?)
    }

    /// Makes `work` keep the layer `key`. Returns false if there is no such layer.
    pub fn keep_layer(&self, work: &WorkDir, key: Digest) -> Result<bool> {
        let _guard = self.lock(File::lock_shared)?;
        Ok(self.item(LAYERS, key).exists() && work.keep(key).map(|()| true)?)
    }

    /// Attaches a small note to a layer that the caller keeps, unless it has one called `name` already. Notes
    /// say what a layer contains and from where it has been pulled, and are deleted with it.
    pub fn add_layer_note(&self, layer: Digest, name: Digest, note: &impl Serialize) -> Result<()> {
        if self.layer_note::<IgnoredAny>(layer, name).is_none() {
            append_line(&self.item(NOTES, layer), &format!("{name} {}", serde_json::to_string(note)?))?;
        }
        Ok(())
    }

    /// Returns a layer's note. Notes are not synced, so a power cut may lose one.
    pub fn layer_note<T: DeserializeOwned>(&self, layer: Digest, name: Digest) -> Option<T> {
        let (notes, prefix) = (read_lines(&self.item(NOTES, layer)).ok()?, format!("{name} "));
        notes.lines().find_map(|line| serde_json::from_str(line.strip_prefix(&prefix)?).ok())
    }

    /// Returns a new detached mount of each layer. The caller must keep or hold them.
    ///
    /// Overlayfs refuses a layer that occurs twice, so only the higher one is mounted. It hides all of the
    /// lower.
    pub fn mount_layers(&self, keys: &[Digest]) -> Result<Vec<OwnedFd>> {
        let keys = (0..keys.len()).filter(|&at| !keys[at + 1..].contains(&keys[at])).map(|at| keys[at]);
        let mount = |key| self.mounts.mount(File::open(self.item(LAYERS, key))?);
        keys.map(|key| mount(key).with_context(|| format!("mount the layer {key}"))).collect()
    }

    /// Returns the space that a layer takes on the host's disk.
    pub fn layer_bytes(&self, key: Digest) -> u64 {
        file_bytes(&self.item(LAYERS, key))
    }

    /// Makes an ext4 file durable and read-only, and moves it into the library as a part of the item `id`.
    pub(super) fn add_file(&self, work: &WorkDir, id: Digest, from: &Path, to: &Path) -> Result<()> {
        // Each VMM reads the file under its own uid. The folder's mode keeps other users out.
        fs::set_permissions(from, Permissions::from_mode(0o444))?;
        sync(from)?;
        self.admit(work, id, from, to, file_bytes(from))
    }
}
