//! One build's use of the library: its work folder, its cached steps, its new layers and its image.
//!
//! The work folder keeps every layer and tree that the build uses. Nothing else refers to a layer until its
//! step is cached, so a build that fails or crashes leaves only garbage that the next sweep deletes.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Instant, SystemTime};

use anyhow::Context;
use tokio::task::block_in_place;

use sandboxd_backend::image::{Images, Tree, WorkDir};
use sandboxd_config::LiveConfig;
use sandboxd_ingest::{SpaceCheck, claim};
use sandboxd_layers::{Scratch, merged_view};
use sandboxd_model::units::format_duration;
use sandboxd_model::{Digest, Error, Image, ImageConfig, ImageLink, Reason, Reference, Result, random_id};
use sandboxd_worker::{Check, Copied, add_high_ids};

/// On whose behalf a build runs. See [`crate::BuildRequest`] for the fields.
pub struct Owner {
    pub tenant: String,
    pub name_tenant: Option<String>,
}

impl Owner {
    /// Identifies the builds that may share steps and trees. An admin shares none with the ordinary callers
    /// of its tenant, because they must not influence a shared image, and they pay for their own steps.
    pub fn id(&self) -> Digest {
        Digest::sha256(serde_json::json!([self.tenant, self.name_tenant]).to_string())
    }
}

pub struct Job {
    pub work: Arc<WorkDir>,
    pub owner: Owner,
    /// Has the limits, and makes layers in the same way as a pull does.
    pub ingest: sandboxd_ingest::Job,
    config: LiveConfig,
    /// This comes after `work`, so that it is dropped when the work folder no longer keeps anything.
    sweeper: Sweeper,
}

/// Collects the library's garbage when it is dropped, if the build may have made any.
struct Sweeper {
    images: Arc<Images>,
    is_needed: AtomicBool,
}

impl Job {
    pub async fn start(
        images: Arc<Images>,
        config: &LiveConfig,
        check_space: SpaceCheck,
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let work = Arc::new(claim(&images, Digest::sha256(random_id())).await?);
        let sweeper = Sweeper { images: images.clone(), is_needed: false.into() };
        let ingest = sandboxd_ingest::Job::new(images, config.get().images, check_space);
        Ok(Arc::new(Self { work, owner, ingest, config: config.clone(), sweeper }))
    }

    /// Runs `work` on a thread that may block. The check that `work` gets fails if this future has been
    /// dropped, `images.timeout` has passed, or the disk is too full.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, Check) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (job, deadline) = (self.clone(), Instant::now() + self.ingest.limits.timeout);
        let (canceled, _waiting) = tokio::sync::oneshot::channel::<()>();
        let task = tokio::task::spawn_blocking(move || {
            work(&job, &|| match (canceled.is_closed(), Instant::now() > deadline) {
                (true, _) => Err(Error::new(Reason::UploadIncomplete, "its caller has left")),
                (_, true) => Err(job.timed_out()),
                _ => job.ingest.check(),
            })
        });
        task.await.map_err(anyhow::Error::from)?
    }

    pub fn timed_out(&self) -> Error {
        let problem =
            format!("it took longer than images.timeout, {}", format_duration(self.ingest.limits.timeout));
        Error::new(Reason::BuildStepFailed, problem).with("limit", "images.timeout")
    }

    /// Takes the lock that lets one build at a time, in any process, execute the step `key`.
    pub fn try_claim(&self, key: Digest) -> Result<Option<WorkDir>> {
        self.sweeper.is_needed.store(true, Ordering::Relaxed);
        Ok(self.ingest.images.library.try_claim(key)?)
    }

    pub fn cached(&self, key: Digest) -> Result<Option<Tree>> {
        Ok(self.ingest.images.library.cached(&self.work, key)?.map(|(_, tree)| tree))
    }

    /// Records `files` as the result of the step `key`.
    pub fn cache(&self, key: Digest, files: &Tree) -> Result<()> {
        let bytes = files.layers.iter().map(|layer| self.ingest.images.library.layer_bytes(*layer)).sum();
        self.ingest.worker_limits().spend(bytes, 0)?;
        self.charge(files)?;
        Ok(self.ingest.images.library.cache(key, self.add_tree(files)?, self.owner.name_tenant.as_deref())?)
    }

    /// Stores a tree unless it exists, and returns its id. Owners share no tree, because they could
    /// otherwise see and block each other through its count of users.
    pub fn add_tree(&self, tree: &Tree) -> Result<Digest> {
        let id = Digest::sha256_parts(&[b"built", &self.owner.id().0, &tree.id().0]);
        self.ingest.images.library.add_tree(&self.work, id, tree)?;
        Ok(id)
    }

    /// Returns a read-only mount of the files in `layers`.
    pub fn view(&self, layers: &[Digest]) -> Result<OwnedFd> {
        Ok(merged_view(&self.ingest.images.library.mount_layers(layers)?)?)
    }

    pub fn scratch(&self, layers: &[Digest]) -> Result<Scratch> {
        self.ingest.scratch(&self.work, &self.ingest.images.library.mount_layers(layers)?)
    }

    /// Lets `change` modify `files` on a scratch overlay, and adds what it has changed as the layer `key`.
    pub fn add_layer(
        &self,
        mut files: Tree,
        key: Digest,
        change: impl FnOnce(BorrowedFd) -> Result<Copied>,
    ) -> Result<Tree> {
        let scratch = self.scratch(&files.layers)?;
        let copied = change(scratch.root()).map_err(as_step_failure)?;
        if copied.entries > 0 {
            add_high_ids(&mut files.high_ids, copied.high_ids)?;
            self.ingest.store_changes(&self.work, key, &scratch.into_changes())?;
            files.layers.push(key);
        }
        Ok(files)
    }

    /// Stores the finished image under `name`.
    pub fn publish(&self, name: Reference, files: Tree, config: ImageConfig) -> Result<Image> {
        let mut tree = Tree { config, ..files };
        add_high_ids(
            &mut tree.high_ids,
            tree.config.defaults.user.split(':').filter_map(|id| id.parse().ok()),
        )?;
        let (library, tenant) = (&self.ingest.images.library, self.owner.name_tenant.clone());
        let replaced = library.find(&name, tenant.as_deref()).ok().flatten().map(|image| image.link.digest);
        self.sweeper
            .is_needed
            .fetch_or(replaced.is_some_and(|digest| digest != tree.id()), Ordering::Relaxed);
        self.charge(&tree)?;
        let (digest, tree) = (tree.id(), self.add_tree(&tree)?);
        let link =
            ImageLink { name, tenant, digest, tree, was_pulled: false, create_time: SystemTime::now() };
        Ok(library.link(&link)?.context("the built tree has gone")?)
    }

    /// Fails if `tree` does not fit in the `image_size` limit of the tenant that pays for it.
    fn charge(&self, tree: &Tree) -> Result<()> {
        let Some(tenant) = &self.owner.name_tenant else { return Ok(()) };
        Ok(self.ingest.images.library.make_room_for_tenant(
            tenant,
            tree,
            self.config.get().limits(tenant).image_size,
        )?)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        if *self.is_needed.get_mut()
            && let Err(error) = block_in_place(|| self.images.library.collect_garbage())
        {
            tracing::warn!("cannot free unused images: {error:#}");
        }
    }
}

/// Gives an error of the worker the reason of a failed step, unless it is about a limit or the host.
pub fn as_step_failure(error: Error) -> Error {
    match error.reason {
        Reason::ImageTooLarge | Reason::StateDiskFull | Reason::Internal => error,
        _ => Error { reason: Reason::BuildStepFailed, field: None, ..error },
    }
}
