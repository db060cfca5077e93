//! The steps of a tool call that is not a repeat: describing it, sending it, retrying it, and recording its
//! outcome. `tool_calls` puts them in order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{sleep, timeout};

use crate::admission::Permit;
use crate::circuit_breaker::CircuitBreaker;
use crate::keys::{KeyLock, RequestOptions};
use crate::operation::Operation;
use crate::server_rules::variables_digest;
use crate::{Gate, RequestContext, ToolResult, run_cpu_bound};
use sandboxd_mcp::{NotSent, Outcome, PreparedCall, SentRequest, Session, ToolCall};
use sandboxd_model::{
    Action, AuditEntry, Denials, Error, Reason, Result, RunId, SideEffect, StoredToolEnding, ToolRecord,
};
use sandboxd_monitoring::counters::COUNTERS;

const MAX_ATTEMPTS: u32 = 3;
/// The longest wait before the first retry. It doubles for each further retry.
const BACKOFF: Duration = Duration::from_millis(200);

/// The state of a tool call that is not a repeat, from its validation to its recorded outcome.
pub struct ToolCallTask {
    pub gate: Arc<Gate>,
    pub context: RequestContext,
    pub session: Arc<Session>,
    /// The call's timeout, which covers all of its attempts.
    pub time_limit: Duration,
    /// The call's space in the session's queue, which it holds until it has been sent for the last time.
    pub queue_permit: Option<OwnedSemaphorePermit>,
    /// In a relayed session, the client's later messages wait until this is dropped.
    pub order_guard: Option<oneshot::Sender<()>>,
    /// Keeps the session open for a call that has a key, even if the client leaves.
    pub _session_hold: Option<Box<dyn Send + Sync>>,
}

impl ToolCallTask {
    pub fn result(&self, outcome: Outcome, denials: Denials, attempts: u32) -> ToolResult {
        ToolResult {
            server: self.session.launch().name.clone(),
            outcome,
            denials,
            attempts,
            is_replayed: false,
        }
    }

    /// Describes the call for admission. It uses the server's entry in the current config, so that a reload
    /// also affects open sessions.
    pub fn describe_operation(&self, call: &ToolCall, options: &RequestOptions) -> Result<Operation> {
        let (config, launch) = (self.gate.config.get(), self.session.launch());
        let entry = config.mcp.get(&launch.name).filter(|entry| entry.exposes(&call.tool));
        let entry = entry.ok_or_else(|| launch.no_such_tool(&call.tool))?;
        let side_effect = entry.side_effect(&call.tool);
        Ok(Operation {
            run_or_session_id: self.session.id().into(),
            server: launch.name.clone(),
            tool: Some(call.tool.clone()),
            side_effect,
            marks: entry.filters.marks(&call.tool).clone(),
            fingerprint: options.fingerprint,
            hidden_inputs_hash: variables_digest(launch),
            // A read-only tool is really called even in a dry run.
            dry_run: options.dry_run && side_effect != SideEffect::ReadOnly,
            ..Operation::new(Action::CallTool, &launch.spec.tenant, &launch.spec.profile)
        })
    }

    /// Starts the server if necessary, and validates the call. A failed start counts against the breaker.
    pub async fn prepare(&self, call: &ToolCall) -> Result<PreparedCall, NotSent> {
        let prepared = self.session.prepare(call).await;
        match &prepared {
            Ok(prepared) => {
                self.context.update_audit_entry(|entry| entry.run = prepared.run_id().to_string())
            }
            Err(NotSent::Refused(error)) if error.reason == Reason::ServerFailed => {
                self.with_breaker(|breaker| breaker.record_failure(None, Instant::now()))
            }
            Err(_) => {}
        }
        prepared.map_err(|not_sent| self.session.filter().redact_refusal(not_sent))
    }

    /// Stores the call's key, if it has one, and sends the call. The key is released if the call is not sent.
    pub async fn claim_and_send(
        &self,
        key_lock: Option<&KeyLock>,
        prepared: PreparedCall,
        call: ToolCall,
    ) -> Result<SentRequest> {
        let Some(KeyLock { key, .. }) = key_lock else { return prepared.send(call).await };
        let send = async {
            self.gate
                .store
                .claim_tool_key(key, &self.tool_record(StoredToolEnding::Unknown, Denials::default()))
                .await?;
            if self.session.instance_has_ended(&prepared.run_id()) {
                return Err(Error::new(
                    Reason::ServerFailed,
                    "the server ended before it was sent the call; send it again",
                ));
            }
            prepared.send(call).await
        };
        let sent = send.await;
        if sent.is_err() {
            self.gate.store.release_key(key).await?;
        }
        sent
    }

