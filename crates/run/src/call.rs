//! [`Call`], which is one command in a Run, and the code that starts and controls it. The gate calls
//! [`Call::start`]. `follow` then waits for the call's ending, and `output` reads its output.
//! The state diagram is in `call_state`.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::{agent, v1};
use scopeguard::ScopeGuard;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::sleep;
use tracing::Instrument;

use super::agent::{AGENT_TIMEOUT, Connection, unexpected_reply};
use super::call_result;
use super::call_state::{CallState, CallTracker};
use super::lifecycle::Run;
use super::start_token::StartToken;
use sandboxd_model::{
    CallAdmission, CallMode, CallRecord, CallSpec, Error, Excerpt, Reason, Result, RunId, TerminalSize,
    Ulimit,
};

const RECORDED_ARGV_BYTES: usize = 4096;

/// One command in a Run. It may be running, or it may have ended and been loaded from the store.
pub struct Call {
    /// Absent if the call was loaded after its Run had ended, or if its result could not be stored.
    pub(super) run: Option<Arc<Run>>,
    pub(super) tracker: Arc<CallTracker>,
}

/// Dropping this guard cancels the call if the call is still running. A handler or stream owns a guard if a
/// disconnect must cancel the call: in `Exec` without an idempotency key, and with `cancel_on_disconnect`.
pub struct CancelOnDrop {
    call: Arc<Call>,
    may_reattach: Box<dyn Fn() -> bool + Send + Sync>,
}

/// How long a caller whose token has expired has to attach again with a new token.
const REATTACH_TIMEOUT: Duration = Duration::from_secs(10);

impl CancelOnDrop {
    /// Delays the cancel if `may_reattach` returns true when the guard is dropped. The caller then has
    /// [`REATTACH_TIMEOUT`] to claim the call with [`Call::take_over_cancel`].
    pub fn with_grace_if(mut self, may_reattach: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.may_reattach = Box::new(may_reattach);
        self
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if !(self.may_reattach)() {
            self.call.tracker.cancel_requested.send_replace(true);
            return;
        }
        let call = self.call.clone();
        call.tracker.awaits_caller.store(true, SeqCst);
        tokio::spawn(async move {
            tokio::time::sleep(REATTACH_TIMEOUT).await;
            drop(call.take_over_cancel());
        });
    }
}

impl Call {
    /// Creates a `Call` from its record. Its output is fetched from the agent of `run`, if the agent still
    /// has it.
    pub fn from_record(run: Option<Arc<Run>>, record: CallRecord) -> Arc<Self> {
        Arc::new(Self { run, tracker: Arc::new(CallTracker::new(record)) })
    }

    /// Creates a `Call` from the record and the output that were stored under an idempotency key.
    pub fn replay(run: Option<Arc<Run>>, record: CallRecord, output: [Excerpt; 2]) -> Arc<Self> {
        let call = Self::from_record(run, record);
        call.tracker.cached_excerpts.get_or_init(|| output);
        call
    }

    /// Creates a `Call` that ended as lost. This is for a call with an idempotency key that has ended, but
    /// whose result could not be stored.
    pub fn with_lost_result(record: CallRecord) -> Arc<Self> {
        let result = Some(call_result::lost("its result could not be stored", &record));
        Self::from_record(None, CallRecord { result, ..record })
    }

    /// Returns the record of a call with this spec, without an id. A dry run returns it as it is, and
    /// [`Call::start`] adds the id.
    pub fn record_without_id(run_id: &RunId, spec: &CallSpec) -> CallRecord {
        CallRecord {
            id: String::new(),
            run_id: run_id.clone(),
            argv: truncate_argv(&spec.command.argv),
            start_time: SystemTime::now(),
            timeout: spec.timeout,
            kill_grace: spec.kill_grace,
            terminal: spec.command.terminal.is_some(),
            allow_setuid: spec.allow_setuid,
            pid: None,
            labels: spec.command.labels.clone(),
            result: None,
            admission: CallAdmission::default(),
        }
    }

