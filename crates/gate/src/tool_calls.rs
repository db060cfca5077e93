//! Takes an MCP tool call through the gate, sends it to the server, retries it where that is safe, and
//! records its outcome. A call comes either from the typed RPC in `api/src/mcp.rs` or from a relayed session,
//! via `relay_gate`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{sleep, timeout};

use super::admission::Permit;
use super::circuit_breaker::CircuitBreaker;
use super::keys::{KeyLock, RequestOptions, key_reused_error};
use super::operation::Operation;
use super::pipeline::{Attempt, Request, Work};
use super::server_rules::variables_digest;
use super::{Gate, RequestContext, run_cpu_bound};
use sandboxd_mcp::{NotSent, Outcome, PreparedCall, SentRequest, Session, ToolCall, json};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::{
    Action, AuditEntry, Denials, Digest, EndCause, Error, KeyRecord, KeyedWork, Reason, Result, RunId,
    SideEffect, StoredToolEnding, ToolRecord, clip, variant_name,
};
use sandboxd_monitoring::counters::COUNTERS;

/// The `_meta` field that holds a call's idempotency key.
pub const META_KEY: &str = "sandboxd/idempotency-key";
/// Tells the server who the caller is. Only sandboxd sets it, and it overwrites a value from the client.
const META_CALLER: &str = "sandboxd/caller";
/// Arguments up to this size are converted to canonical JSON before they are hashed. Larger arguments are
/// hashed exactly as they were written.
const MAX_CANONICAL_BYTES: usize = 1 << 20;
const MAX_ATTEMPTS: u32 = 3;
/// The longest wait before the first retry. It doubles for each further retry.
const BACKOFF: Duration = Duration::from_millis(200);

pub struct ToolRequest {
    pub call: ToolCall,
    pub timeout: Option<Duration>,
    /// The idempotency key. It is empty if the call has none.
    pub key: String,
    pub key_ttl: Option<Duration>,
    pub dry_run: bool,
}

pub struct ToolResult {
    pub server: String,
    pub outcome: Outcome,
    pub denials: Denials,
    pub attempts: u32,
    pub is_replayed: bool,
}

struct CallTool {
    call: ToolCall,
    timeout: Option<Duration>,
    session: Result<Arc<Session>>,
    /// Separates the stored records of a call's round trips. It is empty for the first round trip.
    discriminator: Vec<u8>,
    queue_permit: Option<OwnedSemaphorePermit>,
    order_guard: Option<oneshot::Sender<()>>,
}

struct ValidatedToolCall {
    call: ToolCall,
    side_effect: SideEffect,
    task: ToolCallTask,
}

/// The state of a tool call that is not a repeat, from its validation to its recorded outcome.
struct ToolCallTask {
    gate: Arc<Gate>,
    context: RequestContext,
    session: Arc<Session>,
    /// The call's timeout, which covers all of its attempts.
    time_limit: Duration,
    /// The call's space in the session's queue, which it holds until it has been sent for the last time.
    queue_permit: Option<OwnedSemaphorePermit>,
    /// In a relayed session, the client's later messages wait until this is dropped.
    order_guard: Option<oneshot::Sender<()>>,
    /// Keeps the session open for a call that has a key, even if the client leaves.
    _session_hold: Option<Box<dyn Send + Sync>>,
}

impl Gate {
    /// Handles a tool call that came from the typed RPC.
    pub async fn call_tool(
        self: &Arc<Self>,
        context: &RequestContext,
        session_id: &str,
        request: ToolRequest,
    ) -> Result<ToolResult> {
        let (session, call) = match self.get_session(context, session_id) {
            Ok(client) => (Ok(client.session.clone()), client.add_envelope(request.call)?),
            Err(error) => (Err(error), request.call),
        };
        Ok(self.handle_tool_call(context, session, ToolRequest { call, ..request }, None).await?)
    }

