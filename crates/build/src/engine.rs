//! Executes the steps of a plan, and caches those that change files.
//!
//! A step's key is a hash of its owner, the previous step's key, the layers beneath the step, and all that
//! the step reads. The layers stand for the base image. They also change each time that an earlier RUN step
//! is executed, so a cached step is never stacked on other files than those that it saw.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::authority::{Authority, RunOutcome, RunStep};
use crate::inputs::{Context, Saved};
use crate::job::Job;
use crate::plan::{Bases, Plan};
use crate::progress::Progress;
use crate::steps::{Action, Change, Download, Input, Origin, PlannedStep, RunCommand};
use sandboxd_backend::image::{Tree, WorkDir};
use sandboxd_model::{Digest, Error, Reason, Result};
use sandboxd_worker::{Check, CopySpec};

/// Change this when a step with the same inputs must give another result, so that old results are not reused.
const KEY_VERSION: u32 = 1;
const CLAIM_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The trees in this file hold only files. Their configs are empty, because the plan has the config.
pub struct Engine<'a> {
    pub job: &'a Arc<Job>,
    pub authority: &'a dyn Authority,
    pub bases: Bases,
    pub context: Context,
    pub progress: Progress,
    pub scope: String,
    pub no_cache: bool,
}

/// What the steps of a stage have made so far.
#[derive(Clone, Default)]
struct State {
    files: Tree,
    /// The key of the last step that could change files.
    key: Digest,
}

/// The stages that are finished, by index.
type Stages = BTreeMap<usize, State>;

#[expect(clippy::large_enum_variant, reason = "a step makes only one")]
enum Lookup {
    Cached(Tree),
    /// The step must be executed. No other build executes it while this lock is held.
    Claimed(WorkDir),
}

