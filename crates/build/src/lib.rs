//! Builds images from Dockerfiles. The gate calls [`check`] and [`Builder::build`], and implements
//! [`Authority`] for the operations that need the caller's rights.
//!
//! ```text
//! Dockerfile ─▶ plan ─▶ steps ─▶ engine ─┬─ RUN ────────────────▶ a Run, through the gate ─┬─▶ the library
//!                                        └─ COPY, ADD, WORKDIR ─▶ the worker ──────────────┘
//! ```
//!
//! - Planning does no I/O. `plan` orders the stages, and `stage` applies each instruction, with `variables`,
//!   `values`, `plan_run`, `plan_mounts` and `plan_copy`. The result has the types of `steps`.
//! - `engine` executes the steps that are not in the cache. `job` has a build's work folder and its blocking
//!   work, `inputs` receives the context and downloads, and `progress` reports to the caller.

mod authority;
mod engine;
mod inputs;
mod job;
mod plan;
mod plan_copy;
mod plan_mounts;
mod plan_run;
#[cfg(test)]
mod plan_tests;
mod progress;
mod stage;
mod steps;
mod values;
mod variables;

use std::collections::btree_map::Entry;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use tokio::sync::mpsc;
use tokio::task::block_in_place;

pub use self::authority::{Authority, RunOutcome, RunStep};
use self::engine::Engine;
use self::inputs::{Context, ContextHashes};
use self::job::{Job, Owner};
use self::plan::{Bases, Plan};
pub use self::plan::{Recipe, about_image};
use self::progress::Progress;
pub use self::progress::{Event, Output, Step};
pub use self::steps::SCRIPT_PATH;
use sandboxd_backend::image::Images;
use sandboxd_config::LiveConfig;
use sandboxd_ingest::SpaceCheck;
use sandboxd_model::{Image, ImageName, Reference, Result};

/// Builds images, and stores them in the library.
pub struct Builder {
    images: Arc<Images>,
    config: LiveConfig,
    check_space: SpaceCheck,
    context_hashes: ContextHashes,
}

/// The arguments of [`Builder::build`].
pub struct BuildRequest {
    pub recipe: Recipe,
    pub name: Reference,
    /// The tenant that gets `name` to itself and is charged for the build's layers, if there is one.
    pub name_tenant: Option<String>,
    /// The caller's tenant. Cached steps are never shared across tenants.
    pub tenant: String,
    /// Describes everything besides the Dockerfile that a step can see or reach, such as egress and secrets.
    /// Builds share the result of a RUN step only if their scopes are equal.
    pub scope: String,
    pub no_cache: bool,
    /// A tar archive. It is read to its end before the first event is sent.
    pub context: BoxStream<'static, Result<Bytes>>,
    /// The build waits while this channel is full.
    pub events: mpsc::Sender<Event>,
}

/// What [`check`] has found out.
pub struct Checked {
    /// The images that the needed stages name in FROM and `--from`, each with its line.
    pub images: Vec<(u32, ImageName)>,
    /// A build sends these itself, so only a dry run needs them.
    pub warnings: Vec<String>,
}

/// Finds every error that can be found without the base images and the context. It does no I/O, but a hostile
/// Dockerfile can keep it busy for a fraction of a second.
pub fn check(recipe: &Recipe) -> Result<Checked> {
    plan::plan(recipe, &Bases::new()).map(|Plan { images, warnings, .. }| Checked { images, warnings })
}

impl Builder {
    pub fn new(images: Arc<Images>, config: LiveConfig, check_space: SpaceCheck) -> Self {
        Self { images, config, check_space, context_hashes: ContextHashes::default() }
    }

    /// Builds an image and gives it its name. Dropping the future cancels the build.
    pub async fn build(&self, request: BuildRequest, authority: &dyn Authority) -> Result<Image> {
        let BuildRequest { recipe, name, name_tenant, tenant, scope, no_cache, context, events } = request;
        let owner = Owner { tenant, name_tenant };
        let job = Job::start(self.images.clone(), &self.config, self.check_space.clone(), owner).await?;
        let (plan, bases) = plan_with_bases(&recipe, &job, authority).await?;
        let context = Context::receive(&job, context, &plan, &self.context_hashes).await?;
        let progress = Progress::new(events, plan.steps().count());
        for warning in &plan.warnings {
            progress.warn(warning.clone()).await;
        }
        let engine = Engine { job: &job, authority, bases, context, progress, scope, no_cache };
        let files = engine.execute(&plan).await?;
        authority.before_publishing()?;
        block_in_place(|| job.publish(name, files, plan.config))
    }
}

/// Plans a build, and resolves every image that it needs.
async fn plan_with_bases(recipe: &Recipe, job: &Job, authority: &dyn Authority) -> Result<(Plan, Bases)> {
    let mut bases = Bases::new();
    loop {
        let (plan, known) = (block_in_place(|| plan::plan(recipe, &bases))?, bases.len());
        for (line, name) in &plan.images {
            if let Entry::Vacant(entry) = bases.entry(name.to_string()) {
                let tree = authority.resolve_image(name, &job.work).await;
                entry.insert(tree.map_err(|error| block_in_place(|| about_image(recipe, *line, error)))?);
            }
        }
        if bases.len() == known {
            return Ok((plan, bases));
        }
    }
}