    /// Handles a tool call from either source. `session` may be an error, because a repeat is answered from
    /// the store and needs no session. `order_guard` is dropped once the call has been sent, or has to wait
    /// for another request with the same key.
    pub(super) async fn handle_tool_call(
        self: &Arc<Self>,
        context: &RequestContext,
        session: Result<Arc<Session>>,
        ToolRequest { call, timeout, key, key_ttl, dry_run }: ToolRequest,
        order_guard: Option<oneshot::Sender<()>>,
    ) -> Result<ToolResult, NotSent> {
        if let Ok(session) = &session {
            context.update_audit_entry(|entry| {
                (entry.session, entry.tenant) = (session.id().into(), session.launch().spec.tenant.clone());
                entry.target = format!("{}/{}", session.launch().name, clip(&call.tool, 128));
            });
        }
        let queue_permit =
            session.as_ref().ok().map(|session| session.reserve_queue_space(&call)).transpose()?;
        let (follow_up_hash, fingerprint) = run_cpu_bound(call.size(), || {
            let follow_up_hash = Digest::sha256_parts(
                &call.follow_up_input().map(canonical_json).each_ref().map(String::as_bytes),
            );
            (
                follow_up_hash,
                Digest::sha256_parts(&[
                    variant_name(Action::CallTool).as_bytes(),
                    call.tool.as_bytes(),
                    canonical_json(call.arguments()).as_bytes(),
                    &follow_up_hash.0,
                ]),
            )
        });
        let options = RequestOptions {
            key,
            key_ttl,
            dry_run: dry_run || session.as_ref().is_ok_and(|session| session.launch().dry_run),
            fingerprint,
        };
        // If a tool asks for more input, all round trips of the call have the same key, but each needs its
        // own stored record.
        let discriminator =
            if call.follow_up_input() == ["", ""] { Vec::new() } else { follow_up_hash.0.to_vec() };
        let request = CallTool { call, timeout, session, discriminator, queue_permit, order_guard };
        self.perform(context, request, options).await
    }
}

#[async_trait]
impl Request for CallTool {
    type Work = ValidatedToolCall;

    fn key_discriminator(&self) -> Vec<u8> {
        self.discriminator.clone()
    }

    fn before_waiting_for_key(&mut self) {
        self.order_guard = None;
    }

    async fn replay(
        &mut self,
        gate: &Gate,
        context: &RequestContext,
        key_lock: &KeyLock,
        stored: KeyRecord,
    ) -> Result<Option<ToolResult>> {
        let KeyRecord { work: KeyedWork::Tool(original), output: [answer, _], .. } = stored else {
            return Err(key_reused_error());
        };
        if self.session.as_ref().map(|session| session.launch()).is_ok_and(|launch| {
            launch.name != original.server || variables_digest(launch) != original.variables
        }) {
            return Err(key_reused_error());
        }
        gate.record_replay(context, &original.id);
        let outcome = Outcome::from_stored(original.ending, key_lock.guard.clone().unwrap_or(answer));
        Ok(Some(ToolResult {
            server: original.server,
            outcome,
            denials: original.denials,
            attempts: 0,
            is_replayed: true,
        }))
    }

    async fn validate(self, attempt: &Attempt) -> Result<(ValidatedToolCall, Operation)> {
        let CallTool { call, timeout, session, queue_permit, order_guard, .. } = self;
        let session = session?;
        let bounds = Bounds { max: session.launch().entry.timeout(), ..limits::TIMEOUT };
        let time_limit = bounds
            .check(timeout.unwrap_or(bounds.max))
            .map_err(|problem| Error::invalid("timeout", problem))?;
        let task = ToolCallTask {
            gate: attempt.gate.clone(),
            context: attempt.context.clone(),
            _session_hold: attempt
                .key_lock
                .is_some()
                .then(|| Box::new(session.hold_open()) as Box<dyn Send + Sync>),
            session,
            time_limit,
            queue_permit,
            order_guard,
        };
        let operation = task.describe_operation(&call, &attempt.options)?;
        Ok((ValidatedToolCall { call, side_effect: operation.side_effect, task }, operation))
    }
}

#[async_trait]
impl Work for ValidatedToolCall {
    type Output = ToolResult;
    type Error = NotSent;
    type Resources = PreparedCall;

    fn arguments(&self) -> String {
        canonical_json(self.call.arguments())
    }

    async fn check(self, attempt: &Attempt, operation: &Operation) -> Result<(Self, PreparedCall), NotSent> {
        let ValidatedToolCall { mut call, side_effect, task } = self;
        // The limits are checked early with a dry run, because starting the server and validating the
        // arguments already cost resources.
        task.gate.accounts.charge(&Operation { dry_run: true, ..operation.clone() }).await?;
        task.with_breaker(|breaker| breaker.admit(&operation.server, Instant::now()))?;
        let prepared = task.prepare(&call).await?;
        let has_caller_meta = call.meta([META_CALLER])? != [None];
        if attempt.key_lock.is_some() {
            call = call
                .with_meta(
                    &json!({META_KEY: attempt.options.key, META_CALLER: task.context.name}).to_string(),
                )?
                .with_random_id();
        } else if has_caller_meta {
            call = call.with_meta(&json!({META_CALLER: task.context.name}).to_string())?;
        }
        Ok((ValidatedToolCall { call, side_effect, task }, prepared))
    }

