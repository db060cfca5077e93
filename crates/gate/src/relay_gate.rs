//! Connects a relayed MCP session to the gate. The relay passes each tool call here, and it becomes a
//! separate request for `tool_calls`. The options that an RPC has in fields and headers come from the call's
//! `_meta`.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::oneshot;

use super::tool_calls::{META_KEY, ToolRequest};
use super::{Gate, RequestContext, RequestMetadata};
use sandboxd_mcp::{Message, NotSent, Outcome, Session, ToolCall, ToolCallGate, json};
use sandboxd_model::{Action, AuditEntry, Error, Result, variant_name};

// The names of the `_meta` fields that only a relayed call has.
const META_DRY_RUN: &str = "sandboxd/dry-run";
const META_STEP: &str = "sandboxd/step";
const META_TRACEPARENT: &str = "traceparent";

/// The gate as one relayed session uses it.
pub struct RelayGate {
    pub gate: Arc<Gate>,
    /// The request that opened the session.
    pub session_context: RequestContext,
}

impl RelayGate {
    /// Identifies the caller again for one request. `labels` are the JSON of its step and its traceparent.
    fn request_context(&self, labels: [Option<&str>; 2]) -> Result<RequestContext> {
        let [step, traceparent] = labels.map(|text| text.and_then(json::string));
        let session_entry = self.session_context.audit_entry("");
        let (credentials, step) = (self.session_context.credentials(), step.unwrap_or(session_entry.step));
        let context = self.gate.authenticate(RequestMetadata {
            credentials,
            action: variant_name(Action::CallTool),
            step,
            traceparent: traceparent.unwrap_or_default(),
            routing: self.session_context.routing().clone(),
        })?;
        context.update_audit_entry(|entry| {
            entry.session = session_entry.session;
            entry.detail.extend(session_entry.detail.into_iter().filter(|(name, _)| name == "subject"));
            if entry.trace.is_empty() {
                entry.trace = session_entry.trace;
            }
        });
        Ok(context)
    }
}

#[async_trait]
impl ToolCallGate for RelayGate {
    fn check_may_restart(&self) -> Result<()> {
        self.gate.identify_again(&self.session_context).map(drop)
    }

    async fn call_tool(
        &self,
        session: Arc<Session>,
        call: Result<ToolCall>,
        order_guard: oneshot::Sender<()>,
    ) -> Result<Outcome, NotSent> {
        let labels = call
            .as_ref()
            .ok()
            .and_then(|call| call.meta([META_STEP, META_TRACEPARENT]).ok())
            .unwrap_or_default();
        let context = self.request_context(labels)?;
        let handle = async {
            self.gate.handle_tool_call(&context, Ok(session), tool_request(call?)?, Some(order_guard)).await
        };
        handle.await.map(|result| result.outcome).inspect_err(|not_sent| {
            let error = Error::from(not_sent.clone());
            self.gate.record_refusal(&context, &error);
        })
    }

    async fn check_request(
        &self,
        session: &Session,
        request: Message,
    ) -> Result<(Message, Option<AuditEntry>)> {
        if !self.gate.must_check_request(session, &request.method) {
            return Ok((request, None));
        }
        let labels =
            request.get("_meta").and_then(|meta| json::members(meta, [META_STEP, META_TRACEPARENT]).ok());
        let context = self.request_context(labels.unwrap_or_default())?;
        let checked = self.gate.check_server_request(&context, session, request).await;
        let (request, entry) = checked.inspect_err(|error| self.gate.record_refusal(&context, error))?;
        Ok((request, Some(entry)))
    }

    fn audit_resumed_call(&self, start: AuditEntry, outcome: &Outcome) {
        let (name, result) = outcome.audit_summary();
        self.gate.audit.enqueue(AuditEntry { result, ..start }.with_outcome(name));
    }
}

/// Reads the call's options from its `_meta`. A malformed value is refused. Otherwise the call would really
/// be made, while its client believes that it has an idempotency key or is a dry run.
fn tool_request(call: ToolCall) -> Result<ToolRequest> {
    let [key, dry_run] = call.meta([META_KEY, META_DRY_RUN])?;
    let key = key
        .map_or(Some(String::new()), json::string)
        .ok_or_else(|| Error::invalid(META_KEY, "it must be a string"))?;
    let dry_run = dry_run
        .unwrap_or("false")
        .parse()
        .map_err(|_| Error::invalid(META_DRY_RUN, "it must be true or false"))?;
    Ok(ToolRequest { call, timeout: None, key, key_ttl: None, dry_run })
}
