//! Applies marks and argument filters to a relayed client's requests other than tool calls. Reading a
//! resource or getting a prompt brings data to the model and takes data to the server, just as a tool does.
//! So the policy sees such a request as a call of a tool that is named after its method, such as
//! `files/resources/read`.

use std::sync::Arc;

use super::operation::Operation;
use super::server_rules::variables_digest;
use super::tool_calls::canonical_json;
use super::{Gate, RequestContext, run_cpu_bound};
use sandboxd_mcp::{Message, RequestKind, Session};
use sandboxd_model::{Action, AuditEntry, Digest, Marks, Result, SideEffect, clip};

impl Gate {
    /// Whether the session's entry has filters or marks that concern a request with this method.
    pub(super) fn must_check_request(&self, session: &Session, method: &str) -> bool {
        let entry = session.filter().entry();
        let checks_input = entry.filters.has_marks() || !entry.filters.arguments(Some(method)).is_empty();
        match RequestKind::of(method) {
            RequestKind::Connection => method.starts_with("resources/") && !entry.filters.results.is_empty(),
            _ => checks_input || !entry.filters.results.is_empty(),
        }
    }

    /// Returns the request to send, and the audit entry that its answer belongs to.
    pub(super) async fn check_server_request(
        self: &Arc<Self>,
        context: &RequestContext,
        session: &Session,
        request: Message,
    ) -> Result<(Message, AuditEntry)> {
        let (launch, method, kind) =
            (session.launch(), request.method.clone(), RequestKind::of(&request.method));
        let fingerprint = run_cpu_bound(request.size(), || {
            Digest::sha256_parts(&[method.as_bytes(), params(&request).as_bytes()])
        });
        context.update_audit_entry(|entry| {
            (entry.tenant, entry.arguments) = (launch.spec.tenant.clone(), Some(fingerprint));
            entry.target = format!("{}/{}", launch.name, clip(&method, 128));
        });
        if kind == RequestKind::Connection {
            return Ok((request, context.audit_entry("")));
        }
        let (redacted, mut filtered) =
            session.filter().check_request(&method, &request, || context.audit_entry(""))?;
        let request = redacted.unwrap_or(request);
        context.update_audit_entry(|entry| entry.detail.extend(filtered.details.take()));
        let marks = match kind {
            RequestKind::Unmarked => Marks::new(),
            _ => session.filter().entry().filters.marks(&method).clone(),
        };
        if marks.is_empty() && filtered.to_approve.is_none() {
            return Ok((request, context.audit_entry("")));
        }
        let (step_marks, reservation) =
            self.steps.reserve(&context.audit_entry(""), &launch.subject, &marks)?;
        let operation = Operation {
            run_or_session_id: session.id().into(),
            server: launch.name.clone(),
            tool: Some(method),
            side_effect: if kind == RequestKind::Other {
                SideEffect::NonIdempotentWrite
            } else {
                SideEffect::ReadOnly
            },
            fingerprint,
            hidden_inputs_hash: variables_digest(launch),
            marks,
            step_marks,
            filter_matches: filtered.to_approve,
            shown_arguments: filtered.shown,
            ..Operation::new(Action::CallTool, &launch.spec.tenant, &launch.spec.profile)
        };
        let arguments = || run_cpu_bound(request.size(), || params(&request));
        let authorized = self.admission.authorize(context, operation, arguments)?;
        let mut permit = self.admission.admit(context, authorized, async {}).await?;
        if let Some(reservation) = reservation {
            (permit, ()) = permit.roll_back_on_error(reservation.confirm().await).await?;
        }
        permit.finish_with(|entry| entry.with_outcome("allowed"));
        Ok((request, context.audit_entry("started")))
    }
}

/// Returns the request's parameters without `_meta`, which differs between a request and its repeat.
fn params(request: &Message) -> String {
    let body = request.body();
    let members =
        serde_json::from_str::<std::collections::BTreeMap<String, &serde_json::value::RawValue>>(body);
    let without_meta = members.and_then(|mut members| {
        members.remove("_meta");
        serde_json::to_string(&members)
    });
    canonical_json(without_meta.as_deref().unwrap_or(body))
}
