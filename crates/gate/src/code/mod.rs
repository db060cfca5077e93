//! The gate's handlers for running code on Jupyter kernels, which `api/src/code.rs` calls.
//!
//! The daemon keeps no state for this. Everything is done by Python programs in the Run, each of which is an
//! ordinary call, so the policy, the limits and the audit log apply as to any command:
//!
//! ```text
//! daemon ◀─JSON lines─ client.py run ◀─Unix socket─▶ supervisor.py ◀─ZeroMQ─▶ kernel
//!                      a call for each execution     a detached call for each context
//! ```
//!
//! A context is a folder in the Run, so it is part of a snapshot. `scripts` builds the commands, `events`
//! parses what they print, `execution` follows one execution, and `names` checks ids and languages.

mod events;
mod execution;
mod names;
mod scripts;

use std::sync::Arc;
use std::time::Duration;

use sandboxd_proto::v1::CodeContext;
use serde::Deserialize;
use serde_json::json;

use self::events::{Item, LineReader, malformed};
pub use self::execution::CodeExecution;
use self::names::{DEFAULT_PREFIX, check_context_id, context_not_found, normalize_language};
use super::{
    CallRequest, Gate, RequestContext, RequestOptions, Started, command_fingerprint, fields, run_cpu_bound,
};
use sandboxd_model::{
    CallMode, CallResult, Command, Ending, Environment, Error, Reason, Result, limits, random_id,
};
use sandboxd_run::{Call, Run};

/// The label of the call that runs a context's kernel. Its value is the context's id.
const KERNEL_LABEL: &str = "sandboxd-kernel";
/// The label of every other call that is made here. Its value is the command of `client.py`.
const CLIENT_LABEL: &str = "sandboxd-code";
/// The most text that a listing of contexts may have.
const MAX_LISTING_BYTES: usize = 1 << 20;
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// The time between SIGTERM and SIGKILL for `client.py run`. It is longer than the time that the supervisor
/// gives the code to end after an interrupt.
const KILL_GRACE: Duration = Duration::from_secs(10);

/// A request to run code. An empty `context_id` or `language` means the default.
pub struct CodeRequest {
    pub run_id: String,
    pub code: String,
    pub context_id: String,
    pub language: String,
    pub env: Environment,
    pub timeout: Option<Duration>,
    pub no_default_timeout: bool,
}

/// A context's `context.json`.
#[derive(Deserialize)]
struct Description {
    id: String,
    language: String,
    workdir: String,
}

impl From<Description> for CodeContext {
    fn from(Description { id, language, workdir }: Description) -> Self {
        Self { id, language, workdir }
    }
}

impl Gate {
    /// Sends code to a context's kernel, which is started first if necessary.
    pub async fn run_code(
        self: &Arc<Self>,
        context: &RequestContext,
        request: CodeRequest,
    ) -> Result<CodeExecution> {
        let CodeRequest { run_id, code, context_id, language, env, timeout, no_default_timeout } = request;
        let run = self.find_live_run(context, &run_id).await?;
        let context_id = match (context_id.is_empty(), language.is_empty()) {
            (true, _) => format!("{DEFAULT_PREFIX}{}", normalize_language(&language)?),
            (false, true) => check_context_id(context_id)?,
            (false, false) => {
                return Err(Error::invalid(
                    "language",
                    "a context has its own; give it or `context_id`, not both",
                ));
            }
        };
        fields::environment("env", &env)?;
        let check =
            |timeout| fields::within_max("timeout", timeout, &limits::TIMEOUT, run.spec.max.timeout, context);
        let timeout = timeout.map(check).transpose()?;

        let kernel = self.ensure_kernel(&context.for_prerequisite(), &run, &context_id).await?;
        let oom_kills = run.usage().await.0.oom_kills;
        let command =
            Command { stdin: code.into(), no_default_timeout, ..client_command(&["run", &context_id], env) };
        let request = CallRequest { command, timeout, kill_grace: Some(KILL_GRACE), ..Default::default() };
        let client = self.start_script(context, &run, request, CallMode::Streaming).await?;
        CodeExecution::follow(run, kernel, client, oom_kills).await
    }

