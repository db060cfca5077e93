//! Pulls and imports. Dropping the future of one abandons it, and nothing of it stays.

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

use super::job::{Job, Progress, RoomCheck};
use super::library::Work;
use super::oci::{self, Recipe, Source};
use super::registry::Registry;
use super::upload::Upload;
use super::{Images, builder};
use crate::config::Live;
use crate::model::units::{format_duration, format_size};
use crate::model::{Digest, Error, Image, ImageLink, Login, Reason, Reference, Result, lock};

/// Each has a thread, a loop device, and up to a zstd window of memory.
const MAX_JOBS: usize = 4;
const MAX_JOBS_OF_A_TENANT: usize = 2;
const CLAIM_PAUSE: Duration = Duration::from_millis(50);

pub struct Intake {
    images: Arc<Images>,
    config: Live,
    check_room: RoomCheck,
    turns: Arc<Semaphore>,
    turns_by_tenant: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub struct Pull {
    pub name: Reference,
    pub login: Option<Login>,
    /// The tenant whose Run lacks the image. Without it, the registry is asked what the name stands for now.
    pub for_tenant: Option<String>,
    pub progress: watch::Sender<Progress>,
}

impl Intake {
    pub fn new(images: Arc<Images>, config: Live, check_room: RoomCheck) -> Self {
        Self {
            images,
            config,
            check_room,
            turns_by_tenant: Mutex::default(),
            turns: Arc::new(Semaphore::new(MAX_JOBS)),
        }
    }

    pub async fn pull(&self, Pull { name, login, for_tenant, progress }: Pull) -> Result<Image> {
        let (name, config) = (name.essence(), self.config.get());
        self.supervise(progress, Reason::RegistryUnavailable, async |job| {
            // Those who wait here take no turn, and most will find that there is nothing left to do.
            let _name = claim(&self.images, Digest::of(name.to_string())).await?;
            if for_tenant.is_some()
                && let Some(image) = block_in_place(|| self.images.library.find(&name))?
            {
                return Ok(image);
            }
            let _share =
                OptionFuture::from(for_tenant.map(|tenant| self.turns_of(tenant).acquire_owned())).await;
            self.in_turn(move |images| {
                let registry = Registry::new(job.clone(), name.clone(), login, &config)?;
                let top = registry.top()?;
                let digest = top.1;
                let (manifest, own_digest) = oci::choose(&registry, top)?;
                // A manifest alone must not open what was pulled from another repository.
                let tree =
                    Digest::of_parts(&[name.registry.as_bytes(), name.repository.as_bytes(), &own_digest.0]);
                let link = ImageLink { name, digest, tree, was_pulled: true, create_time: SystemTime::now() };
                let work = job.wait(claim(images, tree))??;
                match images.library.link(&link)? {
                    Some(image) => Ok(image),
                    None => store(images, &job, &work, &registry, manifest.recipe(&registry)?, &link),
                }
            })
            .await
        })
        .await
    }

    pub async fn import(
        &self,
        name: Reference,
        archive: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Image> {
        self.supervise(Default::default(), Reason::ImageTooLarge, async |job| {
            let tree = Digest(rand::random());
            let work = claim(&self.images, tree).await?;
            self.in_turn(move |images| {
                let upload = Upload::receive(&job, job.pipe(archive), work.path.join("upload"))?;
                let (recipe, digest) = upload.recipe(&name)?;
                let link =
                    ImageLink { name, digest, tree, was_pulled: false, create_time: SystemTime::now() };
                store(images, &job, &work, &upload, recipe, &link)
            })
            .await
        })
        .await
    }

    /// `if_late` is the reason to give at the time limit.
    async fn supervise(
        &self,
        progress: watch::Sender<Progress>,
        if_late: Reason,
        work: impl AsyncFnOnce(Job) -> Result<Image>,
    ) -> Result<Image> {
        let (limits, abandoned) = (self.config.get().images, CancellationToken::new());
        let _guard = abandoned.clone().drop_guard();
        let job = Job {
            limits,
            progress,
            abandoned,
            runtime: Handle::current(),
            check_room: self.check_room.clone(),
            dir: self.images.library.path().into(),
        };
        let late = |_| {
            Error::new(
                if_late,
                format!("the image did not come within images.timeout, {}", format_duration(limits.timeout)),
            )
        };
        tokio::time::timeout(limits.timeout, work(job)).await.map_err(late)?
    }

    fn turns_of(&self, tenant: String) -> Arc<Semaphore> {
        let mut all = lock(&self.turns_by_tenant);
        all.retain(|_, turns| turns.strong_count() > 0);
        all.get(&tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(MAX_JOBS_OF_A_TENANT));
            all.insert(tenant, Arc::downgrade(&turns));
            turns
        })
    }

    async fn in_turn(&self, work: impl FnOnce(&Images) -> Result<Image> + Send + 'static) -> Result<Image> {
        let turn = self.turns.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let images = self.images.clone();
        let work = move || {
            let (_turn, image) = (turn, work(&images)?);
            // The name may have stood for another tree.
            if let Err(error) = images.collect() {
                tracing::warn!("cannot free unused images: {error:#}");
            }
            Ok(image)
        };
        tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?
    }
}

async fn claim(images: &Images, purpose: Digest) -> Result<Work> {
    loop {
        match block_in_place(|| images.library.try_claim(purpose))? {
            Some(work) => return Ok(work),
            None => tokio::time::sleep(CLAIM_PAUSE).await,
        }
    }
}

fn store(
    images: &Images,
    job: &Job,
    work: &Work,
    source: &impl Source,
    recipe: Recipe,
    link: &ImageLink,
) -> Result<Image> {
    let limit = job.limits.max_total;
    if images.library.total_bytes()? >= limit {
        let problem = format!(
            "the stored images have reached images.max_total, which is {}; prune some",
            format_size(limit)
        );
        return Err(Error::new(Reason::ImageTooLarge, problem).with("limit", "images.max_total"));
    }
    builder::build(job, source, &recipe.layers, &work.disk()?)?;
    job.check_wanted()?;
    Ok(images.library.publish(work, &recipe.config, link)?)
}
