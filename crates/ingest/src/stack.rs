//! Turns the layers of a pulled or imported image into a tree in the library, and reuses stored layers.
//!
//! A layer that is the same on any parents is keyed by its diff id alone, so images share it at any position.
//! Any other is keyed by the diff ids of itself and all its parents. A manifest can name any diff id, so a
//! stored layer is reused only once the image's source has proved that it has that content.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::thread::Scope;

use anyhow::Context;
use rustix::fs::fstat;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::sealer::Sealer;
use sandboxd_backend::image::{Tree, WorkDir};
use sandboxd_host::image_ids;
use sandboxd_layers::{Changes, Scratch};
use sandboxd_model::{Digest, Image, ImageConfig, ImageLink, Reason, Result};
use sandboxd_parsers::image::blob::check_digest;
use sandboxd_parsers::image::oci::Layer;
use sandboxd_parsers::image::read_error;
use sandboxd_worker::{Limits, Unpack, Unpacked, add_high_ids};

/// The name of the note that holds a layer's [`Summary`].
const SUMMARY_NOTE: Digest = Digest([1; 32]);

/// The layers of an image that have been added so far.
pub struct Stack<'scope, 'env> {
    job: &'env Job,
    work: &'env WorkDir,
    sealer: Sealer<'scope, 'env>,
    /// All the layers of the image.
    layers: &'env [Layer],
    limits: Limits,
    tree: Tree,
    /// The highest layer so far that lists the root folder.
    root_layer: Option<Digest>,
}

/// A layer that is in the library or on its way there. The job's work folder keeps it.
pub struct StoredLayer {
    pub key: Digest,
    summary: Summary,
}

/// What each image that has a layer must know about it.
#[derive(Clone, Serialize, Deserialize)]
struct Summary {
    bytes: u64,
    entries: u64,
    high_ids: BTreeSet<u32>,
    lists_root: bool,
}