    pub async fn create_code_context(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        language: &str,
        workdir: String,
    ) -> Result<CodeContext> {
        let run = self.find_live_run(context, run_id).await?;
        fields::path("workdir", &workdir)?;
        let context_id = random_id();
        let command =
            Command { workdir, ..scripts::supervisor(&context_id, Some(&normalize_language(language)?)) };
        let kernel = self.start_kernel(context, &run, &context_id, command).await?;
        // Nobody learns the id of a context whose request is abandoned, so its kernel must not stay.
        let abandoned = scopeguard::guard(kernel.clone(), |kernel| drop(kernel.cancel_on_drop()));
        let description = wait_until_ready(kernel, &context_id).await?;
        scopeguard::ScopeGuard::into_inner(abandoned);
        fields::path("workdir", &description.workdir).map_err(|_| malformed())?;
        Ok(CodeContext {
            id: context_id,
            language: normalize_language(language)?,
            workdir: description.workdir,
        })
    }

    pub async fn list_code_contexts(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
    ) -> Result<Vec<CodeContext>> {
        let run = self.find_live_run(context, run_id).await?;
        self.run_client(context, &run, "list", "").await
    }

    pub async fn restart_code_context(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        context_id: String,
    ) -> Result<()> {
        let (run, context_id) = (self.find_live_run(context, run_id).await?, check_context_id(context_id)?);
        match self.stop_kernel(context, &run, "stop", &context_id).await {
            // A default context exists for its callers even before its first use.
            Err(error)
                if error.reason == Reason::CodeContextNotFound && context_id.starts_with(DEFAULT_PREFIX) => {}
            stopped => stopped?,
        }
        self.ensure_kernel(&context.for_prerequisite(), &run, &context_id).await.map(drop)
    }

    pub async fn delete_code_context(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        context_id: String,
    ) -> Result<()> {
        let run = self.find_live_run(context, run_id).await?;
        self.stop_kernel(context, &run, "delete", &check_context_id(context_id)?).await
    }

    /// Returns the call of a context's kernel once that is ready, and starts one if there is none.
    ///
    /// A new call exits at once if the context turns out to have a kernel. That happens to concurrent
    /// requests, and in a copy of a microVM, which has the processes of the saved Run but not its calls.
    async fn ensure_kernel(
        self: &Arc<Self>,
        context: &RequestContext,
        run: &Arc<Run>,
        context_id: &str,
    ) -> Result<Arc<Call>> {
        let kernel = match kernel_calls(run, context_id).into_iter().next() {
            Some(kernel) => kernel,
            None => {
                let command = scripts::supervisor(context_id, context_id.strip_prefix(DEFAULT_PREFIX));
                self.start_kernel(context, run, context_id, command).await?
            }
        };
        wait_until_ready(kernel.clone(), context_id).await.map(|_| kernel)
    }

    async fn start_kernel(
        self: &Arc<Self>,
        context: &RequestContext,
        run: &Run,
        context_id: &str,
        command: Command,
    ) -> Result<Arc<Call>> {
        let command = Command { labels: [(KERNEL_LABEL.into(), context_id.into())].into(), ..command };
        let request = CallRequest { command, kill_grace: Some(Duration::ZERO), ..Default::default() };
        self.start_script(context, run, request, CallMode::Detached).await
    }

    /// Runs the client's command `stop` or `delete`, and waits until the kernel's processes are gone.
    async fn stop_kernel(
        self: &Arc<Self>,
        context: &RequestContext,
        run: &Arc<Run>,
        verb: &str,
        context_id: &str,
    ) -> Result<()> {
        let kernels = kernel_calls(run, context_id);
        self.run_client(context, run, verb, context_id).await?;
        for kernel in kernels {
            kernel.cancel().await?;
        }
        Ok(())
    }