impl Engine<'_> {
    /// Returns the files of the plan's target.
    pub async fn execute(self, plan: &Plan) -> Result<Tree> {
        let (mut stages, mut state) = (Stages::new(), State::default());
        for (index, steps) in &plan.stages {
            for step in steps {
                state = self.step(step, state, &stages).await?;
            }
            stages.insert(*index, state.clone());
        }
        if let Some(step) = &plan.volumes {
            state = self.step(step, state, &stages).await?;
        }
        Ok(state.files)
    }

    async fn step(&self, step: &PlannedStep, state: State, stages: &Stages) -> Result<State> {
        let Action::Change(change) = &step.action else {
            self.progress.step(step, false).await;
            return Ok(if let Action::Start(origin) = &step.action {
                self.state_of(origin, stages)
            } else {
                state
            });
        };
        let locate = |error| step.locate(error);
        let (inputs, downloaded) = self.inputs(change, stages).await.map_err(locate)?;
        let State { files, key: previous } = state;
        let key = Digest::sha256(
            json!([KEY_VERSION, self.job.owner.id(), previous, files.layers, inputs]).to_string(),
        );
        let lookup = self.look_up(step, key).await.map_err(locate)?;
        self.progress.step(step, matches!(lookup, Lookup::Cached(_))).await;
        let _claim = match lookup {
            Lookup::Cached(mut cached) => {
                // Two images can have the same layers, and differ in the ids of their users.
                cached.high_ids.extend(files.high_ids);
                return Ok(State { files: cached, key });
            }
            Lookup::Claimed(claim) => claim,
        };
        let changed = match change {
            Change::Run(command) => self.run(step, command.clone(), &files).await?,
            Change::Copy(input, spec) => {
                self.copy((input, downloaded), spec.clone(), (files, key), stages).await.map_err(locate)?
            }
            Change::MakeFolders { paths, user } => {
                let (paths, user) = (paths.clone(), user.clone());
                let work = move |job: &Job, check: Check| {
                    job.add_layer(files, key, |root| {
                        sandboxd_worker::make_folders(root, &paths, &user, check)
                    })
                };
                self.job.blocking(work).await.map_err(locate)?
            }
        };
        block_in_place(|| self.job.cache(key, &changed)).map_err(locate)?;
        Ok(State { files: changed, key })
    }

    /// Describes all that a change reads, apart from the layers beneath it. If that needs a download, it is
    /// returned too.
    async fn inputs(&self, change: &Change, stages: &Stages) -> Result<(Value, Option<Saved>)> {
        let inputs = match change {
            Change::Run(command) => json!(["run", command, self.scope]),
            Change::MakeFolders { paths, user } => json!(["folders", paths, user]),
            Change::Copy(Input::Context, spec) => json!(["context", spec, self.context.hash(spec)]),
            Change::Copy(Input::Tree(origin), spec) => {
                json!(["tree", spec, self.state_of(origin, stages).files.layers])
            }
            // The scope counts, because knowing a checksum is no proof that the caller may download the file.
            Change::Copy(Input::Url(Download { url, checksum: Some(checksum), .. }), spec) => {
                json!(["checksum", spec, url, checksum, self.scope])
            }
            Change::Copy(Input::Url(download), spec) => {
                let saved = self.download(download).await?;
                return Ok((json!(["download", spec, saved.digest]), Some(saved)));
            }
        };
        Ok((inputs, None))
    }

    /// Waits until the step is cached, or no other build is executing it.
    async fn look_up(&self, step: &PlannedStep, key: Digest) -> Result<Lookup> {
        let cached = || if self.no_cache { Ok(None) } else { self.job.cached(key) };
        let attempt = || -> Result<Option<Lookup>> {
            if let Some(files) = cached()? {
                return Ok(Some(Lookup::Cached(files)));
            }
            let Some(claim) = self.job.try_claim(key)? else { return Ok(None) };
            // Another build may have finished the step between the two calls.
            Ok(Some(cached()?.map_or(Lookup::Claimed(claim), Lookup::Cached)))
        };
        let mut attempts = 0;
        loop {
            if let Some(lookup) = block_in_place(attempt)? {
                return Ok(lookup);
            }
            attempts += 1;
            // The first attempt also fails if it has removed the claim of a dead daemon.
            if attempts == 2 {
                self.progress
                    .warn(format!("line {} waits for another build that is executing it", step.line))
                    .await;
            }
            tokio::time::sleep(CLAIM_RETRY_INTERVAL).await;
        }
    }

    async fn run(&self, step: &PlannedStep, command: RunCommand, files: &Tree) -> Result<Tree> {
        let locate = |error| step.locate(error);
        let RunCommand { argv, defaults, script, before, after, is_offline } = command;
        let tree_id = block_in_place(|| self.job.add_tree(files)).map_err(locate)?;
        let work = self.job.work.clone();
        let run = RunStep { tree_id, work, argv, defaults, script, before, after, is_offline };
        let output = self.progress.output();
        match self.authority.run(run, &output).await.map_err(locate)? {
            RunOutcome::Committed(tree) => Ok(Tree { config: Default::default(), ..tree }),
            RunOutcome::Failed(ending) => Err(output.failure(step, ending)),
        }
    }

    /// Copies from `input` onto `files`, as the layer `key`.
    async fn copy(
        &self,
        (input, downloaded): (&Input, Option<Saved>),
        spec: CopySpec,
        (files, key): (Tree, Digest),
        stages: &Stages,
    ) -> Result<Tree> {
        let copy = move |job: &Job, source: BorrowedFd, check: Check| {
            let limits = job.ingest.worker_limits();
            job.add_layer(files, key, |root| sandboxd_worker::copy(source, root, &spec, limits, check))
        };
        match input {
            Input::Context => {
                let context = self.context.files(self.job).await?;
                self.job.blocking(move |job, check| copy(job, context.root(), check)).await
            }
            Input::Tree(origin) => {
                let layers = self.state_of(origin, stages).files.layers;
                self.job.blocking(move |job, check| copy(job, job.view(&layers)?.as_fd(), check)).await
            }
            Input::Url(download) => {
                let saved = match downloaded {
                    Some(saved) => saved,
                    None => self.download(download).await?,
                };
                let name = download.file_name.clone();
                self.job
                    .blocking(move |job, check| copy(job, saved.to_tree(job, &name, check)?.root(), check))
                    .await
            }
        }
    }

    async fn download(&self, Download { url, checksum, .. }: &Download) -> Result<Saved> {
        let response =
            tokio::time::timeout(self.job.ingest.limits.timeout, self.authority.download(url)).await;
        let saved = Saved::receive(self.job, response.map_err(|_| self.job.timed_out())??).await?;
        if checksum.is_some_and(|expected| expected != saved.digest) {
            let problem =
                format!("the download does not match --checksum; it has {}", saved.digest.to_oci_string());
            return Err(Error::new(Reason::BuildStepFailed, problem));
        }
        Ok(saved)
    }

    fn state_of(&self, origin: &Origin, stages: &Stages) -> State {
        match origin {
            Origin::Scratch => State::default(),
            Origin::Stage(index) => stages[index].clone(),
            Origin::Image(name) => {
                let files = Tree { config: Default::default(), ..self.bases[&name.to_string()].clone() };
                State { files, ..State::default() }
            }
        }
    }
}
