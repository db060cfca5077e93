//! Gives a microVM its image as one ext4 file, because Firecracker has too few drives for a stack of layers.
//!
//! A tree of one layer is such a file already. Any other tree is flattened on first use. The copy stays while
//! the tree is held, kept or leased, and can be evicted otherwise.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::sweep::Tally;
use super::trees::removed_meanwhile;
use super::work::WorkDir;
use super::{FLAT, LAYERS, Library, TREES, if_found, sync};
use sandboxd_layers::{merged_view, seal};
use sandboxd_model::{Digest, ImageLease, ImageLink};

const CLAIM_RETRY_INTERVAL: Duration = Duration::from_millis(50);

impl Library {
    /// Opens the image as one file, which is made first if necessary. If several callers ask at once, in any
    /// process, one of them makes it and the others wait.
    pub fn open_flat(&self, link: &ImageLink) -> Result<(File, ImageLease)> {
        let guard = self.lock(File::lock_shared)?;
        let (path, lease) = (self.flat_path(link)?, self.lease(link.tree)?);
        drop(guard);
        while !path.exists() {
            match self.try_claim(Digest::sha256_parts(&[b"flatten", &link.tree.0]))? {
                Some(work) => {
                    if !path.exists() {
                        self.flatten(&work, link).context("flatten the image")?;
                    }
                    break;
                }
                None => std::thread::sleep(CLAIM_RETRY_INTERVAL),
            }
        }
        Ok((if_found(File::open(path))?.ok_or_else(|| removed_meanwhile(link))?, lease))
    }

    /// Returns the path of the file that has the whole image. That file may not exist yet.
    pub fn flat_path(&self, link: &ImageLink) -> Result<PathBuf> {
        Ok(match self.read_tree(link.tree)?.ok_or_else(|| removed_meanwhile(link))?.layers[..] {
            [only] => self.item(LAYERS, only),
            _ => self.item(TREES, link.tree).join(FLAT),
        })
    }

    fn flatten(&self, work: &WorkDir, link: &ImageLink) -> Result<()> {
        let tree = self.keep_tree(work, link.tree)?.ok_or_else(|| removed_meanwhile(link))?;
        let (folder, copy) = (self.item(TREES, link.tree), work.new_path());
        let view = merged_view(&self.mount_layers(&tree.layers)?)?;
        self.with_disk_room(Tally::default().add(self, &tree.layers), || seal(view.as_fd(), &copy))?;
        self.add_file(work, link.tree, &copy, &folder.join(FLAT))?;
        tracing::info!(image = %link.name, "flattened, for microVMs");
        // A snapshot that is taken later needs this very file, also after a power cut.
        Ok(sync(&folder)?)
    }
}
