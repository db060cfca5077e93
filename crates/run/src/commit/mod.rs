//! Turns a Run's files into a [`Tree`], for `sandboxd image commit` and for each RUN step of a build.
//!
//! The workload is frozen while its files are copied. sandboxd's own changes are then undone in that copy,
//! and never in the Run:
//!
//! | Run | Layers of the tree | Where the changes are undone |
//! |---|---|---|
//! | A jail | The image's, and one with the Run's changes | In that layer, before it is sealed |
//! | A copy of a jail's snapshot | The image's, the snapshot's, the Run's, and one more | In the last |
//! | A microVM | One, unpacked from the archive that `guest` receives | In that layer, before it is sealed |
//!
//! `survey` finds those changes, and `undo` reverts them with `certificate` and `node`.

mod certificate;
mod guest;
mod node;
mod survey;
mod undo;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use sandboxd_proto::{marks, protocol_version};
use tokio::task::block_in_place;

use self::survey::Surveyor;
use self::undo::Cleaner;
use super::capacity::{CapacityTracker, Reservation};
use super::{Run, Runs};
use sandboxd_backend::SealRequest;
use sandboxd_backend::image::{Tree, WorkDir};
use sandboxd_ingest::Job;
use sandboxd_layers::{Scratch, merged_view};
use sandboxd_model::units::format_duration;
use sandboxd_model::{BackendKind, Digest, Error, HOST_IMAGE, MAX_LAYERS, Reason, Result, lock, random_id};
use sandboxd_worker::{Limits, add_high_ids};

/// One commit in progress.
struct Commit {
    run: Arc<Run>,
    work: Arc<WorkDir>,
    job: Job,
    capacity: Arc<CapacityTracker>,
    /// The tree of the Run's image.
    image: Tree,
    /// A merged view of that tree.
    image_view: OwnedFd,
    /// The space on the state disk that is set aside for the new layers.
    reservations: Mutex<Vec<Reservation>>,
}

/// What is left in a copy of a Run's files once sandboxd's own changes have been undone.
#[derive(Default)]
struct Cleaned {
    owners: BTreeSet<u32>,
    /// Whether the copy is a layer that changes nothing.
    is_empty: bool,
}

impl Runs {
    /// Returns the files of `run` as a tree with its image's config. `work` keeps the tree's layers, which
    /// are in the library. If a jail has changed nothing, this is its image's tree.
    ///
    /// The Run continues afterwards, even if this future is dropped.
    pub async fn commit(&self, run: &Arc<Run>, work: Arc<WorkDir>) -> Result<Tree> {
        check_can_commit(run)?;
        let job =
            Job::new(self.backends.images(), self.capacity.config.get().images, self.disk_space_check());
        let (time_limit, _cancel_on_drop) = (job.limits.timeout, job.canceled.clone().drop_guard());
        let (run, capacity) = (run.clone(), self.capacity.clone());
        let task = tokio::spawn(async move {
            let commit = Arc::new(block_in_place(|| Commit::new(run, work, job, capacity))?);
            let tree = match commit.run.spec.backend {
                BackendKind::Jail => commit.of_jail().await,
                BackendKind::Microvm => commit.of_microvm().await,
            };
            let is_intact = commit.run.ensure_disk_intact().await;
            // Unmounting the view and removing the work folder both block.
            block_in_place(|| drop(commit));
            is_intact.and(tree)
        });
        let outcome = tokio::time::timeout(time_limit, task).await.map_err(|_| {
            let problem =
                format!("the commit took longer than images.timeout, {}", format_duration(time_limit));
            Error::new(Reason::ImageTooLarge, problem).with("limit", "images.timeout")
        })?;
        outcome.map_err(anyhow::Error::from)?
    }
}

fn check_can_commit(run: &Run) -> Result<()> {
    run.ensure_not_ended()?;
    let problem = if run.spec.image == HOST_IMAGE {
        "its image is `host`, which is made of this host's own programs; commit a Run of another image"
    } else if run.record().enforcement.protocol_version < protocol_version::LAYERS {
        "it has the agent of an older sandboxd, which cannot commit; copy its files into a new Run"
    } else {
        return Ok(());
    };
    Err(Error::invalid("run_id", format!("Run {} cannot become an image: {problem}", run.id)))
}

impl Commit {
    fn new(run: Arc<Run>, work: Arc<WorkDir>, job: Job, capacity: Arc<CapacityTracker>) -> Result<Self> {
        let (images, spec) = (&job.images, &run.spec);
        let image = match &spec.stored_image {
            Some(link) => {
                images.library.keep_tree(&work, link.tree)?.context("the Run's image is missing")?
            }
            None => {
                let tree = images.keep_installed(&work, &spec.image)?;
                images.check_unchanged(spec, &capacity.state.run(&run.id)).map_err(|_| {
                    let problem = format!("its image, {}, has been replaced since it started", spec.image);
                    Error::invalid("run_id", format!("Run {} cannot become an image: {problem}", run.id))
                })?;
                tree
            }
        };
        let image_view = merged_view(&images.library.mount_layers(&image.layers)?)?;
        Ok(Self { run, work, job, capacity, image, image_view, reservations: Mutex::default() })
    }

