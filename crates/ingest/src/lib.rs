//! Runs pulls and imports, which add images to the library. The gate calls [`Ingester`].
//!
//! ```text
//! registry (pull) ─┐
//!                  ├─▶ builder ─▶ for each layer: tree ─▶ the backend's image library
//! upload (import) ─┘
//! ```
//!
//! Each pull or import is a `job`, and `transport` is the registry's HTTP client. This file limits how many jobs
//! run at once and for how long. Dropping the future of a pull or an import cancels it, and leaves no files behind.

mod builder;
mod endpoint;
mod job;
mod registry;
mod transport;
mod tree;
mod upload;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::Stream;
use futures_util::future::OptionFuture;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use self::job::Job;
pub use self::job::{Progress, SpaceCheck};
use self::registry::Registry;
use self::upload::Upload;
use sandboxd_backend::image::{Images, Tree, WorkDir};
use sandboxd_config::LiveConfig;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Digest, Error, Image, ImageLink, Reason, Reference, RegistryLogin, Result, lock};
use sandboxd_parsers::image::oci::{self, ImagePlan, Source};

/// The most jobs that run at once. Each takes a thread, a loop device, and up to a zstd window of memory.
const MAX_JOBS: usize = 4;
const MAX_JOBS_PER_TENANT: usize = 2;
const CLAIM_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Pulls and imports images.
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
        let (name, config) = (name.canonical(), self.config.get());
        self.run_job(progress, Reason::RegistryUnavailable, async |job| {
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
            self.run_in_job_slot(move |images| {
                let registry = Registry::new(job.clone(), name.clone(), login, &config)?;
                let root = registry.fetch_root_manifest()?;
                let digest = root.1;
                let (manifest, own_digest) = oci::resolve_manifest(&registry, root)?;
                // The tree's id includes the repository. Otherwise a copy of a manifest would be enough to
                // get an image that was pulled from another repository.
                let tree = Digest::sha256_parts(&[
                    name.registry.as_bytes(),
                    name.repository.as_bytes(),
                    &own_digest.0,
                ]);
                let link = ImageLink {
                    name,
                    tenant: None,
                    digest,
                    tree,
                    was_pulled: true,
                    create_time: SystemTime::now(),
                };
                let work = job.wait(claim(images, tree))??;
                match images.library.link(&link)? {
                    Some(image) => Ok(image),
                    None => store(images, &job, &work, &registry, manifest.plan(&registry)?, &link),
                }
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
        self.run_job(Default::default(), Reason::ImageTooLarge, async |job| {
            let tree = Digest(rand::random());
            let work = claim(&self.images, tree).await?;
            self.run_in_job_slot(move |images| {
                let upload = Upload::receive(&job, job.reader(archive), work.path.join("upload"))?;
                let (plan, digest) = upload.plan(&name)?;
                let link = ImageLink {
                    name,
                    tenant: None,
                    digest,
                    tree,
                    was_pulled: false,
                    create_time: SystemTime::now(),
                };
                store(images, &job, &work, &upload, plan, &link)
            })
            .await
        })
        .await
    }

    /// Runs `work` as a job, which is canceled if this future is dropped or `images.timeout` passes.
    /// `timeout_reason` is the reason of the error in the second case.
    async fn run_job(
        &self,
        progress: watch::Sender<Progress>,
        timeout_reason: Reason,
        work: impl AsyncFnOnce(Job) -> Result<Image>,
    ) -> Result<Image> {
        let (limits, canceled) = (self.config.get().images, CancellationToken::new());
        let _guard = canceled.clone().drop_guard();
        let job = Job {
            limits,
            progress,
            canceled,
            runtime: Handle::current(),
            check_space: self.check_space.clone(),
            dir: self.images.library.path().into(),
        };
        let timed_out = |_| {
            Error::new(
                timeout_reason,
                format!("the image did not come within images.timeout, {}", format_duration(limits.timeout)),
            )
        };
        tokio::time::timeout(limits.timeout, work(job)).await.map_err(timed_out)?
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
    async fn run_in_job_slot(
        &self,
        work: impl FnOnce(&Images) -> Result<Image> + Send + 'static,
    ) -> Result<Image> {
        let permit = self.job_slots.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let images = self.images.clone();
        let work = move || {
            let (_permit, image) = (permit, work(&images)?);
            // The name may have referred to another tree before, which may now be unused.
            if let Err(error) = images.collect_garbage() {
                tracing::warn!("cannot free unused images: {error:#}");
            }
            Ok(image)
        };
        tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?
    }
}

/// Waits until no other job holds the work folder for `purpose`, and takes it.
async fn claim(images: &Images, purpose: Digest) -> Result<WorkDir> {
    loop {
        match block_in_place(|| images.library.try_claim(purpose))? {
            Some(work) => return Ok(work),
            None => tokio::time::sleep(CLAIM_RETRY_INTERVAL).await,
        }
    }
}

/// Builds the image's disk in the work folder, and publishes it in the library.
fn store(
    images: &Images,
    job: &Job,
    work: &WorkDir,
    source: &impl Source,
    plan: ImagePlan,
    link: &ImageLink,
) -> Result<Image> {
    images.make_room(0, job.limits.max_total)?;
    let (key, path) = (Digest(rand::random()), work.new_path());
    builder::build(job, source, &plan, &path)?;
    job.check_not_canceled()?;
    images.library.add_layer(work, key, &path)?;
    let tree = Tree { layers: vec![key], config: plan.config, ..Tree::default() };
    images.library.add_tree(work, link.tree, &tree)?;
    Ok(images.library.link(link)?.ok_or_else(|| anyhow::anyhow!("its tree is missing"))?)
}