    /// Starts a call, and returns when the agent acknowledges it. If the connection breaks or times out, this
    /// also returns `Ok`, because the call may be running. Dropping this future earlier cancels the call,
    /// because nobody has learned the call's id.
    pub async fn start(run: &Arc<Run>, spec: CallSpec, token: StartToken) -> Result<Arc<Self>> {
        let admission = token.redeem(&run.spec)?;
        // Only a limited number of calls may await the agent's acknowledgment at once. Take the slot before
        // setting `start_time`, so that the wait does not use up the call's timeout.
        let start_slot = run.start_slots.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let record =
            CallRecord { id: admission.call_id(), admission, ..Self::record_without_id(&run.id, &spec) };
        let call = Self::register(run, record);
        let cancel_guard = scopeguard::guard(call.clone(), |call| {
            call.tracker.cancel_requested.send_replace(true);
        });
        let (accepted, acceptance) = oneshot::channel();
        let launch = call.clone().launch(run.clone(), spec, start_slot, accepted);
        tokio::spawn(launch.instrument(call.log_span(run)));
        acceptance.await.map_err(anyhow::Error::from)??;
        Ok(ScopeGuard::into_inner(cancel_guard))
    }

    /// Follows a call that an earlier daemon started.
    pub(super) fn adopt(run: &Arc<Run>, record: CallRecord) {
        let call = Self::register(run, record);
        let span = call.log_span(run);
        tokio::spawn(call.follow(run.clone(), None, run.gateway.watch_denials()).instrument(span));
    }

    fn log_span(&self, run: &Run) -> tracing::Span {
        tracing::debug_span!("call", run = %run.id, id = self.tracker.id())
    }

    fn register(run: &Arc<Run>, record: CallRecord) -> Arc<Self> {
        let id = record.id.clone();
        run.has_had_keyed_call.fetch_or(record.admission.key.is_some(), SeqCst);
        let call = Self::from_record(Some(run.clone()), record);
        run.calls.send_modify(|calls| drop(calls.insert(id, call.tracker.clone())));
        call
    }

    pub(super) fn unregister(&self, run: &Run) {
        run.calls.send_modify(|calls| drop(calls.remove(&self.id())));
    }

    pub fn id(&self) -> String {
        self.tracker.id().into()
    }

    pub fn record(&self) -> CallRecord {
        self.tracker.record()
    }

    /// Waits until the call has a result, and returns its record.
    pub async fn ended(&self) -> CallRecord {
        self.tracker.ended().await
    }

    /// Returns false if the call was refused or never arrived at the agent, in which case its idempotency key
    /// is free again. It waits until that is decided. Use this only on a call from [`Run::active_call`],
    /// because an ended call from the store always returns true.
    pub async fn reached_agent(&self) -> bool {
        self.tracker.reached_agent().await
    }

    pub fn cancel_on_drop(self: &Arc<Self>) -> CancelOnDrop {
        CancelOnDrop { call: self.clone(), may_reattach: Box::new(|| false) }
    }

    /// If the call is waiting for its caller to attach again, stops the pending cancel and returns a new
    /// guard that cancels the call instead.
    pub fn take_over_cancel(self: &Arc<Self>) -> Option<CancelOnDrop> {
        self.tracker.awaits_caller.swap(false, SeqCst).then(|| self.cancel_on_drop())
    }

    /// Cancels the call, and returns once all of its processes are gone. If the call has already ended, this
    /// kills the processes that it left in the background.
    pub async fn cancel(&self) -> Result<CallRecord> {
        self.tracker.cancel_requested.send_replace(true);
        let record = self.ended().await;
        if let (Some(run), Some(result)) = (&self.run, &record.result)
            && result.usage.background_processes > 0
        {
            run.query_agent(AgentRequest::Cancel(agent::CallRef { call_id: self.id() })).await?;
        }
        Ok(record)
    }