    async fn of_jail(self: &Arc<Self>) -> Result<Tree> {
        let base = block_in_place(|| self.job.images.library.mount_layers(&self.image.layers))?;
        let limits = spend_on_layers(self.job.worker_limits(), &base)?;
        let (is_fork, cleaned) =
            (!self.run.spec.snapshot.is_empty(), Arc::new(Mutex::new(Cleaned::default())));
        let dir = self.work.new_path();
        std::fs::create_dir(&dir).map_err(anyhow::Error::from)?;
        let (sizer, editor, edited) = (self.clone(), self.clone(), cleaned.clone());
        let request = SealRequest {
            dir,
            base,
            check_size: Box::new(move |bytes| Ok(sizer.make_room(limits, bytes)?)),
            edit: Box::new(move |layer| {
                if !is_fork {
                    *lock(&edited) = editor.clean(layer, true, marks::PREFIX, limits)?;
                }
                Ok(())
            }),
        };
        let sealed = self.run.while_saving(self.run.sandbox.seal_changes(request)).await?;
        let Cleaned { owners, is_empty } = std::mem::take(&mut *lock(&cleaned));
        if is_empty {
            return Ok(self.image.clone());
        } else if self.image.layers.len() + sealed.len() + usize::from(is_fork) > MAX_LAYERS {
            let problem = format!("the image would have over {MAX_LAYERS} layers; start from one with fewer");
            return Err(Error::new(Reason::ImageTooLarge, problem));
        }
        block_in_place(|| {
            let mut layers = self.image.layers.clone();
            for path in &sealed {
                layers.push(self.add_layer(path)?);
            }
            if !is_fork {
                return self.tree(layers, owners);
            }
            // Only now are the sizes of all layers known, including those that the Run inherited.
            let mounts = self.job.images.library.mount_layers(&layers)?;
            spend_on_layers(self.job.worker_limits(), &mounts)?;
            let scratch = self.job.scratch(&self.work, &mounts)?;
            self.finish(layers, scratch, marks::PREFIX)
        })
    }

    async fn of_microvm(&self) -> Result<Tree> {
        let scratch = block_in_place(|| self.job.scratch(&self.work, &[]))?;
        let receive = async {
            let init = self.run.sandbox.pack_root().await?;
            Ok(block_in_place(|| guest::unpack(&self.job, init, scratch.root()))?)
        };
        let received = self.run.while_saving(receive).await;
        block_in_place(move || {
            received.and_then(|()| self.finish(Vec::new(), scratch, marks::PREFIX_IN_ARCHIVE))
        })
    }

    /// Fails unless the image, which has used `limits` so far, and the disk have room for a layer of this
    /// size.
    fn make_room(&self, limits: Limits, bytes: u64) -> Result<()> {
        self.job.check_not_canceled()?;
        limits.spend(bytes, 0)?;
        self.job.images.library.make_room(bytes, self.job.limits.max_total)?;
        lock(&self.reservations).push(self.capacity.reserve_disk(bytes)?);
        Ok(())
    }

    /// Adds a sealed file to the library. The key depends on the file's identity, so the images that inherit
    /// a layer from one snapshot share it.
    fn add_layer(&self, path: &Path) -> anyhow::Result<Digest> {
        let file = path.metadata()?;
        let identity = (file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        let key = Digest::sha256(format!("committed {identity:?}"));
        self.job.images.library.add_layer(&self.work, key, path).map(|()| key)
    }

    /// Cleans `scratch`, which shows all of the Run's files, and puts its changes on top of `layers`.
    fn finish(&self, mut layers: Vec<Digest>, scratch: Scratch, mark_prefix: &'static str) -> Result<Tree> {
        let cleaned = self.clean(scratch.root(), false, mark_prefix, self.job.worker_limits())?;
        let key = Digest::sha256(random_id());
        self.job.store_changes(&self.work, key, &scratch.into_changes())?;
        layers.push(key);
        self.tree(layers, cleaned.owners)
    }

    /// Undoes sandboxd's own changes beneath `root`, whose files must fit in `limits`. See [`Cleaner`].
    fn clean(
        &self,
        root: BorrowedFd,
        is_layer: bool,
        mark_prefix: &'static str,
        limits: Limits,
    ) -> anyhow::Result<Cleaned> {
        let (image, spec) = (self.image_view.as_fd(), &self.run.spec);
        let may_have_certificate = !spec.secrets.is_empty() || !spec.snapshot.is_empty();
        let survey = Surveyor { image, mark_prefix, may_have_certificate }.survey(root, &self.job)?;
        limits.spend(survey.bytes, survey.entries)?;
        let cleaner = Cleaner { job: &self.job, root, image, is_layer, mark_prefix };
        cleaner.undo(&survey).context("undo sandboxd's own changes")?;
        Ok(Cleaned { is_empty: is_layer && cleaner.is_empty_layer()?, owners: survey.owners })
    }

    fn tree(&self, layers: Vec<Digest>, owners: BTreeSet<u32>) -> Result<Tree> {
        let mut tree = Tree { layers, ..self.image.clone() };
        add_high_ids(&mut tree.high_ids, owners).map(|()| tree)
    }
}

/// Returns `limits` with as much more used as the mounted `layers` hold.
fn spend_on_layers(limits: Limits, layers: &[OwnedFd]) -> Result<Limits> {
    layers.iter().try_fold(limits, |limits, layer| {
        let space = rustix::fs::fstatvfs(layer).map_err(anyhow::Error::from)?;
        let (blocks, inodes) = (space.f_blocks - space.f_bfree, space.f_files - space.f_ffree);
        limits.spend(blocks * space.f_frsize, inodes)
    })
}
