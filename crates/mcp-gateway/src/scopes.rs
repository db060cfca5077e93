//! Decides which scope a message needs. Nothing here does I/O.
//!
//! Scopes form a tree, and each one includes those below it. Any of them includes `connect`.
//!
//! ```text
//! mcp:NAME
//! ├── mcp:NAME:connect
//! ├── mcp:NAME:prompts
//! ├── mcp:NAME:resources
//! └── mcp:NAME:tools
//!     └── mcp:NAME:tools:TOOL
//! ```

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sandboxd_parsers::jsonrpc::{
    CALL_TOOL, DISCOVER, GET_PROMPT, INITIALIZE, Kind, LIST_PROMPTS, LIST_TOOLS, LISTEN, Message, PING,
    SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE, json,
};

use crate::refusal::{Refusal, Result};

pub const CONNECT: &str = "connect";
const MAX_TOOL_NAME_BYTES: usize = 512;
/// A challenge repeats the token's scopes only up to this length, because clients limit the size of headers.
const MAX_REPEATED_BYTES: usize = 6 << 10;
/// These characters of a tool's name are percent-encoded in its scope.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.').remove(b'/');

/// Returns the narrowest scope that allows `message`. A method that is not known needs `full_scope`.
pub fn needed_for(message: &Message, full_scope: &str) -> Result<String> {
    let part = match &message.method[..] {
        CALL_TOOL => {
            let name = message.get("name").and_then(json::string);
            let name = name.filter(|name| (1..=MAX_TOOL_NAME_BYTES).contains(&name.len()));
            let name = name.ok_or_else(|| Refusal::invalid_params("the call has no valid tool name"))?;
            return Ok(format!("{full_scope}:tools:{}", utf8_percent_encode(&name, ENCODED)));
        }
        // A response has no method.
        "" if !matches!(message.kind, Kind::Request(_) | Kind::Notification) => CONNECT,
        INITIALIZE | DISCOVER | PING | SET_LEVEL | LIST_TOOLS | LIST_PROMPTS => CONNECT,
        // Clients request these lists as soon as they connect.
        "resources/list" | "resources/templates/list" => CONNECT,
        GET_PROMPT => "prompts",
        "resources/read" | SUBSCRIBE | UNSUBSCRIBE => "resources",
        LISTEN if may_watch_resources(message) => "resources",
        LISTEN => CONNECT,
        "completion/complete" => match reference_type(message).as_deref() {
            Some("ref/prompt") => "prompts",
            Some("ref/resource") => "resources",
            _ => return Ok(full_scope.into()),
        },
        // A task can hold the result of any tool.
        method if method.starts_with("tasks/") => "tools",
        method if method.starts_with("notifications/") && message.id().is_none() => CONNECT,
        _ => return Ok(full_scope.into()),
    };
    Ok(format!("{full_scope}:{part}"))
}

fn reference_type(request: &Message) -> Option<String> {
    json::string(json::member(request.get("ref")?, "type")?)
}

fn may_watch_resources(request: &Message) -> bool {
    let filter = request.get("notifications").map(|filter| json::members(filter, ["resourceSubscriptions"]));
    !matches!(filter, Some(Ok([None | Some("[]")])))
}

/// Returns whether `scope` is `wider` or is below it.
pub fn belongs_to(scope: &str, wider: &str) -> bool {
    scope.strip_prefix(wider).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
}

/// Returns the scopes to request if `granted` does not include `needed`. They also have the scopes that the
/// token has for this resource, because some clients request only what the challenge names.
pub fn to_request(needed: &str, granted: &[String], full_scope: &str) -> Option<String> {
    let own = || granted.iter().filter(|scope| belongs_to(scope, full_scope));
    let is_connect = needed.strip_prefix(full_scope).and_then(|rest| rest.strip_prefix(':')) == Some(CONNECT);
    if own().any(|scope| is_connect || belongs_to(needed, scope)) {
        return None;
    }
    let is_quotable = |byte: u8| byte.is_ascii_graphic() && !b"\"\\".contains(&byte);
    let mut scopes = needed.to_owned();
    for scope in own().filter(|scope| scope.bytes().all(is_quotable)) {
        if scopes.len() + scope.len() < MAX_REPEATED_BYTES {
            scopes.extend([" ", scope]);
        }
    }
    Some(scopes)
}