    /// Writes to the call's stdin, and returns the offset after the write. This waits for as long as the call
    /// does not read its stdin.
    pub async fn write_stdin(&self, data: Bytes, offset: Option<u64>, close: bool) -> Result<u64> {
        let run = self.run_if_running()?;
        let write = agent::WriteStdin { call_id: self.id(), data, offset, close };
        loop {
            let generation = run.snapshotting.wait_until_done().await;
            let mut connection = run.request(AgentRequest::WriteStdin(write.clone())).await?;
            return match self.receive_while_running(&mut connection).await {
                Ok(Kind::StdinOffset(offset)) => Ok(offset),
                Ok(_) => Err(unexpected_reply()),
                // Saving a microVM breaks its connections, and a write with an offset is safe to send again.
                Err(_) if offset.is_some() && run.snapshotting.has_changed_since(generation) => continue,
                Err(error) => Err(run.explain_error(error)),
            };
        }
    }

    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.run_if_running()?
            .query_agent(AgentRequest::Signal(agent::Signal { call_id: self.id(), signal }))
            .await
            .map(drop)
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let resize = agent::Resize { call_id: self.id(), size: Some(wire_size(size)) };
        self.run_if_running()?.query_agent(AgentRequest::Resize(resize)).await.map(drop)
    }

    /// Receives a reply that may take as long as the call runs. The timeout starts only when the call has
    /// ended.
    pub(super) async fn receive_while_running(&self, connection: &mut Connection) -> Result<Kind> {
        tokio::select! {
            biased;
            reply = connection.receive() => reply,
            () = async { self.ended().await; sleep(AGENT_TIMEOUT).await } => Err(super::agent::agent_timed_out()),
        }
    }

    /// Returns the call's Run, or an error if the call has ended.
    pub(super) fn run_if_running(&self) -> Result<&Run> {
        let run = self.run.as_deref().filter(|_| !self.tracker.has_result());
        run.ok_or_else(|| Error::new(Reason::CallEnded, "the call has ended"))
    }

    /// Stores the call, sends it to the agent and follows it. `accepted` tells [`Call::start`] whether the
    /// call was accepted or refused.
    async fn launch(
        self: Arc<Self>,
        run: Arc<Run>,
        spec: CallSpec,
        start_slot: OwnedSemaphorePermit,
        accepted: oneshot::Sender<Result<()>>,
    ) {
        let denials = run.gateway.watch_denials();
        // `Call::start` has already registered the call, and an ending Run waits for every registered call.
        // So if the Run ends after the check below, it still waits until this call's result is stored.
        let sent = async {
            run.ensure_not_ended_or_paused()?;
            run.connection_limit
                .iter()
                .try_for_each(|limit| limit.check_call_count(run.calls.borrow().len()))?;
            // The call is stored before it starts, so that a crash cannot leave a running call without a
            // record.
            run.store.insert_call(&self.record()).await?;
            tracing::debug!("stored the call, and sending it to the agent");
            run.request(AgentRequest::Start(start_request(&run, self.id(), spec))).await
        };
        // This is `Ok(Some(_))` if the agent acknowledged the call, `Ok(None)` if it is unknown whether the
        // call has started, and an error if the call was refused.
        let outcome = match sent.await {
            Ok(mut connection) => match connection.receive_within(AGENT_TIMEOUT).await {
                // Only a call with `await_execve` can get `Ended` as its first reply, which means that
                // its command failed to start. `follow` fetches that result again and stores it before
                // `start` returns, so that the caller sees it in the record.
                Ok(Kind::Ended(_)) => {
                    self.follow(run, None, denials).await;
                    let _ = accepted.send(Ok(()));
                    return;
                }
                Ok(Kind::Pid(pid)) => {
                    self.tracker.pid.get_or_init(|| pid);
                    if let Err(error) = run.store.update_call(&self.record()).await {
                        tracing::warn!(run = %run.id, "cannot store the pid of a call: {error:#}");
                    }
                    Ok(Some(connection))
                }
                Ok(_) => Ok(Some(connection)),
                // The call may have started even though no reply came. `follow` finds out.
                Err(error) if error.reason == Reason::RunUnresponsive => Ok(None),
                Err(error) => Err(error),
            },
            // The call may have started in this case too. If the agent stays unreachable, the call is lost
            // with its Run.
            Err(error) if error.reason == Reason::RunUnresponsive => Ok(None),
            Err(error) => Err(error),
        };
        drop(start_slot);
        match outcome {
            Ok(connection) => {
                let _ = accepted.send(Ok(()));
                self.follow(run, connection, denials).await;
            }
            Err(error) => {
                // The call gets a result, because another request may have found it in a listing and be
                // waiting for it. That result says "lost", although the call certainly did not run.
                let result = call_result::lost("it was refused", &self.record());
                self.tracker.set_state(CallState::Ended(result.clone()));
                tracing::debug!(reason = ?error.reason, "the call was refused");
                let record = self.record();
                if let Err(error) = run.store.retry_while_disk_full(|| run.store.delete_call(&record)).await {
                    tracing::error!(run = %run.id, call = record.id, "cannot forget a refused call: {error:#}");
                }
                self.tracker.set_state(CallState::Settled { result, reached_agent: false });
                self.unregister(&run);
                let _ = accepted.send(Err(error));
            }
        }
    }
}

