//! Does for a build what needs its caller's rights. Each base image, RUN step and download is validated
//! against the config that is then in force, and passes the policy and the limits like a request of the
//! caller's own.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use serde_json::json;

use super::rules;
use crate::call_rules::CallRequest;
use crate::calls::{Started, command_fingerprint};
use crate::keys::RequestOptions;
use crate::operation::{Operation, run_arguments};
use crate::run_rules::{self, RunRequest};
use crate::{Gate, RequestContext, egress_rules, fields, image_rules};
use sandboxd_backend::image::{Tree, WorkDir};
use sandboxd_build::{Authority, Output, RunOutcome, RunStep, SCRIPT_PATH};
use sandboxd_egress::EgressAuditor;
use sandboxd_model::{
    Action, AuditEntry, CallMode, CallResult, Caps, Command, EndCause, Ending, Error, Image, ImageLink,
    ImageName, Reason, Reference, Result, RunSpec, limits,
};
use sandboxd_run::{Event, FileTarget, Run, SecretValues};

/// How a step has ended if one of the commands before or after its own has failed.
const MOUNT_FAILURE: &str =
    "could not set up or remove a --mount, which needs /bin/sh and the tools of coreutils or BusyBox";

/// One build, as the `build` crate's [`Authority`].
pub struct Steps {
    gate: Arc<Gate>,
    /// The context of the `BuildImage` request.
    context: RequestContext,
    name: Reference,
    request: RunRequest,
    secret_values: SecretValues,
    timeout: Option<Duration>,
    /// The spec of a step when the build started. Cached steps are filed under what that spec can reach.
    first_spec: RunSpec,
    download_auditor: Arc<dyn EgressAuditor>,
    /// Whether a RUN step or a download has begun.
    pub has_acted: AtomicBool,
}

impl Gate {
    /// Checks that the caller may use `name` in a build with these settings. Returns the spec that a Run of
    /// that image would have, and the image if it is the tenant's own.
    pub(super) async fn validate_base_image(
        &self,
        context: &RequestContext,
        request: &RunRequest,
        name: &ImageName,
    ) -> Result<(RunSpec, Option<Image>)> {
        let mut request = RunRequest { image: name.to_string(), ..request.clone() };
        let own = self.find_own_image(context, &request).await?;
        if own.is_none() {
            request.image = self.name_in_dockerfile(context, &request, name).await?;
        }
        Ok((self.validate_run(context, RunRequest { has_own_image: own.is_some(), ..request }).await?, own))
    }
}

impl Steps {
    pub fn new(
        gate: &Arc<Gate>,
        context: &RequestContext,
        name: Reference,
        (request, secret_values): (RunRequest, SecretValues),
        timeout: Option<Duration>,
        spec: &RunSpec,
    ) -> Self {
        let entry = AuditEntry { id: String::new(), ..context.for_build_step().audit_entry("") };
        Self {
            gate: gate.clone(),
            context: context.clone(),
            name,
            request,
            secret_values,
            timeout,
            first_spec: spec.clone(),
            download_auditor: gate.accounts.download_auditor(entry),
            has_acted: false.into(),
        }
    }

    /// Validates the build's settings again, because a reload may have changed its caller or its profile.
    fn current_spec(&self) -> Result<RunSpec> {
        self.gate.check_rights_unchanged(&self.context)?;
        run_rules::validate(self.request.clone(), &self.context, &self.gate.config.get(), self.gate.host)
    }

    /// Fails if `spec` can reach anything else than the build's cache keys say.
    fn check_access_unchanged(&self, spec: &RunSpec, is_offline: bool) -> Result<()> {
        let mut expected = self.first_spec.clone();
        if is_offline {
            egress_rules::remove_all(&mut expected.granted.egress);
        }
        if rules::access(spec) != rules::access(&expected) {
            let problem = "a reload has changed the profile's egress or secrets; build again";
            return Err(Error::new(Reason::BuildStepFailed, problem));
        }
        Ok(())
    }

    /// Makes one request for the build, with its own audit records.
    async fn act<T, F>(&self, request: impl FnOnce(RequestContext) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let context = self.context.for_build_step();
        request(context.clone()).await.inspect_err(|error| self.gate.record_refusal(&context, error))
    }