    /// Runs a command of `client.py` to its end, and returns the contexts that it printed.
    async fn run_client(
        self: &Arc<Self>,
        context: &RequestContext,
        run: &Run,
        verb: &str,
        context_id: &str,
    ) -> Result<Vec<CodeContext>> {
        let request = CallRequest {
            command: client_command(&[verb, context_id], Environment::new()),
            ..Default::default()
        };
        let call = self.start_script(context, run, request, CallMode::Streaming).await?;
        let _cancel = call.cancel_on_drop();
        let mut lines = LineReader::new(call.attach([0, 0], true, String::new()).await?);
        let (mut contexts, mut bytes) = (Vec::new(), 0);
        while bytes <= MAX_LISTING_BYTES {
            match lines.next::<Description>().await? {
                Item::Line(found) => {
                    bytes += size_of::<CodeContext>()
                        + found.id.len()
                        + found.language.len()
                        + found.workdir.len();
                    contexts.push(found.into());
                }
                Item::Ended(result) if result.ending == Ending::Exited(0) => return Ok(contexts),
                Item::Ended(result) => return Err(failure(&lines, &result, context_id)),
            }
        }
        Err(Error::new(Reason::KernelFailed, "the Run has too many code contexts to list"))
    }

    /// Takes one of the commands of `scripts` through the gate.
    async fn start_script(
        self: &Arc<Self>,
        context: &RequestContext,
        run: &Run,
        request: CallRequest,
        mode: CallMode,
    ) -> Result<Arc<Call>> {
        // These bytes are hashed for the audit log, for approvals and for the policy's `is_repeat`.
        let Command { argv, env, workdir, stdin, .. } = &request.command;
        let encoded = [json!([argv, env, workdir]).to_string().as_bytes(), &stdin[..]].concat();
        let fingerprint = run_cpu_bound(encoded.len(), || command_fingerprint(run.id.as_str(), &encoded));
        let options = RequestOptions { fingerprint, ..Default::default() };
        match self.start_call(context, run.id.to_string(), encoded, request, mode, options).await? {
            Started::New(call) | Started::Replay(call) => Ok(call),
            Started::DryRun(_) => Err(Error::new(Reason::Internal, "code was sent as a dry run")),
        }
    }
}

fn client_command(arguments: &[&str], env: Environment) -> Command {
    Command { labels: [(CLIENT_LABEL.into(), arguments[0].into())].into(), ..scripts::client(arguments, env) }
}

/// Returns the running calls that were started for a context's kernel, oldest first.
fn kernel_calls(run: &Arc<Run>, context_id: &str) -> Vec<Arc<Call>> {
    let is_kernel = |call: &Arc<Call>| {
        let record = call.record();
        record.result.is_none() && record.labels.get(KERNEL_LABEL).is_some_and(|id| id == context_id)
    };
    let mut calls = Vec::from_iter(run.active_calls().into_values().filter(is_kernel));
    calls.sort_by_cached_key(|call| call.record().start_time);
    calls
}

/// Reads the line that the supervisor prints once its kernel is ready.
async fn wait_until_ready(kernel: Arc<Call>, context_id: &str) -> Result<Description> {
    let mut lines = LineReader::new(kernel.clone().attach([0, 0], true, String::new()).await?);
    let Ok(first) = tokio::time::timeout(START_TIMEOUT, lines.next()).await else {
        kernel.cancel().await?;
        return Err(Error::new(
            Reason::KernelFailed,
            "the kernel did not become ready in time, and was killed",
        ));
    };
    if first.as_ref().is_err_and(|error| error.reason == Reason::KernelFailed) {
        kernel.cancel().await?;
    }
    match first? {
        Item::Line(description) => Ok(description),
        Item::Ended(result) => Err(failure(&lines, &result, context_id)),
    }
}

fn failure(lines: &LineReader, result: &CallResult, context_id: &str) -> Error {
    match result.ending {
        Ending::Exited(scripts::NOT_FOUND_STATUS) => context_not_found(context_id),
        _ => lines.failure(result),
    }
}
