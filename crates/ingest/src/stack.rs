//! Turns the layers of a pulled or imported image into a tree in the library, and reuses stored layers.
//!
//! A layer that is the same on any parents is keyed by its diff id alone, so images share it at any position.
//! Any other is keyed by the diff ids of itself and all its parents. A manifest can name any diff id, so a
//! stored layer is reused only once the image's source has proved that it has that content.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::job::Job;
use sandboxd_backend::image::{Tree, WorkDir};
use sandboxd_host::image_ids;
use sandboxd_model::{Digest, Image, ImageConfig, ImageLink, Reason, Result};
use sandboxd_parsers::image::blob::check_digest;
use sandboxd_parsers::image::oci::Layer;
use sandboxd_parsers::image::read_error;
use sandboxd_worker::{Limits, Unpack, Unpacked, add_high_ids};

/// The name of the note that holds a layer's [`Usage`].
const USAGE_NOTE: Digest = Digest([0; 32]);

/// The layers of an image that have been added so far.
pub struct Stack<'a> {
    job: &'a Job,
    work: &'a WorkDir,
    /// All the layers of the image.
    layers: &'a [Layer],
    limits: Limits,
    tree: Tree,
    /// The mounts of the first layers of `tree`. A layer is mounted only when another is unpacked on it.
    mounts: Vec<OwnedFd>,
}

/// A layer in the library, which the job's work folder keeps.
pub struct StoredLayer {
    pub key: Digest,
    usage: Usage,
}

/// What a layer counts against the limits of each image that has it.
#[derive(Serialize, Deserialize)]
struct Usage {
    bytes: u64,
    entries: u64,
    high_ids: BTreeSet<u32>,
}

impl<'a> Stack<'a> {
    pub fn new(job: &'a Job, work: &'a WorkDir, layers: &'a [Layer]) -> Result<Self> {
        let limits = job.worker_limits();
        limits.spend(layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)), 0)?;
        Ok(Self { job, work, layers, limits, tree: Tree::default(), mounts: Vec::new() })
    }

    /// Returns the stored layers that have the diff id of the layer at `position`, and fit its parents.
    pub fn find(&self, position: usize) -> Result<Vec<StoredLayer>> {
        let (library, mut found) = (&self.job.images.library, Vec::new());
        for key in [false, true].map(|depends_on_parents| self.key(position, depends_on_parents)) {
            if library.keep_layer(self.work, key)? {
                found.extend(library.layer_note(key, USAGE_NOTE).map(|usage| StoredLayer { key, usage }));
            }
        }
        Ok(found)
    }

    /// Adds the next layer, which is at `position`, from its blob. Returns its key, unless it is empty.
    ///
    /// `blob` must fail at its end if its digest is wrong.
    pub fn add(&mut self, position: usize, mut blob: impl Read + Send) -> Result<Option<Digest>> {
        let outcome = match self.find(position)?.into_iter().next() {
            Some(stored) => self.verify(position, &mut blob).map(|()| Some(stored)),
            None => self.unpack(position, &mut blob),
        };
        // If the blob was changed in transit, report the wrong digest and not the damage that it caused.
        if outcome.as_ref().err().is_none_or(|error| error.reason == Reason::BadImage) {
            io::copy(&mut blob, &mut io::sink()).map_err(read_error)?;
        }
        outcome?.map(|stored| self.push(stored)).transpose()
    }

    /// Adds the next layer, whose content the image's source is known to have. Returns its key.
    pub fn push(&mut self, StoredLayer { key, usage }: StoredLayer) -> Result<Digest> {
        self.limits = self.limits.spend(usage.bytes, usage.entries)?;
        add_high_ids(&mut self.tree.high_ids, usage.high_ids)?;
        // Overlayfs refuses to stack a layer twice. The higher one hides all that the lower one has.
        if let Some(earlier) = self.tree.layers.iter().position(|other| *other == key) {
            self.tree.layers.remove(earlier);
            self.mounts.truncate(earlier);
        }
        self.tree.layers.push(key);
        Ok(key)
    }

    /// Stores the tree, and gives it its name.
    pub fn finish(mut self, config: ImageConfig, link: &ImageLink) -> Result<Image> {
        add_high_ids(&mut self.tree.high_ids, image_ids::parse_list(&config.defaults.user))?;
        if !config.volumes.is_empty() {
            self.add_volumes(&Vec::from_iter(config.volumes.iter().map(String::as_str)))?;
        }
        self.job.check_not_canceled()?;
        let library = &self.job.images.library;
        library.add_tree(self.work, link.tree, &Tree { config, ..self.tree })?;
        Ok(library.link(link)?.context("the image's tree is missing")?)
    }

    fn verify(&self, position: usize, blob: impl Read + Send) -> Result<()> {
        let found = sandboxd_worker::decompress(blob, self.limits, &|| self.job.check(), |_| Ok(()))?;
        self.check_diff_id(position, found.digest)
    }

    fn unpack(&mut self, position: usize, blob: impl Read + Send) -> Result<Option<StoredLayer>> {
        let (job, how) = (self.job, Unpack { is_layer: true, limits: self.limits });
        let scratch = job.scratch(self.work, self.mount()?)?;
        let Unpacked { diff_id, bytes, entries, high_ids, depends_on_parents } =
            sandboxd_worker::unpack(scratch.root(), blob, how, &|| job.check())?;
        self.check_diff_id(position, diff_id)?;
        if entries == 0 {
            self.limits = self.limits.spend(bytes, 0)?;
            return Ok(None);
        }
        let (key, usage) = (self.key(position, depends_on_parents), Usage { bytes, entries, high_ids });
        job.store_scratch(self.work, key, scratch)?;
        job.images.library.add_layer_note(key, USAGE_NOTE, &usage)?;
        Ok(Some(StoredLayer { key, usage }))
    }

    /// Adds a layer with those of the folders at `paths` that are missing, if there are any.
    fn add_volumes(&mut self, paths: &[&str]) -> Result<()> {
        let job = self.job;
        let content =
            serde_json::to_vec(&("volumes", &self.tree.layers, paths)).map_err(anyhow::Error::from)?;
        let (key, scratch) = (Digest::sha256(content), job.scratch(self.work, self.mount()?)?);
        if sandboxd_worker::make_volumes(scratch.root(), paths, self.limits, &|| job.check())? {
            job.store_scratch(self.work, key, scratch)?;
            self.tree.layers.push(key);
        }
        Ok(())
    }

    fn mount(&mut self) -> Result<&[OwnedFd]> {
        let more = self.job.images.mount_layers(&self.tree.layers[self.mounts.len()..])?;
        self.mounts.extend(more);
        Ok(&self.mounts)
    }

    fn check_diff_id(&self, position: usize, found: Digest) -> Result<()> {
        check_digest("an unpacked layer", Some(self.layers[position].diff_id), found)
    }

    fn key(&self, position: usize, depends_on_parents: bool) -> Digest {
        let (kind, first) = if depends_on_parents { ("chain", 0) } else { ("diff", position) };
        let diff_ids = self.layers[first..=position].iter().map(|layer| &layer.diff_id.0[..]);
        Digest::sha256_parts(&Vec::from_iter([kind.as_bytes()].into_iter().chain(diff_ids)))
    }
}