    /// Fails unless the caller could create a Run with this spec. A build that uses an image or the network
    /// without such a Run must not get more than the Run would.
    async fn check_as_dry_run(&self, spec: &RunSpec, has_own_image: bool) -> Result<()> {
        self.act(async |context| {
            context.update_audit_entry(|entry| {
                entry.target = spec.profile.clone();
                entry.detail.insert("image".into(), spec.image.clone().into());
            });
            let operation = Operation {
                allow_setuid: spec.allow_root,
                ..Operation::new(Action::CreateRun, &spec.tenant, &spec.profile)
            };
            let arguments = || run_arguments(spec, json!({}), has_own_image).to_string();
            let authorized = self.gate.admission.authorize(&context, operation, arguments)?;
            self.gate.admission.finish_dry_run(&context, authorized).await
        })
        .await
    }

    async fn keep_base_image(&self, name: &ImageName, work: Arc<WorkDir>) -> Result<Tree> {
        let (gate, context) = (&self.gate, &self.context.for_build_step());
        let (mut spec, own) = gate.validate_base_image(context, &self.request, name).await?;
        let is_own = own.is_some();
        let _lease = match own {
            None => gate.resolve_image(context, &mut spec, "", false).await?,
            own => image_rules::apply_defaults(&mut spec, own, "")?,
        };
        self.check_as_dry_run(&spec, is_own).await?;
        gate.with_images(move |images| match spec.stored_image {
            None => images.keep_installed(&work, &spec.image),
            Some(link) => images.library.keep_tree(&work, link.tree)?.ok_or_else(|| {
                let problem = format!("{} was removed or replaced meanwhile; try again", link.name);
                Error::new(Reason::ImageNotFound, problem).into()
            }),
        })
        .await
    }

    async fn run_step(&self, step: RunStep, output: &Output) -> Result<RunOutcome> {
        self.has_acted.store(true, Relaxed);
        let spec = self.current_spec()?;
        let timeout = rules::step_timeout(self.timeout, &self.context, &spec)?;
        let run = self.create_run(&step, spec, timeout).await?;
        let run = scopeguard::guard(run, |run| run.end(EndCause::Destroyed));
        let outcome = self.execute_and_commit(&run, step, timeout, output).await;
        // The next step may need this Run's share of the host and of the tenant's quota.
        let destroyed = run.destroy().await;
        outcome.and_then(|outcome| destroyed.map(|()| outcome))
    }

    async fn create_run(&self, step: &RunStep, spec: RunSpec, timeout: Duration) -> Result<Arc<Run>> {
        let gate = &self.gate;
        fields::environment("ENV", &step.defaults.env)?;
        let link = ImageLink {
            name: self.name.clone(),
            tenant: image_rules::own_tenant(&self.context),
            digest: step.tree_id,
            tree: step.tree_id,
            was_pulled: false,
            create_time: SystemTime::now(),
        };
        let mut image = Image { link, config: Default::default(), bytes: 0, users: 0, lease: None };
        image.config.defaults = step.defaults.clone();
        // The Run must also live through its commit.
        let max_ttl = if self.context.is_admin { limits::TTL.max } else { spec.max.ttl };
        let ttl = Some(max_ttl.min(timeout + gate.config.get().images.timeout));
        let has_room = |caps| {
            let mut spec = spec.clone();
            spec.granted.caps = caps;
            gate.accounts.check_quota(&spec).is_ok() && gate.runs.has_room_for(&self.context.name, &spec)
        };
        let settings = RunRequest { ttl, is_offline_step: step.is_offline, ..self.request.clone() };
        let mut taken = None;
        loop {
            let caps =
                rules::step_caps(&self.request, (spec.granted.caps, spec.max.caps), gate.host, has_room);
            let Caps { cpus, memory, disk, pids } = caps;
            let [memory, disk, pids] = [memory, disk, pids].map(Some);
            let request = RunRequest { cpus: Some(cpus), memory, disk, pids, ..settings.clone() };
            let (secret_values, image) = (self.secret_values.clone(), image.clone());
            let create = async |context| gate.create_step_run(&context, request, secret_values, image).await;
            match self.act(create).await {
                // Another Run may have taken the room meanwhile, and smaller caps may still fit.
                Err(error)
                    if matches!(error.reason, Reason::HostFull | Reason::QuotaExceeded)
                        && taken.is_none_or(|taken: Caps| {
                            caps.memory < taken.memory || caps.disk < taken.disk
                        }) =>
                {
                    taken = Some(caps)
                }
                created => return created,
            }
        }
    }

