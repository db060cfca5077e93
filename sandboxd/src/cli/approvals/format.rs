//! Formats an approval as a table row, as JSON, or as a list of its fields.

use sandboxd_model::Escaped;
use sandboxd_proto::v1;
use serde_json::json;

use crate::cli::{json, table};

/// How many characters of a request's JSON a table shows.
const MAX_REQUEST_CHARS: usize = 60;

fn state_name(approval: &v1::Approval) -> String {
    json::enum_name(approval.state().as_str_name(), "APPROVAL_STATE_")
}

pub fn table_row(approval: &v1::Approval) -> [String; 7] {
    let v1::Approval { id, requester, action, target, reason, request_json, .. } = approval.clone();
    let truncated = request_json
        .char_indices()
        .nth(MAX_REQUEST_CHARS)
        .map(|(end, _)| format!("{}…", &request_json[..end]));
    let requester = table::caller_name(&requester, &approval.requester_login);
    [id, state_name(approval), requester, action, target, reason, truncated.unwrap_or(request_json)]
}

/// Converts an approval to JSON. The request is included as a string and is not parsed, so that none of its
/// numbers is rounded.
pub fn to_json(approval: &v1::Approval) -> serde_json::Value {
    json!({
        "id": approval.id,
        "state": state_name(approval),
        "requester": approval.requester,
        "requester_login": approval.requester_login,
        "tenant": approval.tenant,
        "action": approval.action,
        "target": approval.target,
        "run_id": approval.run_id,
        "reason": approval.reason,
        "create_time": json::time(approval.create_time),
        "expire_time": json::time(approval.expire_time),
        "decider": approval.decider,
        "decider_login": approval.decider_login,
        "comment": approval.comment,
        "request_json": approval.request_json,
    })
}

/// Formats an approval with one line for each field that is not empty.
pub fn describe(approval: &v1::Approval) -> String {
    let fields = to_json(approval);
    let lines = fields.as_object().into_iter().flatten().filter_map(|(name, value)| {
        value.as_str().filter(|text| !text.is_empty()).map(|text| format!("{name:15}  {}", Escaped(text)))
    });
    Vec::from_iter(lines).join("\n")
}
