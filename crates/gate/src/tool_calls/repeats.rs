//! Answers a tool call that has already run: from what is stored under its idempotency key, or with a result
//! that a content filter has held. Either answer passes the current filters, and marks the caller's step.

use crate::keys::{KeyLock, RequestOptions, key_reused_error};
use crate::server_rules::variables_digest;
use crate::{Gate, RequestContext, ToolResult};
use sandboxd_mcp::{AnswerSource, CALL_TOOL, Outcome, Session, SessionFilter};
use sandboxd_model::{
    AuditEntry, Denials, KeyRecord, KeyedWork, Result, SideEffect, StoredToolEnding, ToolRecord,
};

impl Gate {
    /// Answers the repeat of a call with a key. `session` is `None` if the call names one that has ended.
    pub(super) async fn replay_tool_call(
        &self,
        context: &RequestContext,
        session: Option<&Session>,
        tool: &str,
        key_lock: &KeyLock,
        stored: KeyRecord,
    ) -> Result<ToolResult> {
        let KeyRecord { work: KeyedWork::Tool(original), output: [answer, _], .. } = stored else {
            return Err(key_reused_error());
        };
        if session.map(Session::launch).is_some_and(|launch| {
            launch.name != original.server || variables_digest(launch) != original.variables
        }) {
            return Err(key_reused_error());
        }
        self.record_replay(context, &original.id);
        let answer = key_lock.guard.clone().filter(|answer| !answer.is_empty()).unwrap_or(answer);
        let mut outcome = Outcome::from_stored(original.ending.clone(), answer);

        let own_filter =
            SessionFilter::without_session(self.config.clone(), self.held_results.clone(), &original.server);
        if let Some(filter) = session.map(Session::filter).or(own_filter.as_ref()) {
            let entry = context.audit_entry("");
            let source = if let Some(released) = self.release(filter, &entry).await? {
                outcome = released;
                self.store_released(key_lock, &original, &outcome, session.map_or("", Session::id)).await;
                AnswerSource::Approved
            } else if matches!(original.ending, StoredToolEnding::Released { .. }) {
                AnswerSource::Approved
            } else {
                AnswerSource::Stored
            };
            let subject = session.map_or("", |session| &session.launch().subject);
            outcome = self.deliver_again(filter, &entry, subject, tool, outcome, source).await?;
        }
        let ToolRecord { server, denials, .. } = original;
        Ok(ToolResult { server, outcome, denials, attempts: 0, is_replayed: true })
    }

    /// Answers a call whose result is held, unless its key will. Returns `None` if the call must go on.
    pub(super) async fn release_held_call(
        &self,
        context: &RequestContext,
        session: &Session,
        tool: &str,
        options: &RequestOptions,
    ) -> Result<Option<ToolResult>> {
        if !self.held_results.holds_any() {
            return Ok(None);
        }
        let (filter, launch) = (session.filter(), session.launch());
        // A dry run ignores what is stored under its key, and really calls only a read-only tool.
        let is_real_call = match options.dry_run {
            true => filter.entry().side_effect(tool) == SideEffect::ReadOnly,
            false => options.key.is_empty(),
        };
        if !is_real_call || !filter.entry().exposes(tool) {
            return Ok(None);
        }
        let mut entry = AuditEntry { arguments: Some(options.fingerprint), ..context.audit_entry("") };
        if !options.key.is_empty() {
            entry = entry.with("key", options.key.clone());
        }
        let Some(outcome) = self.release(filter, &entry).await? else { return Ok(None) };
        let outcome = self
            .deliver_again(filter, &entry, &launch.subject, tool, outcome, AnswerSource::Approved)
            .await?;
        let server = launch.name.clone();
        Ok(Some(ToolResult { server, outcome, denials: Denials::default(), attempts: 0, is_replayed: true }))
    }

    async fn release(&self, filter: &SessionFilter, repeat: &AuditEntry) -> Result<Option<Outcome>> {
        if !self.held_results.holds_any() {
            return Ok(None);
        }
        Ok(self.held_results.release(filter.request_id(repeat), repeat).await?.map(Outcome::answered))
    }

    /// Stores an approved answer under its key, so that further repeats need no approval.
    async fn store_released(
        &self,
        key_lock: &KeyLock,
        original: &ToolRecord,
        outcome: &Outcome,
        session_id: &str,
    ) {
        let is_error = matches!(outcome, Outcome::Answer(answer) if answer.is_error());
        let record = ToolRecord { ending: StoredToolEnding::Released { is_error }, ..original.clone() };
        let answer = outcome.to_stored().1;
        if let Err(error) = self.store.complete_tool_key(&key_lock.key, &record, &answer, session_id).await {
            tracing::error!(session = session_id, "cannot store a tool's approved answer: {error:#}");
        }
    }

    /// The repeat may be in another step than the call was, and that step now gets the same content.
    async fn deliver_again(
        &self,
        filter: &SessionFilter,
        repeat: &AuditEntry,
        subject: &str,
        tool: &str,
        outcome: Outcome,
        source: AnswerSource,
    ) -> Result<Outcome> {
        if let (_, Some(marks)) = self.steps.reserve(repeat, subject, filter.entry().filters.marks(tool))? {
            marks.confirm().await?;
        }
        Ok(filter.check_outcome(CALL_TOOL, Some(repeat), outcome, source).await)
    }
}