    /// Waits for the outcome of one attempt, which the content filters audit as a part of this call.
    pub async fn wait(&self, mut sent: SentRequest, permit: &Permit, limit: Duration) -> (Outcome, Denials) {
        sent.set_audit_entry(permit.start_entry());
        self.session.wait_for_outcome(sent, limit).await
    }

    /// Reports the outcome to the circuit breaker. Returns whether the outcome is a transient failure, which
    /// is the case only if the server died, or the answer of a remote server was lost.
    pub fn report_to_breaker(&self, outcome: &Outcome, run: &RunId) -> bool {
        let dead_run = self.session.instance_has_ended(run).then(|| run.clone());
        let is_remote = self.session.launch().entry.remote.is_some();
        let is_transient = matches!(outcome, Outcome::Lost(_)) && (dead_run.is_some() || is_remote);
        match outcome {
            Outcome::Answer(_) | Outcome::Withheld(_) => self.with_breaker(CircuitBreaker::record_success),
            // A timeout that the caller shortened is no evidence that the server is unhealthy.
            Outcome::TimedOut(_) if self.time_limit < self.session.launch().entry.timeout() => {}
            Outcome::TimedOut(_) => {
                self.with_breaker(|breaker| breaker.record_failure(dead_run, Instant::now()))
            }
            _ if is_transient && !self.session.is_closing() => {
                self.with_breaker(|breaker| breaker.record_failure(dead_run, Instant::now()))
            }
            _ => {}
        }
        is_transient
    }

    /// Waits for the backoff and sends the call again. Returns `None` if a retry is not allowed or cannot be
    /// sent, in which case the previous outcome is final.
    pub async fn retry(
        &self,
        call: &ToolCall,
        attempts: u32,
        deadline: Instant,
    ) -> Option<(SentRequest, RunId)> {
        let wait = (BACKOFF * (1 << (attempts - 1))).mul_f64(rand::random_range(0.25..1.0));
        if attempts == MAX_ATTEMPTS
            || Instant::now() + wait >= deadline
            || self.session.is_closing()
            // A restarted server would answer without the state that the caller relies on.
            || self.session.has_state()
            || !self.with_breaker(CircuitBreaker::take_retry)
        {
            return None;
        }
        sleep(wait).await;
        let prepared = timeout(deadline.saturating_duration_since(Instant::now()), self.prepare(call))
            .await
            .ok()?
            .ok()?;
        self.gate.audit.write_required(self.context.audit_entry("retried")).await.ok()?;
        let run = prepared.run_id();
        Some((prepared.send(call.clone()).await.ok()?, run))
    }

    /// Records the outcome in the metrics, in the audit log, and under the call's key if it has one.
    pub async fn record_outcome(
        &self,
        key_lock: Option<KeyLock>,
        permit: Permit,
        outcome: &mut Outcome,
        denials: &Denials,
        run: &RunId,
    ) {
        let (name, result) = run_cpu_bound(
            if let Outcome::Answer(answer) = &outcome { answer.json().len() } else { 0 },
            || outcome.audit_summary(),
        );
        tracing::debug!(outcome = name, "the tool call has ended");
        COUNTERS.record_tool_call(name);
        COUNTERS.for_tenant(&self.session.launch().spec.tenant).calls.inc();
        let entry = permit
            .start_entry()
            .map(|entry| AuditEntry { result, run: run.to_string(), ..entry }.with_outcome(name));
        permit.hand_over();
        let Some(mut key_lock) = key_lock else {
            return entry.into_iter().for_each(|entry| self.gate.audit.enqueue(entry));
        };
        outcome.unblock_reader();
        // The audit record and the stored answer are both written before the caller receives the outcome.
        if let Some(entry) = entry {
            self.gate.audit.enqueue_and_flush(entry).await;
        }
        let ((ending, answer), store) = (outcome.to_stored(), &self.gate.store);
        let record = self.tool_record(ending, denials.clone());
        if let Err(error) = store
            .retry_while_disk_full(|| {
                store.complete_tool_key(&key_lock.key, &record, &answer, self.session.id())
            })
            .await
        {
            tracing::error!(session = self.session.id(), "cannot store a tool's answer: {error:#}");
        }
        *key_lock.guard = Some(answer);
    }

    fn tool_record(&self, ending: StoredToolEnding, denials: Denials) -> ToolRecord {
        let launch = self.session.launch();
        ToolRecord {
            id: self.context.audit_entry("").id,
            server: launch.name.clone(),
            variables: variables_digest(launch),
            ending,
            denials,
        }
    }

    pub fn with_breaker<T>(&self, act: impl FnOnce(&mut CircuitBreaker) -> T) -> T {
        self.gate.circuit_breakers.with_breaker_of(self.session.launch(), act)
    }
}
