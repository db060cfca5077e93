//! Filters what a client sends to a server: the parameters of its requests, and its answers to the server's
//! requests.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::json;
use serde_json::value::RawValue;

use super::results::REDACTED_ARGUMENTS;
use super::{FilterMatches, SessionFilter, run_cpu_bound, with_action};
use crate::log::SessionLog;
use crate::methods;
use crate::tool_call::ToolCall;
use sandboxd_filters::{Counts, describe, scan_json};
use sandboxd_model::FilterAction::{Ask, Block, Redact};
use sandboxd_model::{AuditEntry, Filter, FilterActions, Result};
use sandboxd_parsers::jsonrpc::{Message, SUBSCRIBE, UNSUBSCRIBE, code, json};

/// The parameters that hold no input from a model: the client's own data, and what it got from the server.
const UNFILTERED: [&str; 7] = ["_meta", "name", "ref", "requestState", "cursor", "task", "taskId"];

/// What the filters have made of a request that none of them blocks.
#[derive(Default)]
pub struct FilteredArguments {
    /// The details to add to the request's audit entry, from which its answer gets a notice.
    pub details: Option<(String, serde_json::Value)>,
    /// The matches that need an approval.
    pub to_approve: Option<FilterMatches>,
    /// If any filter has matched, this is the JSON to show an approver. It has no credentials.
    pub shown: Option<String>,
}

/// How the gate treats a client's request that is not a tool call.
#[derive(Clone, Copy, PartialEq)]
pub enum RequestKind {
    /// Clients send it by themselves to connect, so neither marks nor argument filters apply.
    Connection,
    /// It passes the argument filters, but brings a model nothing that a marked request has not asked for.
    Unmarked,
    Read,
    Other,
}

impl RequestKind {
    pub fn of(method: &str) -> Self {
        match method {
            _ if !methods::counts_as_use(method) => Self::Connection,
            SUBSCRIBE | UNSUBSCRIBE | "completion/complete" => Self::Unmarked,
            "tasks/get" | "tasks/result" | "tasks/list" | "tasks/cancel" => Self::Unmarked,
            _ if methods::may_leave_state(method) => Self::Other,
            _ => Self::Read,
        }
    }
}

/// The matches in the members of a message's body.
#[derive(Default)]
struct Scan {
    counts: Counts,
    /// Whether the message cannot be redacted safely.
    must_block: bool,
    /// The body with its credentials redacted, if it has any.
    without_credentials: Option<String>,
}

impl SessionFilter {
    /// Filters a tool call. `entry` returns its audit entry.
    pub fn check_call(
        &self,
        call: ToolCall,
        entry: impl Fn() -> AuditEntry,
    ) -> Result<(ToolCall, FilteredArguments)> {
        if self.entry().filters.arguments(Some(&call.tool)).is_empty() {
            return Ok((call, FilteredArguments::default()));
        }
        let (redacted, filtered) = self.check_request(&call.tool, &call.message, entry)?;
        Ok((redacted.map_or(Ok(call), ToolCall::read)?, filtered))
    }

    /// Filters a request with the filters of `tool`. If it redacts anything, it returns the request to send.
    pub fn check_request(
        &self,
        tool: &str,
        request: &Message,
        entry: impl Fn() -> AuditEntry,
    ) -> Result<(Option<Message>, FilteredArguments)> {
        let server = self.entry();
        let filters = server.filters.arguments(Some(tool));
        let Scan { counts, must_block, without_credentials } = scan(request.body(), filters);
        if counts.is_empty() {
            return Ok((None, FilteredArguments::default()));
        }
        let audit = |action, counts: &Counts| self.audit(Some(&entry()), "arguments", action, counts);
        let [to_redact, to_approve, to_block] =
            [Redact, Ask, Block].map(|it| with_action(&counts, filters, it));
        if must_block || !to_block.is_empty() {
            let counts = if to_block.is_empty() { counts } else { to_block };
            audit(Block, &counts);
            return Err(FilterMatches::new(&counts).blocked(|found| {
                format!(
                    "A content filter blocked the request, whose arguments have {found}. Nothing was done."
                )
            }));
        }
        let mut filtered = FilteredArguments::default();
        if !to_approve.is_empty() {
            audit(Ask, &to_approve);
            filtered.to_approve = Some(FilterMatches::new(&to_approve));
        }
        // The approver must not see a credential, even if the entry does not filter them.
        let shown = scan(request.body(), &[(Filter::Credentials, Redact)].into());
        let shown = if shown.must_block {
            "{}"
        } else {
            shown.without_credentials.as_deref().unwrap_or(request.body())
        };
        filtered.shown = Some(shown_to_approver(shown));
        let redacted = without_credentials.filter(|_| !to_redact.is_empty());
        if redacted.is_some() {
            audit(Redact, &to_redact);
            filtered.details = Some((REDACTED_ARGUMENTS.into(), json!(to_redact)));
        }
        Ok((redacted.map(|body| request.replace(request.body(), &body)), filtered))
    }

