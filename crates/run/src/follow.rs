//! The task that follows a call until it ends and then stores its result, even if the caller has
//! disconnected. Each call has one such task. The state diagram is in `call_state`.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use sandboxd_proto::agent;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use tokio::time::sleep;

use super::accounting::Account;
use super::agent::Connection;
use super::agent_report::{CallQueries, RETRY_DELAY, Report, wait_for_report};
use super::call::Call;
use super::call_state::CallState;
use super::lifecycle::Run;
use super::{call_result, output, output_hints};
use sandboxd_egress::DenialWatch;
use sandboxd_model::limits::HASHED_OUTPUT;
use sandboxd_model::{AuditEntry, CallRecord, CallResult, Digest, EndCause, Ending, Excerpt, Result, lock};
use sandboxd_store::Store;

/// How long the agent has to confirm a kill, after the call's kill grace period. If it does not, the whole
/// Run is ended as lost.
const KILL_CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(15);

impl Call {
    /// Waits for the call's ending, and then stores and publishes the result. `connection` is the connection
    /// on which the agent acknowledged the call, if it has done so.
    pub(super) async fn follow(
        self: Arc<Self>,
        run: Arc<Run>,
        connection: Option<Connection>,
        denials: DenialWatch,
    ) {
        let mut record = self.record();
        // The agent counts the timeout from when it receives the call, which a snapshot can delay. So a call
        // that the agent has just acknowledged is timed from now. For any other call that moment is unknown,
        // and `start_time` stands in for it.
        let elapsed = match connection {
            Some(_) => Duration::ZERO,
            None => record.start_time.elapsed().unwrap_or_default(),
        };
        let mut short_output = Default::default();
        let outcome = tokio::select! {
            biased;
            outcome = self.wait_for_ending(&run, &record, connection, &denials, &mut short_output) => outcome,
            cause = run.wait_until_dead() => Some(call_result::from_run_end(&cause, &record)),
            result = self.forward_cancel_and_await_kill(&run, &record, elapsed) => Some(result),
        };
        // A command can exit with status 0 even though writes that its kernel accepted never reached the
        // disk. In that case the check ends the Run, and the call gets its result from the Run's end.
        let outcome = match outcome {
            Some(_) if !run.check_disk_or_end().await => {
                Some(call_result::from_run_end(&run.wait_until_dead().await, &record))
            }
            outcome => outcome,
        };
        let reached_agent = outcome.is_some();
        let mut result = call_result::with_denials(
            outcome.unwrap_or_else(call_result::never_started),
            denials.collected(),
        );
        if result.ending == Ending::Canceled
            && run.is_out_of_cpu()
            && let Err(spent) = run.account.check_cpu()
        {
            result.message = format!("The command and all its processes were killed, because {spent}.");
        }
        let result = call_result::with_hint_in_message(output_hints::add_hints(&run, &record, result).await);
        record.result = Some(result.clone());
        tracing::debug!(ending = ?result.ending, wall_time = ?result.usage.wall_time, "the call has ended");

        // Fetch the excerpts that are hashed for the audit log and stored under the key. This comes before
        // the result is published, because a caller that has the result may destroy the Run at once.
        let limit = record.admission.key.as_ref().map_or(HASHED_OUTPUT, |key| key.max_output);
        let is_needed = record.admission.key.is_some() || record.admission.entry.is_some();
        let output = match output::if_complete(short_output, output::missing_output(&record), limit) {
            Some(output) => output,
            None => output::fetch(Some(&run), &record, if is_needed { limit } else { 0 }).await,
        };
        let output = self.tracker.cached_excerpts.get_or_init(|| output);
        // Without a key, the caller does not have to wait for the store, because after a crash the agent
        // would report the ending again.
        if record.admission.key.is_none() {
            self.tracker.set_state(CallState::Ended(result.clone()));
        }
        if let Err(error) =
            record_result(&record, reached_agent.then_some(output), &*run.account, &run.store).await
        {
            tracing::error!(run = %run.id, call = record.id, "cannot store a result: {error:#}");
        }
        self.tracker.set_state(CallState::Settled { result, reached_agent });
        tracing::debug!("the call is settled");
        self.unregister(&run);
    }