impl Run {
    /// Finds a call that is running, or whose result may not be in the store yet.
    pub fn active_call(self: &Arc<Self>, id: &str) -> Option<Arc<Call>> {
        self.calls.borrow().get(id).map(|tracker| self.call_for(tracker))
    }

    pub fn active_calls(self: &Arc<Self>) -> HashMap<String, Arc<Call>> {
        self.calls.borrow().iter().map(|(id, tracker)| (id.clone(), self.call_for(tracker))).collect()
    }

    fn call_for(self: &Arc<Self>, tracker: &Arc<CallTracker>) -> Arc<Call> {
        Arc::new(Call { run: Some(self.clone()), tracker: tracker.clone() })
    }
}

/// Returns the first [`RECORDED_ARGV_BYTES`] bytes of a command line.
fn truncate_argv(argv: &[String]) -> Vec<String> {
    let mut remaining = RECORDED_ARGV_BYTES;
    let clip = |argument: &String| {
        let prefix = (remaining > 0).then(|| &argument[..argument.floor_char_boundary(remaining)])?;
        remaining = remaining.saturating_sub(argument.len() + 1);
        Some(prefix.to_owned())
    };
    argv.iter().map_while(clip).collect()
}

fn wire_size(size: TerminalSize) -> v1::TerminalSize {
    v1::TerminalSize { rows: size.rows.into(), columns: size.columns.into() }
}

/// Converts a ulimit. The value that means no limit becomes -1.
pub fn wire_ulimit((name, limit): (&String, &Ulimit)) -> v1::Ulimit {
    v1::Ulimit { name: name.clone(), soft: limit.soft.cast_signed(), hard: limit.hard.cast_signed() }
}

fn start_request(run: &Run, call_id: String, spec: CallSpec) -> agent::Start {
    let command = spec.command;
    // A detached caller does not wait for the result, so the first reply must report a failure to start.
    let waits_for_start = spec.mode == CallMode::Detached || command.waits_for_start;
    agent::Start {
        call_id,
        argv: command.argv,
        identity: Some(run.identity(command.user)),
        run_env: run.spec.defaults.env.clone(),
        env: command.env,
        workdir: command.workdir,
        session: command.session,
        timeout_millis: spec.timeout.map(|timeout| timeout.as_millis() as u64),
        kill_grace_millis: spec.kill_grace.as_millis() as u64,
        stdin: command.stdin,
        open_stdin: command.open_stdin,
        merge_stderr: command.merge_stderr,
        terminal: command.terminal.map(wire_size),
        kill_background: command.kill_background,
        wait_for_output: command.wait_for_output,
        kept_output_bytes: spec.kept_output_bytes,
        // A stream attaches only after the start, so the agent must drop no output before then.
        hold_output: spec.mode == CallMode::Streaming,
        await_execve: waits_for_start,
        report_pid: waits_for_start,
        ulimits: run.spec.system.ulimits.iter().map(wire_ulimit).collect(),
        allow_setuid: spec.allow_setuid,
    }
}