    fn into_dry_run(self) -> ToolResult {
        self.task.result(Outcome::DryRun, Denials::default(), 0)
    }

    async fn execute(
        self,
        prepared: PreparedCall,
        attempt: &mut Attempt,
        permit: Permit,
    ) -> Result<ToolResult, NotSent> {
        let ValidatedToolCall { call, side_effect, mut task } = self;
        let retry_copy = (side_effect != SideEffect::NonIdempotentWrite).then(|| call.clone());
        let mut run = prepared.run_id();
        let sent = task.claim_and_send(attempt.key_lock.as_ref(), prepared, call).await;
        let (permit, sent) = permit.roll_back_on_error(sent).await?;
        tracing::debug!(%run, "sent the tool call to its server");
        task.with_breaker(CircuitBreaker::count_call);
        (task.order_guard, task.queue_permit) =
            (None, task.queue_permit.take().filter(|_| retry_copy.is_some()));
        let (deadline, mut attempts) = (Instant::now() + task.time_limit, 1);
        let (mut outcome, mut denials) = task.session.wait_for_outcome(sent, task.time_limit).await;
        while task.report_to_breaker(&outcome, &run)
            && let Some(call) = &retry_copy
            && let Some((sent, next_run)) = task.retry(call, attempts, deadline).await
        {
            (run, attempts) = (next_run, attempts + 1);
            (outcome, denials) =
                task.session.wait_for_outcome(sent, deadline.saturating_duration_since(Instant::now())).await;
        }
        if let (Outcome::Answer(_), Some(run)) = (&outcome, task.gate.runs.get(&run))
            && !run.check_disk_or_end().await
        {
            outcome =
                Outcome::lost(&format!("the server's Run was ended, because {}", EndCause::StateDiskFull));
        }
        task.record_outcome(attempt.key_lock.take(), permit, &mut outcome, &denials, &run).await;
        Ok(task.result(outcome, denials, attempts))
    }
}

impl ToolCallTask {
    fn result(&self, outcome: Outcome, denials: Denials, attempts: u32) -> ToolResult {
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
    fn describe_operation(&self, call: &ToolCall, options: &RequestOptions) -> Result<Operation> {
        let (config, launch) = (self.gate.config.get(), self.session.launch());
        let entry = config.mcp.get(&launch.name).filter(|entry| entry.exposes(&call.tool));
        let side_effect = entry.ok_or_else(|| launch.no_such_tool(&call.tool))?.side_effect(&call.tool);
        Ok(Operation {
            run_or_session_id: self.session.id().into(),
            server: launch.name.clone(),
            tool: Some(call.tool.clone()),
            side_effect,
            fingerprint: options.fingerprint,
            hidden_inputs_hash: variables_digest(launch),
            // A read-only tool is really called even in a dry run.
            dry_run: options.dry_run && side_effect != SideEffect::ReadOnly,
            ..Operation::new(Action::CallTool, &launch.spec.tenant, &launch.spec.profile)
        })
    }

    /// Starts the server if necessary, and validates the call. A failed start counts against the breaker.
    async fn prepare(&self, call: &ToolCall) -> Result<PreparedCall, NotSent> {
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
        prepared
    }

    /// Stores the call's key, if it has one, and sends the call. The key is released if the call is not sent.
    async fn claim_and_send(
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

    /// Reports the outcome to the circuit breaker. Returns whether the outcome is a transient failure, which
    /// is the case only if the server died.
    fn report_to_breaker(&self, outcome: &Outcome, run: &RunId) -> bool {
        let dead_run = self.session.instance_has_ended(run).then(|| run.clone());
        let is_transient = matches!(outcome, Outcome::Lost(_)) && dead_run.is_some();
        match outcome {
            Outcome::Answer(_) => self.with_breaker(CircuitBreaker::record_success),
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
    async fn retry(&self, call: &ToolCall, attempts: u32, deadline: Instant) -> Option<(SentRequest, RunId)> {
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
    async fn record_outcome(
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

    fn with_breaker<T>(&self, act: impl FnOnce(&mut CircuitBreaker) -> T) -> T {
        let launch = self.session.launch();
        self.gate.circuit_breakers.with(&launch.spec.tenant, &launch.name, act)
    }
}

fn canonical_json(text: &str) -> String {
    Some(text)
        .filter(|text| text.len() <= MAX_CANONICAL_BYTES)
        .and_then(json::canonical)
        .unwrap_or_else(|| text.into())
}
