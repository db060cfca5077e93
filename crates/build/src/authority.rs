//! The trait through which a build does what needs its caller's rights. The gate implements it.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use crate::progress::Output;
use sandboxd_backend::image::{Tree, WorkDir};
use sandboxd_model::{CallDefaults, Digest, ImageName, Result};

/// The operations that need the caller's rights. Dropping one of the futures must cancel it. The build adds
/// the line of the instruction to an error, and keeps its reason.
pub trait Authority: Send + Sync {
    /// Checks that the caller may use an image, pulls it if necessary, and makes `work` keep it. Every build
    /// calls this once for each of its images before its first step, even if all its steps are cached.
    fn resolve_image<'a>(
        &'a self,
        name: &'a ImageName,
        work: &'a Arc<WorkDir>,
    ) -> BoxFuture<'a, Result<Tree>>;

    /// Executes a step in a new Run, commits the Run if the step succeeds, and destroys it.
    fn run<'a>(&'a self, step: RunStep, output: &'a Output) -> BoxFuture<'a, Result<RunOutcome>>;

    /// Downloads an http or https URL under the build's egress rules.
    fn download<'a>(&'a self, url: &'a str) -> BoxFuture<'a, Result<BoxStream<'static, Result<Bytes>>>>;

    /// Checks that the caller may still build. It is called just before the image gets its name.
    fn before_publishing(&self) -> Result<()>;
}

/// One RUN instruction.
pub struct RunStep {
    /// The tree from which the Run starts. Its config is empty.
    pub tree_id: Digest,
    /// The build's work folder, which keeps that tree and must keep the committed layers.
    pub work: Arc<WorkDir>,
    pub argv: Vec<String>,
    /// The complete environment, the user and the working directory. None of them is empty.
    pub defaults: CallDefaults,
    /// A script to write to [`SCRIPT_PATH`](crate::SCRIPT_PATH) first, readable by all users.
    pub script: Option<String>,
    /// Commands to execute as root in `/` before `argv`.
    pub before: Vec<Vec<String>>,
    /// Commands to execute as root in `/` after `argv` has succeeded, and before the commit.
    pub after: Vec<Vec<String>>,
    /// Whether the Run must get none of the build's hosts and host ports.
    pub is_offline: bool,
}

#[expect(clippy::large_enum_variant, reason = "a step makes only one")]
pub enum RunOutcome {
    /// The Run's files. The tree's config is ignored.
    Committed(Tree),
    /// How the command ended, such as "exited with status 3".
    Failed(String),
}
