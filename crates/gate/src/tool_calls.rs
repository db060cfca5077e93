//! Takes an MCP tool call through the gate, sends it to the server, retries it where that is safe, and
//! records its outcome. A call comes either from the typed RPC in `api/src/mcp.rs` or from a relayed session,
//! via `relay_gate`. `task` has the steps of a new call, and `repeats` answers a call that has already run.

mod repeats;
mod task;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use self::task::ToolCallTask;
use super::admission::Permit;
use super::circuit_breaker::CircuitBreaker;
use super::keys::{KeyLock, RequestOptions};
use super::operation::Operation;
use super::pipeline::{Attempt, Request, Work};
use super::steps::Reservation;
use super::{Gate, RequestContext, run_cpu_bound};
use sandboxd_mcp::{NotSent, Outcome, PreparedCall, Session, ToolCall, json};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::{
    Action, AuditEntry, Denials, Digest, EndCause, Error, KeyRecord, Result, SideEffect, clip, variant_name,
};

/// The `_meta` field that holds a call's idempotency key.
pub const META_KEY: &str = "sandboxd/idempotency-key";
/// Tells the server who the caller is. Only sandboxd sets it, and it overwrites a value from the client.
const META_CALLER: &str = "sandboxd/caller";
/// Arguments up to this size are converted to canonical JSON before they are hashed. Larger arguments are
/// hashed exactly as they were written.
const MAX_CANONICAL_BYTES: usize = 1 << 20;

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
    /// Separates the stored records of a call's round trips. It is empty for the first round trip,
    /// unless the call is relayed for a subject.
    discriminator: Vec<u8>,
    queue_permit: Option<OwnedSemaphorePermit>,
    order_guard: Option<oneshot::Sender<()>>,
}

struct ValidatedToolCall {
    call: ToolCall,
    side_effect: SideEffect,
    /// The marks that the call adds to its step once it is admitted.
    marks: Option<Reservation>,
    task: ToolCallTask,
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
        match self.handle_tool_call(context, session, ToolRequest { call, ..request }, None).await? {
            ToolResult { outcome: Outcome::Withheld(error), .. } => Err(error),
            result => Ok(result),
        }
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
        let mut discriminator =
            if call.follow_up_input() == ["", ""] { Vec::new() } else { follow_up_hash.0.to_vec() };
        if let Ok(session) = &session {
            // Two users of one gateway may choose the same key.
            let subject = &session.launch().subject;
            if order_guard.is_some() && !subject.is_empty() {
                discriminator.extend(Digest::sha256(subject).0.into_iter().chain(*b"subject"));
            }
            if let Some(result) = self.release_held_call(context, session, &call.tool, &options).await? {
                return Ok(result);
            }
        }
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
        let session = self.session.as_deref().ok();
        gate.replay_tool_call(context, session, &self.call.tool, key_lock, stored).await.map(Some)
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
        let mut operation = task.describe_operation(&call, &attempt.options)?;
        let ToolCallTask { gate, context, session, .. } = &task;
        // The filters come first, so that the policy and the schema judge the arguments that the server gets.
        let entry = || AuditEntry { arguments: Some(attempt.options.fingerprint), ..context.audit_entry("") };
        let (call, filtered) = session.filter().check_call(call, entry)?;
        context.update_audit_entry(|entry| entry.detail.extend(filtered.details));
        (operation.filter_matches, operation.shown_arguments) = (filtered.to_approve, filtered.shown);
        let mut marks = None;
        if !operation.marks.is_empty() || gate.config.get().policy.as_ref().is_some_and(|it| it.reads_marks) {
            (operation.step_marks, marks) =
                gate.steps.reserve(&context.audit_entry(""), &session.launch().subject, &operation.marks)?;
        }
        Ok((ValidatedToolCall { call, side_effect: operation.side_effect, marks, task }, operation))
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
        let ValidatedToolCall { mut call, side_effect, marks, task } = self;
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
        Ok((ValidatedToolCall { call, side_effect, marks, task }, prepared))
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
        let ValidatedToolCall { call, side_effect, marks, mut task } = self;
        let retry_copy = (side_effect != SideEffect::NonIdempotentWrite).then(|| call.clone());
        let mut run = prepared.run_id();
        let send = async {
            if let Some(marks) = marks {
                marks.confirm().await?;
            }
            task.claim_and_send(attempt.key_lock.as_ref(), prepared, call).await
        };
        let (permit, sent) = permit.roll_back_on_error(send.await).await?;
        tracing::debug!(%run, "sent the tool call to its server");
        task.with_breaker(CircuitBreaker::count_call);
        (task.order_guard, task.queue_permit) =
            (None, task.queue_permit.take().filter(|_| retry_copy.is_some()));
        let (deadline, mut attempts) = (Instant::now() + task.time_limit, 1);
        let (mut outcome, mut denials) = task.wait(sent, &permit, task.time_limit).await;
        if let Outcome::NotRun(error) = outcome {
            // The caller must be able to repeat the call with the same key and approval, such as after a
            // login.
            let error = permit.roll_back_refused(error).await;
            if let Some(key_lock) = &attempt.key_lock {
                task.gate.store.release_key(&key_lock.key).await.map_err(Error::from)?;
            }
            return Err(error.into());
        }
        while task.report_to_breaker(&outcome, &run)
            && let Some(call) = &retry_copy
            && let Some((sent, next_run)) = task.retry(call, attempts, deadline).await
        {
            (run, attempts) = (next_run, attempts + 1);
            (outcome, denials) =
                task.wait(sent, &permit, deadline.saturating_duration_since(Instant::now())).await;
            if let Outcome::NotRun(error) = &outcome {
                outcome = Outcome::lost(&format!("its answer was lost, and then {}", error.message));
            }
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

pub(super) fn canonical_json(text: &str) -> String {
    Some(text)
        .filter(|text| text.len() <= MAX_CANONICAL_BYTES)
        .and_then(json::canonical)
        .unwrap_or_else(|| text.into())
}
