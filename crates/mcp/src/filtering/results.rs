//! Filters everything that a server sends.
//!
//! Only an answer can be held, and only an answer or a request can be blocked. Elsewhere every match is
//! redacted, whatever its filter's action: in a notification, in the log, in sandboxd's own errors, and in
//! the server's description of itself, without which a client could not connect.

use serde_json::json;

use super::notice::Notice;
use super::{FilterMatches, HeldAnswer, SessionFilter, output_schemas, run_cpu_bound, with_action};
use crate::outcome::{Answer, NotSent, Outcome};
use sandboxd_config::McpFilters;
use sandboxd_filters::{Counts, Findings, cut_text, scan_json, scan_message, scan_text};
use sandboxd_model::FilterAction::{Ask, Block, Redact};
use sandboxd_model::{AuditEntry, Digest, Error, Filter, FilterAction, FilterActions, Result};
use sandboxd_parsers::jsonrpc::{
    CALL_TOOL, DISCOVER, INITIALIZE, LIST_PROMPTS, LIST_TOOLS, Message, code, json,
};

/// How much of a held answer an approver sees.
const MAX_SHOWN_BYTES: usize = 100 << 10;
/// The detail of a call's audit entry that counts what was redacted in its arguments.
pub const REDACTED_ARGUMENTS: &str = "redacted_arguments";

/// Where an answer comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum AnswerSource {
    Server,
    /// It was stored under an idempotency key, perhaps before a filter was turned on.
    Stored,
    /// A person has approved it, so the filters that ask do not apply again.
    Approved,
}

/// A message after the filters that redact.
struct Filtered {
    message: Message,
    /// The matches of the filters that ask.
    to_approve: Counts,
}

impl SessionFilter {
    /// Filters the outcome of a request. `request` is its audit entry, if the gate has seen it.
    pub async fn check_outcome(
        &self,
        method: &str,
        request: Option<&AuditEntry>,
        outcome: Outcome,
        source: AnswerSource,
    ) -> Outcome {
        match outcome {
            Outcome::Answer(Answer { message, order_guard }) => {
                match self.check_answer(method, request, message, source).await {
                    Ok(message) => Outcome::Answer(Answer { message, order_guard }),
                    Err(error) => Outcome::Withheld(error),
                }
            }
            Outcome::TimedOut(why) => Outcome::TimedOut(self.redact_text("error", why)),
            Outcome::Lost(why) => Outcome::Lost(self.redact_text("error", why)),
            Outcome::NotRun(error) => {
                Outcome::NotRun(Error { message: self.redact_text("error", error.message), ..error })
            }
            Outcome::Canceled | Outcome::DryRun | Outcome::NotKept { .. } | Outcome::Withheld(_) => outcome,
        }
    }

    async fn check_answer(
        &self,
        method: &str,
        request: Option<&AuditEntry>,
        message: Message,
        source: AnswerSource,
    ) -> Result<Message> {
        let entry = self.entry();
        let redacted_arguments = request.and_then(|entry| entry.detail.get(REDACTED_ARGUMENTS));
        if self.is_off || (entry.filters.results.is_empty() && redacted_arguments.is_none()) {
            return Ok(message);
        }
        let may_redact =
            entry.filters.results.iter().any(|(filter, own)| *own == Redact && *filter != Filter::Oversize);
        let message = match method == LIST_TOOLS && may_redact {
            true => run_cpu_bound(message.size(), || output_schemas::loosen(message)),
            false => message,
        };
        let is_definition = [INITIALIZE, DISCOVER, LIST_TOOLS, LIST_PROMPTS].contains(&method);
        let filters = remap(&entry.filters, |filter, action| match action {
            _ if is_definition => Some(Redact).filter(|_| filter != Filter::Oversize),
            Ask if source == AnswerSource::Approved => None,
            _ => Some(action),
        });
        let redacted_arguments =
            redacted_arguments.and_then(|counts| serde_json::from_value(counts.clone()).ok());
        let notice =
            Notice { redacted_arguments: redacted_arguments.unwrap_or_default(), ..Notice::default() };
        let has_run = if method == CALL_TOOL { "The call has run, but a" } else { "A" };
        let filtered =
            self.filter_message(request, "result", message, &filters, entry.filters.max_result_bytes, notice);
        let Filtered { message, to_approve } = filtered.map_err(|matches| {
            matches
                .blocked(|found| format!("{has_run} content filter blocked the result, which has {found}."))
        })?;
        if to_approve.is_empty() {
            return Ok(message);
        }
        self.audit(request, "result", Ask, &to_approve);
        // A request that the gate has not seen is known only by its answer.
        let by_answer =
            || AuditEntry { arguments: Some(Digest::sha256(message.body())), ..self.session_entry.clone() };
        let entry = request.cloned().unwrap_or_else(by_answer);
        let held = HeldAnswer {
            request_id: self.request_id(&entry),
            entry,
            shown: run_cpu_bound(message.size(), || shown_to_approver(&message)),
            matches: FilterMatches::new(&to_approve),
            is_read: method != CALL_TOOL || source == AnswerSource::Stored,
            message: message.clone(),
        };
        let released = self.gate.hold(held).await?;
        Box::pin(self.check_answer(method, request, released, AnswerSource::Approved)).await
    }

    /// Filters a notification of the server. Returns `None` if it cannot be made to pass.
    pub(crate) fn check_notification(&self, message: Message) -> Option<Message> {
        self.filter_unrequested("notification", message, |_| Redact).ok()
    }

