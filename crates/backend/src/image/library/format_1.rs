//! Opens the images that release 0.1.0 stored, each of which is one ext4 file beside a record of its config.
//!
//! That file becomes the tree's only layer by a single rename. The record stays as it is, because Runs and
//! snapshots have hard links to it. The file is sparse and far larger than its content, so it is replaced
//! with a sealed layer as soon as nothing depends on its exact bytes.

use std::fs::{self, File};
use std::os::fd::AsFd;

use anyhow::Result;

use super::trees::Tree;
use super::{LAYERS, Library, RECORD, TREES, json, sync};
use sandboxd_host::{ignore_missing, image_ids};
use sandboxd_model::{Digest, ImageConfig};

const DISK: &str = "disk";

impl Library {
    /// Returns the tree for a record of format 1. Its high ids are in an attribute of the layer's root
    /// folder.
    pub(super) fn open_format_1(&self, id: Digest, config: ImageConfig) -> Result<Tree> {
        self.make_folders()?;
        ignore_missing(fs::rename(self.item(TREES, id).join(DISK), self.item(LAYERS, layer_key(id))))?;
        Ok(Tree { layers: vec![layer_key(id)], config, high_ids: Default::default() })
    }

    /// Reseals each image of format 1 that nothing holds and that no other tree is built on.
    pub fn reseal_old_images(&self) -> Result<()> {
        let trees = self.read_trees(Default::default())?;
        for (&id, tree) in &trees {
            let key = layer_key(id);
            let is_shared = || trees.values().filter(|tree| tree.layers.contains(&key)).count() > 1;
            // A smaller file is no reason to evict anything.
            let has_room = || self.has_room(self.layer_bytes(key));
            if tree.layers == [key] && self.user_count(id) == 0 && !is_shared() && has_room() {
                if let Err(error) = self.reseal(id) {
                    tracing::warn!(tree = %id, "an image of an earlier release stays a sparse file: {error:#}");
                }
                self.collect_garbage()?;
            }
        }
        Ok(())
    }

    fn reseal(&self, id: Digest) -> Result<()> {
        let old_key = layer_key(id);
        let Some(work) = self.try_claim(old_key)? else { return Ok(()) };
        let Some(tree) = self.keep_tree(&work, id)?.filter(|tree| tree.layers == [old_key]) else {
            return Ok(());
        };
        let (key, sealed) = (Digest(rand::random()), work.new_path());
        let (root, bytes) = (self.mount_layers(&tree.layers)?.remove(0), self.layer_bytes(old_key));
        self.with_disk_room(bytes, || sandboxd_layers::seal(root.as_fd(), &sealed))?;
        self.add_layer(&work, key, &sealed)?;
        sync(&self.dir.join(LAYERS))?;
        let resealed = Tree { layers: vec![key], high_ids: image_ids::recorded(&root)?, ..tree };

        let _guard = self.lock(File::lock)?;
        // Another job that keeps the tree may have read the old record, and counts on its layer.
        let is_kept_by_others = self.kept_by_others(Some(&work))?.contains(&id);
        if self.user_count(id) == 0 && !self.is_leased(id) && !is_kept_by_others {
            json::write(&self.item(TREES, id), RECORD, &resealed)?;
        }
        Ok(())
    }
}

fn layer_key(tree: Digest) -> Digest {
    Digest::sha256_parts(&[b"format 1", &tree.0])
}