    /// Filters the client's answer to a request of the server, and returns the line for the server. The
    /// server is waiting, so such an answer cannot be held, and a filter that asks blocks it.
    pub(crate) fn check_client_answer(&self, answer: Message, log: &SessionLog) -> Bytes {
        let server = self.entry();
        let filters = server.filters.arguments(None);
        let Scan { counts, must_block, without_credentials } =
            scan_members(answer.body(), filters, &["_meta"]);
        if counts.is_empty() {
            return answer.into_line();
        }
        let redacted =
            without_credentials.filter(|_| !must_block && with_action(&counts, filters, Redact) == counts);
        let (action, verb) = if redacted.is_some() { (Redact, "redacted") } else { (Block, "blocked") };
        self.audit(None, "client_answer", action, &counts);
        let text = format!("a content filter {verb} the client's answer, which has {}", describe(&counts));
        log.note(&text);
        match redacted {
            Some(body) => answer.replace(answer.body(), &body).into_line(),
            None => Message::error(answer.id(), json!({"code": code::INTERNAL_ERROR, "message": text})),
        }
    }
}

fn scan(params: &str, filters: &FilterActions) -> Scan {
    scan_members(params, filters, &UNFILTERED)
}

/// Scans the members of `body` that are not in `skipped`. A body that is not an object is scanned whole.
fn scan_members(body: &str, filters: &FilterActions, skipped: &[&str]) -> Scan {
    if filters.is_empty() {
        return Scan::default();
    }
    run_cpu_bound(body.len(), || {
        let mut parts =
            members(body, skipped).map_or(vec![body], |it| it.values().map(|raw| raw.get()).collect());
        parts.sort_by_key(|part| std::cmp::Reverse(json::range_of(part, body).start));
        let mut scan = Scan::default();
        for part in parts {
            let findings = scan_json(part, filters);
            let counts = findings.counts();
            scan.must_block |= findings.is_incomplete();
            if counts.contains_key(&Filter::Credentials) {
                let redacted = findings.redact(part, |filter| filter == Filter::Credentials);
                let whole = scan.without_credentials.get_or_insert_with(|| body.into());
                whole.replace_range(json::range_of(part, body), &redacted);
            }
            counts.into_iter().for_each(|(filter, count)| *scan.counts.entry(filter).or_default() += count);
        }
        scan.must_block |=
            scan.without_credentials.as_ref().is_some_and(|it| json::check_structure(it).is_err());
        scan
    })
}

/// Returns `None` unless `body` is an object with few members, so that an edit of each stays cheap.
fn members<'a>(body: &'a str, skipped: &[&str]) -> Option<BTreeMap<String, &'a RawValue>> {
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(body).ok()?;
    members.retain(|name, _| !skipped.contains(&&name[..]));
    Some(members).filter(|members| members.len() <= 16)
}

/// Returns a tool's arguments if they are the request's only input, and otherwise all of its input by name.
fn shown_to_approver(params: &str) -> String {
    match members(params, &UNFILTERED) {
        Some(members) if members.len() == 1 && members.contains_key("arguments") => {
            members["arguments"].get().into()
        }
        Some(members) => serde_json::to_string(&members).unwrap_or_default(),
        None => params.into(),
    }
}
