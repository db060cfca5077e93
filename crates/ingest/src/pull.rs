//! Pulls an image from a registry. It downloads only the missing layers, several at a time, while earlier
//! ones are unpacked.
//!
//! A download is skipped only if a stored layer was verified from the same blob of the same registry, and the
//! repository has that blob too. The layer's notes record the former, and a HEAD request tells the latter.
//!
//! A pull claims each missing blob, so that concurrent pulls fetch it once. It takes all its claims first, in
//! the order of their digests, so pulls cannot deadlock.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use anyhow::Context;
use tokio::sync::watch;

use super::job::{Job, claim};
use super::registry::Registry;
use super::spool::Spool;
use super::stack::{Stack, StoredLayer};
use sandboxd_model::{Digest, Image, ImageLink, Reference, Result};
use sandboxd_parsers::image::blob::{InspectingReader, VerifyingReader};
use sandboxd_parsers::image::oci::{self, ImagePlan, Layer, Source};
use sandboxd_parsers::image::tar_writer::END_OF_ARCHIVE;

/// The most blobs that a pull downloads ahead, including the one that is being unpacked.
const MAX_DOWNLOADS: usize = 4;

/// How many bytes of an image's layers the host has, and how many there are.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

pub struct Pull {
    pub job: Job,
    pub registry: Registry,
    pub name: Reference,
    pub progress: watch::Sender<Progress>,
}

/// Where one layer of the image comes from.
enum Step {
    /// The layer is the empty one that Docker writes for many instructions.
    Skip,
    Reuse(StoredLayer),
    /// Layers with the same blob share a spool, which holds the claim on that blob.
    Download(Arc<Spool>),
}

impl Pull {
    pub fn run(&self) -> Result<Image> {
        let (job, name) = (&self.job, &self.name);
        let root = self.registry.fetch_root_manifest()?;
        let digest = root.1;
        let (manifest, own_digest) = oci::resolve_manifest(&self.registry, root)?;
        // The tree's id includes the repository. Otherwise a copy of a manifest would be enough to get an
        // image that was pulled from another repository.
        let tree =
            Digest::sha256_parts(&[name.registry.as_bytes(), name.repository.as_bytes(), &own_digest.0]);
        let create_time = SystemTime::now();
        let link =
            ImageLink { name: name.clone(), tenant: None, digest, tree, was_pulled: true, create_time };
        let work = job.wait(claim(&job.images, tree))??;
        if let Some(image) = job.images.library.link(&link)? {
            return Ok(image);
        }
        let ImagePlan { config, layers } = manifest.plan(&self.registry)?;
        thread::scope(|scope| {
            let mut stack = Stack::new(scope, job, &work, &layers)?;
            let steps = self.plan_steps(&stack, &layers)?;
            self.add_layers(&mut stack, &layers, steps)?;
            stack.finish(config, &link)
        })
    }

    /// Decides where each layer comes from. It waits for other pulls that are fetching any of the same blobs.
    fn plan_steps(&self, stack: &Stack, layers: &[Layer]) -> Result<Vec<Step>> {
        let (mut steps, mut missing) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (position, layer) in layers.iter().enumerate() {
            let reusable = self.find_reusable(stack, position, layer)?;
            if reusable.is_none() && layer.diff_id != Digest::sha256(END_OF_ARCHIVE) {
                missing.entry(blob_of(layer)?.0).or_default().push(position);
            }
            steps.push(reusable.map_or(Step::Skip, Step::Reuse));
        }
        let (total_bytes, mut missing_bytes) = (layers.iter().map(|layer| layer.size).sum(), 0);
        for (blob, positions) in missing {
            let [purpose, _] = self.source_notes(Digest(blob));
            let spool = Arc::new(Spool::new(self.job.wait(claim(&self.job.images, purpose))??)?);
            for &position in &positions {
                let reusable = self.find_reusable(stack, position, &layers[position])?;
                steps[position] = reusable.map_or_else(|| Step::Download(spool.clone()), Step::Reuse);
            }
            let first_download =
                positions.iter().find(|&&position| matches!(steps[position], Step::Download(_)));
            missing_bytes += first_download.map_or(0, |&position| layers[position].size);
        }
        self.job.images.library.make_room(missing_bytes, self.job.limits.max_total)?;
        self.progress.send_replace(Progress { done_bytes: total_bytes - missing_bytes, total_bytes });
        Ok(steps)
    }

    fn find_reusable(&self, stack: &Stack, position: usize, layer: &Layer) -> Result<Option<StoredLayer>> {
        let blob = blob_of(layer)?;
        let [from_registry, from_repository] = self.source_notes(blob);
        for stored in stack.find(position)? {
            let has_note = |name| self.job.images.library.layer_note::<()>(stored.key, name).is_some();
            if has_note(from_repository) || (has_note(from_registry) && self.registry.has_blob(blob)?) {
                return Ok(Some(stored));
            }
        }
        Ok(None)
    }

    fn add_layers<'a>(&'a self, stack: &mut Stack<'a, '_>, layers: &[Layer], steps: Vec<Step>) -> Result<()> {
        let (mut steps, mut started) = (steps.into_iter(), HashSet::new());
        thread::scope(|scope| {
            // The scope waits for its threads, so a failure must stop the other downloads.
            let stop_downloads = self.job.canceled.clone().drop_guard();
            for (position, layer) in layers.iter().enumerate() {
                let ahead = steps.as_slice().iter().zip(&layers[position..]);
                let downloads = ahead.filter_map(|(step, layer)| match step {
                    Step::Download(spool) => Some((spool.clone(), layer)),
                    _ => None,
                });
                for (spool, layer) in downloads.take(MAX_DOWNLOADS) {
                    if started.insert(blob_of(layer)?) {
                        let download = move || spool.fill(&self.job, self.open(layer));
                        thread::Builder::new().spawn_scoped(scope, download).context("start a download")?;
                    }
                }
                match steps.next() {
                    Some(Step::Reuse(stored)) => stack.push(stored)?,
                    Some(Step::Download(spool)) => {
                        let (notes, claim) = (self.source_notes(blob_of(layer)?), spool.clone());
                        // Other pulls wait for the claim on the blob, and must then find the notes.
                        let add_notes = move |key| {
                            let (library, _claim) = (&self.job.images.library, claim);
                            Ok(notes
                                .into_iter()
                                .try_for_each(|name| library.add_layer_note(key, name, &()))?)
                        };
                        stack.add(position, spool.reader(&self.job), add_notes)?;
                    }
                    Some(Step::Skip) | None => {}
                }
            }
            stop_downloads.disarm();
            Ok(())
        })
    }

    /// Opens a layer's blob. Reading it reports progress, and fails at the end if its digest is wrong.
    fn open(&self, layer: &Layer) -> Result<impl Read> {
        let report = |outcome: io::Result<usize>| {
            outcome
                .inspect(|count| self.progress.send_modify(|progress| progress.done_bytes += *count as u64))
        };
        let blob = InspectingReader(self.registry.open(&layer.location)?.take(layer.size), report);
        Ok(VerifyingReader::new(blob, "a layer", layer.location.digest()))
    }

    /// Returns the names of two notes. They say that a layer was verified from `blob` of this registry, and
    /// of this very repository.
    fn source_notes(&self, blob: Digest) -> [Digest; 2] {
        ["", self.name.repository.as_str()].map(|repository| {
            Digest::sha256_parts(&[b"blob", self.name.registry.as_bytes(), repository.as_bytes(), &blob.0])
        })
    }
}

fn blob_of(layer: &Layer) -> Result<Digest> {
    Ok(layer.location.digest().context("a registry has no files")?)
}