impl<'scope, 'env> Stack<'scope, 'env> {
    /// Starts an empty stack, whose new layers are stored by threads in `scope`.
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        job: &'env Job,
        work: &'env WorkDir,
        layers: &'env [Layer],
    ) -> Result<Self> {
        let limits = job.worker_limits();
        limits.spend(layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)), 0)?;
        let sealer = Sealer::new(scope, job, work);
        Ok(Self { job, work, sealer, layers, limits, tree: Tree::default(), root_layer: None })
    }

    /// Returns the stored layers that have the diff id of the layer at `position`, and fit its parents.
    pub fn find(&self, position: usize) -> Result<Vec<StoredLayer>> {
        let (library, mut found) = (&self.job.images.library, Vec::new());
        for key in [false, true].map(|depends_on_parents| self.key(position, depends_on_parents)) {
            if library.keep_layer(self.work, key)? {
                found.extend(
                    library.layer_note(key, SUMMARY_NOTE).map(|summary| StoredLayer { key, summary }),
                );
            }
        }
        Ok(found)
    }

    /// Adds the next layer, which is at `position`, from its blob. Unless the layer is empty, `when_stored`
    /// is called with its key, perhaps later and on another thread.
    ///
    /// `blob` must fail at its end if its digest is wrong.
    pub fn add(
        &mut self,
        position: usize,
        mut blob: impl Read + Send,
        when_stored: impl FnOnce(Digest) -> Result<()> + Send + 'scope,
    ) -> Result<()> {
        // A layer that the image has twice is found only once it is stored.
        if self.layers[..position].iter().any(|lower| lower.diff_id == self.layers[position].diff_id) {
            self.sealer.wait()?;
        }
        let outcome = match self.find(position)?.into_iter().next() {
            Some(stored) => self.verify(position, &mut blob).map(|()| (stored, None)),
            None => self.unpack(position, &mut blob).map(|(layer, changes)| (layer, Some(changes))),
        };
        // If the blob was changed in transit, report the wrong digest and not the damage that it caused.
        if outcome.as_ref().err().is_none_or(|error| error.reason == Reason::BadImage) {
            io::copy(&mut blob, &mut io::sink()).map_err(read_error)?;
        }
        let (layer, changes) = outcome?;
        let (library, key, summary) = (&self.job.images.library, layer.key, layer.summary.clone());
        self.push(layer)?;
        match changes {
            None => when_stored(key),
            Some(_) if summary.entries == 0 => Ok(()),
            Some(changes) => self.sealer.store(key, changes, move || {
                library.add_layer_note(key, SUMMARY_NOTE, &summary)?;
                when_stored(key)
            }),
        }
    }

    /// Adds the next layer, whose content the image's source is known to have.
    pub fn push(&mut self, StoredLayer { key, summary }: StoredLayer) -> Result<()> {
        self.limits = self.limits.spend(summary.bytes, summary.entries)?;
        add_high_ids(&mut self.tree.high_ids, summary.high_ids)?;
        if summary.lists_root {
            self.root_layer = Some(key);
        }
        if summary.entries > 0 {
            // Overlayfs refuses to stack a layer twice. The higher one hides all that the lower one has.
            self.tree.layers.retain(|other| *other != key);
            self.tree.layers.push(key);
        }
        Ok(())
    }

    /// Stores the tree, and gives it its name.
    pub fn finish(mut self, config: ImageConfig, link: &ImageLink) -> Result<Image> {
        add_high_ids(&mut self.tree.high_ids, image_ids::parse_list(&config.defaults.user))?;
        self.sealer.wait()?;
        self.restore_root()?;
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

    fn unpack(&mut self, position: usize, blob: impl Read + Send) -> Result<(StoredLayer, Changes)> {
        let (job, how) = (self.job, Unpack { is_layer: true, limits: self.limits });
        let unpack = |scratch: &Scratch| sandboxd_worker::unpack(scratch.root(), blob, how, &|| job.check());
        let (Unpacked { diff_id, bytes, entries, high_ids, lists_root, depends_on_parents }, changes) =
            self.sealer.with_scratch(&self.tree.layers, unpack)?;
        self.check_diff_id(position, diff_id)?;
        let summary = Summary { bytes, entries, high_ids, lists_root };
        Ok((StoredLayer { key: self.key(position, depends_on_parents), summary }, changes))
    }

    /// Gives the root folder the mode and the owner that the image's layers list for it.
    ///
    /// The root comes from the highest layer. If that layer does not list it, it has the root of the image
    /// with which it was first stored. An empty layer on top then corrects that.
    fn restore_root(&mut self) -> Result<()> {
        let (Some(listing), Some(&top)) = (self.root_layer, self.tree.layers.last()) else { return Ok(()) };
        // If the two are the same layer, there is only one mount.
        let mounts = self.job.images.library.mount_layers(&[listing, top])?;
        let mode_and_owner = |root| fstat(root).map(|root| (root.st_mode, root.st_uid, root.st_gid));
        if let [wanted, found] = &mounts[..]
            && mode_and_owner(wanted).context("read a root")?
                != mode_and_owner(found).context("read a root")?
        {
            let changes = self.job.scratch(self.work, &mounts[..1])?.into_changes();
            self.add_extra_layer(Digest::sha256_parts(&[b"root", &listing.0]), &changes)?;
        }
        Ok(())
    }

    /// Adds a layer with those of the folders at `paths` that are missing, if there are any.
    fn add_volumes(&mut self, paths: &[&str]) -> Result<()> {
        let (job, limits) = (self.job, self.limits);
        let content =
            serde_json::to_vec(&("volumes", &self.tree.layers, paths)).map_err(anyhow::Error::from)?;
        let make =
            |scratch: &Scratch| sandboxd_worker::make_volumes(scratch.root(), paths, limits, &|| job.check());
        match self.sealer.with_scratch(&self.tree.layers, make)? {
            (true, changes) => self.add_extra_layer(Digest::sha256(content), &changes),
            (false, _) => Ok(()),
        }
    }

    /// Adds a layer that the image's manifest does not have.
    fn add_extra_layer(&mut self, key: Digest, changes: &Changes) -> Result<()> {
        self.job.store_changes(self.work, key, changes).map(|()| self.tree.layers.push(key))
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
