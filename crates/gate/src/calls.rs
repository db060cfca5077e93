//! The gate's handlers for calls: starting a command in a Run, and finding, listing and canceling calls.
//! `api/src/calls.rs` calls them, and they start commands through [`Call`].

use std::mem::take;
use std::sync::Arc;

use async_trait::async_trait;

use super::admission::Permit;
use super::call_rules::{self, CallRequest};
use super::keys::{KeyLock, RequestOptions, key_reused_error};
use super::operation::{Operation, command_arguments};
use super::pipeline::{Attempt, Request, Work};
use super::runs::refuse_if_sealed;
use super::{Gate, Paging, RequestContext, run_cpu_bound};
use sandboxd_model::{
    Action, CallMode, CallRecord, CallSpec, Digest, Error, Excerpt, KeyRecord, KeyedWork, Page, Reason,
    Result, RunId, clip, variant_name,
};
use sandboxd_run::{Call, Run};

/// The outcome of [`Gate::start_call`].
pub enum Started {
    New(Arc<Call>),
    /// The call that an earlier request with the same idempotency key started. It may still be running.
    Replay(Arc<Call>),
    DryRun(Box<CallRecord>),
}

struct UnvalidatedCall {
    /// The Run's id, its name or a prefix of its id, as the caller wrote it.
    run_id: String,
    encoded_command: Vec<u8>,
    request: CallRequest,
    mode: CallMode,
}

struct ValidatedCall {
    run: Arc<Run>,
    spec: CallSpec,
}

/// Hashes a command together with the text that identifies its Run. Fingerprints are stored with keys and
/// approvals, so the hashed bytes must never change.
pub fn command_fingerprint(run_id: &str, encoded_command: &[u8]) -> Digest {
    Digest::sha256_parts(&[b"exec", run_id.as_bytes(), encoded_command])
}

impl UnvalidatedCall {
    /// Returns the request's fingerprint, computed with the Run's full `id`. Returns `None` if the request
    /// already used that id.
    ///
    /// A request that uses a name or a prefix has two fingerprints. Its idempotency key uses the text as it
    /// was sent, so a repeat gets the first result even if the name now means another Run. The policy,
    /// approvals and the audit log use the full id, so they see the same command however the Run was named.
    fn fingerprint_with(&self, id: &RunId) -> Option<Digest> {
        let hash = || command_fingerprint(id.as_str(), &self.encoded_command);
        (id.as_str() != self.run_id).then(|| run_cpu_bound(self.encoded_command.len(), hash))
    }
}

#[async_trait]
impl Request for UnvalidatedCall {
    type Work = ValidatedCall;

    async fn replay(
        &mut self,
        gate: &Gate,
        context: &RequestContext,
        key_lock: &KeyLock,
        stored: KeyRecord,
    ) -> Result<Option<Started>> {
        let Some(call) = gate.original_call(key_lock, stored).await? else { return Ok(None) };
        let id = call.record().run_id;
        let fingerprint = self.fingerprint_with(&id);
        context.update_audit_entry(|entry| {
            (entry.run, entry.arguments) = (id.to_string(), fingerprint.or(entry.arguments))
        });
        gate.record_replay(context, &call.id());
        Ok(Some(Started::Replay(call)))
    }

    async fn validate(self, attempt: &Attempt) -> Result<(ValidatedCall, Operation)> {
        let Attempt { gate, context, options, .. } = attempt;
        let run = gate.find_live_run(context, &self.run_id).await?;
        let fingerprint = self.fingerprint_with(&run.id).unwrap_or(options.fingerprint);
        let mut spec = call_rules::validate(self.request, self.mode, context, &run.spec)?;
        let workdir = take(&mut spec.command.workdir);
        spec.command.workdir = run.expand_home("command.workdir", workdir, &spec.command.user).await?;
        let operation = Operation {
            fingerprint,
            allow_setuid: run.spec.allow_setuid,
            dry_run: options.dry_run,
            ..Operation::in_run(Action::Exec, &run)
        };
        Ok((ValidatedCall { run, spec }, operation))
    }
}

#[async_trait]
impl Work for ValidatedCall {
    type Output = Started;
    type Error = Error;
    type Resources = ();

    fn arguments(&self) -> String {
        command_arguments(&self.spec, &self.run.spec).to_string()
    }

    async fn check(mut self, _: &Attempt, operation: &Operation) -> Result<(Self, ())> {
        self.spec.allow_setuid = operation.allow_setuid;
        // A command needs no checks of its own. This only updates the Run's CPU account, so that the budget
        // check that follows includes the time that the Run has just used.
        self.run.count_budgeted_cpu();
        Ok((self, ()))
    }

    fn into_dry_run(self) -> Started {
        Started::DryRun(Call::record_without_id(&self.run.id, &self.spec).into())
    }