    /// Filters a request of the server. The error is the JSON-RPC error for the server.
    pub(crate) fn check_server_request(&self, message: Message) -> Result<Message, serde_json::Value> {
        let action = |action| if action == Ask { Block } else { action };
        self.filter_unrequested("server_request", message, action).map_err(|matches| {
            let text = format!(
                "a content filter of sandboxd blocked the request, which has {}",
                matches.description
            );
            json!({"code": code::INVALID_PARAMS, "message": text})
        })
    }

    fn filter_unrequested(
        &self,
        place: &str,
        message: Message,
        action: impl Fn(FilterAction) -> FilterAction,
    ) -> Result<Message, FilterMatches> {
        let Some(entry) = self.entry_with_result_filters() else { return Ok(message) };
        let (filters, max_bytes) =
            (remap(&entry.filters, |_, own| Some(action(own))), entry.filters.max_result_bytes);
        let filter = || self.filter_message(None, place, message, &filters, max_bytes, Notice::default());
        Ok(self.scan_limit.measure(filter)?.message)
    }

    /// Scans a message, and applies the filters that block or redact. The error says why it is blocked.
    fn filter_message(
        &self,
        request: Option<&AuditEntry>,
        place: &str,
        message: Message,
        filters: &FilterActions,
        max_bytes: Option<usize>,
        mut notice: Notice,
    ) -> Result<Filtered, FilterMatches> {
        let block = |counts: &Counts| {
            self.audit(request, place, Block, counts);
            FilterMatches::new(counts)
        };
        run_cpu_bound(message.size(), || {
            let text = message.text();
            let findings = scan_message(text, filters);
            let mut counts = findings.counts();
            if filters.contains_key(&Filter::Oversize) && max_bytes.is_some_and(|max| text.len() > max) {
                counts.insert(Filter::Oversize, 1);
            }
            let [mut to_redact, to_approve, to_block] =
                [Redact, Ask, Block].map(|it| with_action(&counts, filters, it));
            if !to_block.is_empty() || findings.is_incomplete() {
                return Err(block(if to_block.is_empty() { &counts } else { &to_block }));
            } else if to_redact.is_empty() && notice.redacted_arguments.is_empty() {
                return Ok(Filtered { message, to_approve });
            }
            to_redact.remove(&Filter::Oversize);
            notice.redacted = to_redact.clone();
            let is_redacted = |filter: Filter| filters.get(&filter) == Some(&Redact);
            let message = notice.apply(
                findings.redact(text, is_redacted),
                max_bytes.filter(|_| is_redacted(Filter::Oversize)),
            );
            to_redact.extend(notice.cut_from_bytes.map(|_| (Filter::Oversize, 1)));
            let message = message.ok_or_else(|| {
                block(if to_redact.is_empty() { &notice.redacted_arguments } else { &to_redact })
            })?;
            if !to_redact.is_empty() {
                self.audit(request, place, Redact, &to_redact);
            }
            Ok(Filtered { message, to_approve })
        })
    }

    /// Redacts an error of sandboxd, which may quote the server.
    pub fn redact_refusal(&self, not_sent: NotSent) -> NotSent {
        match not_sent {
            NotSent::Refused(error) => {
                Error { message: self.redact_text("error", error.message), ..error }.into()
            }
            NotSent::ListFailed { list, error } => {
                NotSent::ListFailed { list, error: self.redact_json("error", error) }
            }
        }
    }

    pub(crate) fn redact_text(&self, place: &str, text: String) -> String {
        self.redact_with(place, text, scan_text).unwrap_or_else(|| "[REDACTED]".into())
    }

    pub(crate) fn redact_json(&self, place: &str, text: String) -> String {
        self.redact_with(place, text, scan_json).unwrap_or_else(|| "{}".into())
    }

    /// Redacts every match of `scan`. Returns `None` if there are too many.
    fn redact_with(
        &self,
        place: &str,
        text: String,
        scan: fn(&str, &FilterActions) -> Findings,
    ) -> Option<String> {
        let Some(entry) = self.entry_with_result_filters() else { return Some(text) };
        let findings =
            self.scan_limit.measure(|| run_cpu_bound(text.len(), || scan(&text, &entry.filters.results)));
        if findings.is_empty() {
            return Some(text);
        }
        self.audit(None, place, Redact, &findings.counts());
        (!findings.is_incomplete()).then(|| findings.redact(&text, |_| true))
    }
}

/// Returns the entry's result filters, each with the action that `action` chooses for it, if it chooses one.
fn remap(
    filters: &McpFilters,
    action: impl Fn(Filter, FilterAction) -> Option<FilterAction>,
) -> FilterActions {
    filters.results.iter().filter_map(|(filter, own)| Some((*filter, action(*filter, *own)?))).collect()
}

/// Returns the start of an answer, without the credentials in it, even if the entry does not filter those.
fn shown_to_approver(answer: &Message) -> String {
    let text = format!(r#"{{"result":{}}}"#, answer.body());
    let findings = scan_message(&text, &[(Filter::Credentials, Redact)].into());
    if findings.is_incomplete() {
        return json!({"start_of_result": "[REDACTED]"}).to_string();
    }
    let text = findings.redact(&text, |_| true);
    if text.len() <= MAX_SHOWN_BYTES {
        return text;
    }
    let quoted = json::quote(&text);
    format!(r#"{{"start_of_result":"{}"}}"#, cut_text(&quoted[1..quoted.len() - 1], MAX_SHOWN_BYTES))
}