    /// Waits for the agent to report the call's ending. Returns `None` if the call certainly never started.
    /// `short_output` gets the stdout and stderr that came with the report.
    async fn wait_for_ending(
        &self,
        run: &Run,
        record: &CallRecord,
        connection: Option<Connection>,
        denials: &DenialWatch,
        short_output: &mut [Bytes; 2],
    ) -> Option<CallResult> {
        let ended = match wait_for_report(run, &self.tracker, connection).await {
            Report::Ended(ended) => ended,
            Report::Forgotten => {
                return Some(call_result::lost("the Run's agent does not know the call", record));
            }
            Report::NeverStarted => return None,
        };
        *short_output = [ended.short_stdout.clone(), ended.short_stderr.clone()];
        let caps = &run.spec.granted.caps;
        let mut result = call_result::from_agent(&ended, record, caps);
        if let Some(mut causes) = ended.causes.clone().filter(|causes| *causes != agent::Causes::default()) {
            // Unless the call has named a local port, another member of a network may have refused it.
            causes
                .refused_connection
                .take_if(|refused| refused.ports.is_empty() && !run.spec.networks.is_empty());
            let egress = lock(&run.record).spec.granted.egress.clone();
            result = call_result::with_causes(result, &causes, caps, &egress, &denials.collected());
            if causes.bad_system_call && !run.spec.allow_32_bit {
                result = call_result::with_hint(result, call_result::NO_32_BIT);
            }
        }
        // After a timeout or a cancel, check that the cgroup which the agent says it killed is empty. This
        // catches a failed kill, but not a lying agent, which could name another cgroup or none. The host
        // cannot see a microVM's cgroups, so there the check always passes.
        if matches!(result.ending, Ending::TimedOut | Ending::Canceled)
            && !ended.killed_cgroup.is_none_or(|cgroup| run.sandbox.call_cgroup_is_empty(cgroup))
        {
            return Some(end_run_as_lost(run, "its agent reported a kill that had not happened").await);
        }
        Some(result)
    }

    /// Waits for a cancel or for the call's timeout, of which `elapsed` has passed already. A cancel is
    /// forwarded to the agent, which enforces the timeout by itself.
    ///
    /// When the agent then reports the ending, `follow` drops this future. If that does not happen within the
    /// kill grace period plus [`KILL_CONFIRMATION_TIMEOUT`], this ends the Run as lost, and the call gets its
    /// result from the Run's end. So this future never completes. Its return type only lets it be an arm of
    /// the `select!` in `follow`.
    async fn forward_cancel_and_await_kill(
        &self,
        run: &Run,
        record: &CallRecord,
        elapsed: Duration,
    ) -> CallResult {
        let timed_out =
            sleep(record.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(elapsed)));
        let mut cancel_requested = self.tracker.cancel_requested.subscribe();
        tokio::select! {
            () = timed_out => {}
            () = async { drop(cancel_requested.wait_for(|requested| *requested).await) } => {}
        }
        let forward_cancel = async {
            drop(cancel_requested.wait_for(|requested| *requested).await);
            while run
                .query_agent(AgentRequest::Cancel(agent::CallRef { call_id: record.id.clone() }))
                .await
                .is_err()
            {
                sleep(RETRY_DELAY).await;
            }
            pending().await
        };
        let _awake = run.suspender.keep_awake();
        let _: Option<()> = run
            .snapshotting
            .timeout_unless_saving(record.kill_grace + KILL_CONFIRMATION_TIMEOUT, forward_cancel)
            .await;
        end_run_as_lost(run, "its agent did not confirm a kill in time").await
    }
}

#[async_trait]
impl CallQueries for Run {
    async fn confirm(&self, call_id: &str) -> Result<()> {
        self.query_agent(AgentRequest::ConfirmCall(agent::CallRef { call_id: call_id.into() }))
            .await
            .map(drop)
    }

    async fn wait(&self, call_id: &str) -> Result<Kind> {
        self.request(AgentRequest::Wait(agent::CallRef { call_id: call_id.into() })).await?.receive().await
    }

    async fn calls_ended_since(&self, call_id: &str) -> Option<usize> {
        self.store.calls_ended_since(call_id).await.ok()
    }
}

/// Ends the Run as lost. This never returns, because the call gets its result from the Run's end. It has a
/// return type only so that it can stand where a result is expected.
async fn end_run_as_lost(run: &Run, reason: &str) -> CallResult {
    run.end(EndCause::Lost(reason.into()));
    pending().await
}

/// Writes a call's ending to the audit log and then to the store. With this order, a crash in between leads
/// to a duplicate audit record rather than a missing one. `output` is `None` if the call never started.
pub async fn record_result(
    call: &CallRecord,
    output: Option<&[Excerpt; 2]>,
    account: &dyn Account,
    store: &Store,
) -> anyhow::Result<()> {
    if let Some((entry, result)) = call.admission.entry.clone().zip(call.result.as_ref()) {
        account.report_call(ending_entry(entry, result, output)).await;
    }
    // A call without a key has already published its result. Yield, so that the response is sent before the
    // store starts to work.
    tokio::task::yield_now().await;
    store.retry_while_disk_full(|| store.end_call(call, output)).await
}

fn ending_entry(start: AuditEntry, result: &CallResult, output: Option<&[Excerpt; 2]>) -> AuditEntry {
    let Some(output) = output else { return start.with_outcome("never_started") };
    let [stdout, stderr] = output.each_ref().map(|excerpt| excerpt.truncated_to(HASHED_OUTPUT));
    let entry = AuditEntry { result: Some(Digest::sha256_parts(&[&stdout.data, &stderr.data])), ..start }
        .with_outcome(result.ending.name())
        .with("stdout_bytes", stdout.total)
        .with("stderr_bytes", stderr.total);
    match result.ending {
        Ending::Exited(code) => entry.with("exit_code", code),
        _ => entry,
    }
}