    async fn execute(self, _: (), attempt: &mut Attempt, permit: Permit) -> Result<Started> {
        let started = Call::start(&self.run, self.spec, attempt.start_token(&permit)).await;
        let (permit, call) = permit.roll_back_on_error(started).await?;
        // The task that follows the call audits its ending.
        permit.hand_over();
        Ok(Started::New(call))
    }
}

impl Gate {
    /// Takes a command through the gate and starts it, unless the request is a repeat or a dry run.
    ///
    /// `encoded_command` is the request's `Command` in protobuf. It is hashed again with the Run's full id if
    /// `run_id` is a name or a prefix.
    pub async fn start_call(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: String,
        encoded_command: Vec<u8>,
        request: CallRequest,
        mode: CallMode,
        options: RequestOptions,
    ) -> Result<Started> {
        context.update_audit_entry(|entry| {
            (entry.action, entry.target) = (
                variant_name(Action::Exec),
                clip(request.command.argv.first().map_or("", |program| program), 200),
            )
        });
        self.perform(context, UnvalidatedCall { run_id, encoded_command, request, mode }, options).await
    }

    /// Returns the call that was started under an idempotency key, or `None` if that call never started.
    async fn original_call(&self, key_lock: &KeyLock, stored: KeyRecord) -> Result<Option<Arc<Call>>> {
        let KeyedWork::Call { record, .. } = &stored.work else { return Err(key_reused_error()) };
        if record.result.is_some() {
            return self.replay_call(stored).map(Some);
        } else if let Some(call) = self.runs.get(&record.run_id).and_then(|run| run.active_call(&record.id)) {
            return Ok(call.reached_agent().await.then_some(call));
        }
        // The call is no longer active, so it has ended or been refused since the key was read. Read the key
        // again to find out which.
        self.store.key(key_lock.key.id).await?.map(|stored| self.replay_call(stored)).transpose()
    }

    /// Rebuilds an ended call from the result and the output that are stored under its key. If no result was
    /// stored, the call counts as lost.
    fn replay_call(&self, KeyRecord { work, output: [stdout, stderr], .. }: KeyRecord) -> Result<Arc<Call>> {
        let KeyedWork::Call { record, cut_positions } = work else { return Err(key_reused_error()) };
        let Some(result) = &record.result else { return Ok(Call::with_lost_result(*record)) };
        let output = [(0, stdout), (1, stderr)].map(|(stream, data)| Excerpt {
            data,
            total: result.usage.output_bytes[stream],
            cut_at: cut_positions[stream],
        });
        Ok(Call::replay(self.runs.get(&record.run_id), *record, output))
    }

    /// Cancels a call. No policy or limit applies, so a caller can always stop what it has started.
    pub async fn cancel_call(
        &self,
        context: &RequestContext,
        run_id: &str,
        call_id: &str,
    ) -> Result<CallRecord> {
        let call = self.get_call(context, run_id, call_id).await?;
        self.rate_limited_audit.add(context.audit_entry("requested").with("of", call.id()));
        call.cancel().await
    }

    /// Finds a running or ended call in a Run that the caller may see.
    pub async fn get_call(&self, context: &RequestContext, run_id: &str, call_id: &str) -> Result<Arc<Call>> {
        let (id, run) = self.find_run(context, run_id).await?.into_parts();
        run.as_deref().map(|run| refuse_if_sealed(context, run)).transpose()?;
        context.stop_auditing_refusals();
        // Look among the active calls first. A call stays active until its result is stored, so in this order
        // a call that ends meanwhile cannot be missed.
        if let Some(call) = run.as_ref().and_then(|run| run.active_call(call_id)) {
            return Ok(call);
        }
        match self.store.call(&id, call_id).await? {
            Some(record) if record.result.is_some() => Ok(Call::from_record(run, record)),
            _ => Err(Error::for_field(
                Reason::CallNotFound,
                "call_id",
                format!("Run {id} has no call \"{}\"", clip(call_id, 80)),
            )),
        }
    }

    pub async fn list_calls(
        &self,
        context: &RequestContext,
        run_id: &str,
        paging: Paging,
        running_only: bool,
    ) -> Result<Page<CallRecord>> {
        let (id, run) = self.find_run(context, run_id).await?.into_parts();
        // The active calls are read before the store. Any result that a client has already seen is then in
        // one or the other.
        let active = run.map(|run| run.active_calls()).unwrap_or_default();
        let mut page = self.store.list_calls(&id, running_only, paging.position()?, paging.size()?).await?;
        for record in page.items.iter_mut().filter(|record| record.result.is_none()) {
            record.result = active.get(&record.id).and_then(|call| call.record().result);
        }
        page.items.retain(|record| !running_only || record.result.is_none());
        Ok(page)
    }
}