    async fn execute_and_commit(
        &self,
        run: &Arc<Run>,
        step: RunStep,
        timeout: Duration,
        output: &Output,
    ) -> Result<RunOutcome> {
        self.check_access_unchanged(&run.spec, step.is_offline)?;
        if let Some(script) = step.script {
            let file = FileTarget::new(run.clone(), SCRIPT_PATH);
            let mut upload = file.write(Some(0o755)).await?;
            upload.send(script.into()).await?;
            upload.finish().await?;
        }
        let as_root = |argv| Command { argv, user: "0".into(), workdir: "/".into(), ..Command::default() };
        let [before, after] =
            [step.before, step.after].map(|calls| Vec::from_iter(calls.into_iter().map(as_root)));
        let own_index = before.len();
        let commands = [before, vec![Command { argv: step.argv, ..Command::default() }], after].concat();
        for (index, command) in commands.into_iter().enumerate() {
            let mut result = self.execute(run, command, timeout, output).await?;
            // The advice of a denial is to allow the host, which would not help an offline step.
            if step.is_offline {
                result.denials.listed.clear();
            }
            for denial in &result.denials.listed {
                output.warn(denial.with_advice()).await;
            }
            if result.ending != Ending::Exited(0) && index != own_index {
                return Ok(RunOutcome::Failed(MOUNT_FAILURE.into()));
            } else if result.ending != Ending::Exited(0) {
                return Ok(RunOutcome::Failed(rules::describe_failure(
                    &result,
                    &run.spec.granted.caps,
                    timeout,
                )));
            } else if !result.hint.is_empty() {
                output.warn(result.hint).await;
            }
        }
        self.gate.runs.commit(run, step.work).await.map(RunOutcome::Committed)
    }

    /// Runs a command, and passes its output on. No process of the command outlives it.
    async fn execute(
        &self,
        run: &Run,
        command: Command,
        timeout: Duration,
        output: &Output,
    ) -> Result<CallResult> {
        let (run_id, encoded) = (run.id.to_string(), json!(command.argv).to_string().into_bytes());
        let options =
            RequestOptions { fingerprint: command_fingerprint(&run_id, &encoded), ..Default::default() };
        let command = Command { merge_stderr: true, kill_background: true, ..command };
        let request = CallRequest { command, timeout: Some(timeout), ..CallRequest::default() };
        let start = async |context| {
            self.gate.start_call(&context, run_id, encoded, request, CallMode::Streaming, options).await
        };
        let no_result = || Error::new(Reason::Internal, "the step's call has no result");
        let Started::New(call) = self.act(start).await? else { return Err(no_result()) };
        let mut attachment = call.clone().attach([0, 0], true, String::new()).await?;
        while let Some(Event::Output(chunk)) = attachment.next().await? {
            output.write(chunk.data).await;
        }
        call.ended().await.result.ok_or_else(no_result)
    }

    async fn download_url(&self, url: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.has_acted.store(true, Relaxed);
        let mut spec = self.current_spec()?;
        self.check_access_unchanged(&spec, false)?;
        image_rules::apply_defaults(&mut spec, None, "")?;
        self.check_as_dry_run(&spec, true).await?;
        self.gate.egress.download(url, spec.granted.egress, self.download_auditor.clone()).await
    }
}

impl Authority for Steps {
    fn resolve_image<'a>(
        &'a self,
        name: &'a ImageName,
        work: &'a Arc<WorkDir>,
    ) -> BoxFuture<'a, Result<Tree>> {
        self.keep_base_image(name, work.clone()).boxed()
    }

    fn run<'a>(&'a self, step: RunStep, output: &'a Output) -> BoxFuture<'a, Result<RunOutcome>> {
        self.run_step(step, output).boxed()
    }

    fn download<'a>(&'a self, url: &'a str) -> BoxFuture<'a, Result<BoxStream<'static, Result<Bytes>>>> {
        self.download_url(url).boxed()
    }

    fn before_publishing(&self) -> Result<()> {
        self.current_spec().map(drop)
    }
}
