//! Runs pulls and imports, which add images to the library, and exports. The gate calls [`Ingester`].
//!
//! ```text
//! registry ─▶ pull ─▶ spool ─┐
//!                            ├─▶ stack ─▶ for each new layer: a worker ─▶ sealer ─▶ the image library ─▶ export
//!                    upload ─┘
//! ```
//!
//! Each of these is a `job`, as are builds and commits. `registry` reaches its servers through `endpoint` and
//! `transport`. This file limits how many jobs run at once and for how long. Dropping the future or the
//! stream of a job cancels it, and leaves no files behind.

mod endpoint;
mod export;
mod job;
mod pull;
mod registry;
mod sealer;
mod spool;
mod stack;
mod transport;
mod upload;

use std::collections::HashMap;
use std::future::ready;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::{block_in_place, spawn_blocking};

pub use self::job::{Job, SpaceCheck, StreamReader, claim};
pub use self::pull::Progress;
use self::pull::Pull;
use self::registry::Registry;
use sandboxd_backend::image::Images;
use sandboxd_config::LiveConfig;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Digest, Error, Image, Reason, Reference, RegistryLogin, Result, lock};

/// The most pulls and imports that run at once. Each takes two workers, and a few threads and loop devices.
const MAX_JOBS: usize = 4;
const MAX_JOBS_PER_TENANT: usize = 2;
/// How many pieces of an export may wait for its reader.
const EXPORT_QUEUE_LENGTH: usize = 4;

/// Pulls, imports and exports images.
pub struct Ingester {
    images: Arc<Images>,
    config: LiveConfig,
    check_space: SpaceCheck,
    job_slots: Arc<Semaphore>,
    job_slots_by_tenant: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// The arguments of [`Ingester::pull`].
pub struct PullArgs {
    pub name: Reference,
    pub login: Option<RegistryLogin>,
    /// If the pull is for a Run that lacks the image, this is the Run's tenant, and a stored image of that
    /// name is good enough. If it is `None`, the registry is always asked what the name refers to now.
    pub for_tenant: Option<String>,
    pub progress: watch::Sender<Progress>,
}

impl Ingester {
    pub fn new(images: Arc<Images>, config: LiveConfig, check_space: SpaceCheck) -> Self {
        Self {
            images,
            config,
            check_space,
            job_slots_by_tenant: Mutex::default(),
            job_slots: Arc::new(Semaphore::new(MAX_JOBS)),
        }
    }

    /// Pulls an image from its registry into the library.
    pub async fn pull(&self, PullArgs { name, login, for_tenant, progress }: PullArgs) -> Result<Image> {
        let (name, config, job) = (name.canonical(), self.config.get(), self.new_job());
        supervise(job.clone(), Reason::RegistryUnavailable, async {
            // Pulls of the same name wait here without taking a job slot. Most then find that the image is
            // stored.
            let _name_lock = claim(&self.images, Digest::sha256(name.to_string())).await?;
            if for_tenant.is_some()
                && let Some(image) = block_in_place(|| self.images.library.find(&name, None))?
            {
                return Ok(image);
            }
            let _tenant_permit =
                OptionFuture::from(for_tenant.map(|tenant| self.tenant_job_slots(tenant).acquire_owned()))
                    .await;
            self.run_in_job_slot(move || {
                let registry = Registry::new(job.clone(), name.clone(), login, &config)?;
                Pull { job, registry, name, progress }.run()
            })
            .await
        })
        .await
    }

    /// Stores an uploaded archive in the library under `name`.
    pub async fn import(
        &self,
        name: Reference,
        archive: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Image> {
        let job = self.new_job();
        let supervised = job.clone();
        let work = self.run_in_job_slot(move || upload::import(&job, name, job.reader(archive)));
        supervise(supervised, Reason::ImageTooLarge, work).await
    }

    /// Returns `image` as a tar archive of an OCI layout. The caller limits how many exports run at once.
    /// They do not share the slots of pulls, which a slow reader could then keep waiting.
    pub fn export(&self, image: Image) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
        let (job, (sender, mut receiver)) = (self.new_job(), mpsc::channel(EXPORT_QUEUE_LENGTH));
        let (supervised, cancel_on_drop) = (job.clone(), job.canceled.clone().drop_guard());
        let work = spawn_blocking(move || export::export(&job, &image, sender));
        // The time limit has a task of its own, so that it also applies while nobody reads the stream.
        let work = async { work.await.map_err(anyhow::Error::from)? };
        let task = tokio::spawn(supervise(supervised, Reason::ImageTooLarge, work));
        let outcome = stream::once(async {
            let _cancel_on_drop = cancel_on_drop;
            task.await.map_err(anyhow::Error::from)?
        });
        let failure = outcome.filter_map(|outcome: Result<()>| ready(outcome.err().map(Err)));
        stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure)
    }

    fn new_job(&self) -> Job {
        Job::new(self.images.clone(), self.config.get().images, self.check_space.clone())
    }

    /// Returns the semaphore that limits the jobs of one tenant.
    fn tenant_job_slots(&self, tenant: String) -> Arc<Semaphore> {
        let mut all = lock(&self.job_slots_by_tenant);
        all.retain(|_, job_slots| job_slots.strong_count() > 0);
        all.get(&tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let job_slots = Arc::new(Semaphore::new(MAX_JOBS_PER_TENANT));
            all.insert(tenant, Arc::downgrade(&job_slots));
            job_slots
        })
    }

    /// Waits for a job slot, and runs `work` on a thread that may block.
    async fn run_in_job_slot(&self, work: impl FnOnce() -> Result<Image> + Send + 'static) -> Result<Image> {
        let permit = self.job_slots.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let images = self.images.clone();
        let work = move || {
            let (_permit, outcome) = (permit, work());
            // A failed job may have stored some layers, and a successful one may have taken the name of
            // another tree.
            if let Err(error) = images.library.collect_garbage() {
                tracing::warn!("cannot free unused images: {error:#}");
            }
            outcome
        };
        spawn_blocking(work).await.map_err(anyhow::Error::from)?
    }
}

/// Awaits `work`, and cancels `job` if this future is dropped or `images.timeout` passes. `timeout_reason` is
/// the reason of the error in the second case.
async fn supervise<T>(job: Job, timeout_reason: Reason, work: impl Future<Output = Result<T>>) -> Result<T> {
    let (_cancel_on_drop, limit) = (job.canceled.drop_guard(), job.limits.timeout);
    let problem =
        || format!("the image was not transferred within images.timeout, {}", format_duration(limit));
    tokio::time::timeout(limit, work).await.map_err(|_| Error::new(timeout_reason, problem()))?
}
