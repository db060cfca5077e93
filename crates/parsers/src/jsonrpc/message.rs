//! Parses, builds and edits single JSON-RPC messages.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use serde_json::{Value, json};

use super::id::{Id, MAX_ID_BYTES};
use super::outline::Outline;
use super::{
    CALL_TOOL, DISCOVER, ENVELOPE, GET_PROMPT, INITIALIZE, LIST_PROMPTS, LIST_TOOLS, Line, code, json,
};
use sandboxd_model::limits;
use sandboxd_model::units::format_size;

const MAX_METHOD_BYTES: usize = 512;
/// A longer message is parsed in `block_in_place`, because parsing it would hold up the thread's other tasks.
const MAX_INLINE_PARSE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Request(Id),
    Notification,
    Result(Id),
    Error(Id),
}

/// A valid JSON-RPC message. It keeps its original text, and only its kind, id and method are parsed.
#[derive(Clone, Debug)]
pub struct Message {
    pub kind: Kind,
    /// The method, which is empty in a response.
    pub method: String,
    /// When the daemon read or created the message. An edited copy keeps this time.
    pub arrived: Instant,
    text: String,
    /// The position in `text` of the message's `params`, `result` or `error`.
    body: Option<Range<usize>>,
}

/// Describes a line that is not a valid message, and so must not be forwarded.
#[derive(Debug)]
pub struct InvalidMessage {
    /// The JSON-RPC error code.
    pub code: i32,
    /// What is wrong with the line, as a clause that starts with "it".
    pub why: String,
    /// The ids of the requests that the line seems to contain.
    pub requests: Vec<Id>,
    /// The ids of the responses that the line seems to contain.
    pub responses: Vec<Id>,
}

impl Message {
    pub fn parse(line: &Line) -> Result<Self, InvalidMessage> {
        let invalid = |(code, why), outline: &Outline| {
            let [requests, responses] = outline.ids();
            InvalidMessage { code, why, requests, responses }
        };
        match line {
            Line::TooLong(outline) => Err(invalid((code::INVALID_REQUEST, too_long()), outline)),
            Line::Whole(bytes) => {
                let read =
                    || Self::read(bytes).map_err(|problem| invalid(problem, &Outline::from_bytes(bytes)));
                if bytes.len() <= MAX_INLINE_PARSE_BYTES { read() } else { tokio::task::block_in_place(read) }
            }
        }
    }

    fn read(bytes: &[u8]) -> Result<Self, (i32, String)> {
        let text = str::from_utf8(bytes).map_err(|_| (code::PARSE_ERROR, "it is not UTF-8".into()))?;
        // Some runtimes, such as .NET, begin their output with a byte order mark.
        let text = text.trim_ascii().trim_start_matches('\u{feff}').trim_ascii();
        json::check_syntax(text).map_err(|why| (code::PARSE_ERROR, why))?;
        // In valid JSON, CR and LF can only be whitespace. Python ends a line at either, and so could find a
        // second message inside this one.
        let text = text.replace(['\r', '\n'], " ");
        Self::classify(text).map_err(|why| (code::INVALID_REQUEST, why))
    }

    fn classify(text: String) -> Result<Self, String> {
        if text.len() > limits::MCP_MESSAGE_BYTES {
            return Err(too_long());
        } else if text.starts_with('[') {
            return Err("it is a batch; send one message a line".into());
        }
        json::check_structure(&text)?;
        let [version, id, method, params, result, error] =
            json::members(&text, ["jsonrpc", "id", "method", "params", "result", "error"])?;
        if version.and_then(json::string).is_none_or(|version| version != "2.0") {
            return Err("it lacks \"jsonrpc\": \"2.0\"".into());
        }
        // Some peers write every member of their message type, with null for those that do not apply. Parsers
        // disagree on what such a message is, so those members are removed. A null result by itself is valid.
        let has_value = |member: Option<&str>| member.is_some_and(|value| value != "null");
        let is_request = has_value(method);
        let members_and_whether_unused = [
            (error, is_request || result.is_some()),
            (result, is_request || has_value(error)),
            (method, result.is_some() || error.is_some()),
            (params, !is_request),
        ];
        for (member, is_unused) in members_and_whether_unused {
            if let Some(null) = member.filter(|value| is_unused && *value == "null") {
                return Self::classify(without_member(&text, null));
            }
        }
        let bad_id = || format!("its id is neither an integer nor a string of up to {MAX_ID_BYTES} bytes");
        let id = id.map(|id| Id::parse(id).ok_or_else(bad_id)).transpose()?;
        let method = method.map(|name| json::string(name).ok_or("its method is not a string")).transpose()?;
        let (kind, body) = match (id, &method, result, error) {
            (Some(id), Some(_), None, None) => (Kind::Request(id), params),
            (None, Some(_), None, None) => (Kind::Notification, params),
            (Some(id), None, Some(_), None) => (Kind::Result(id), result),
            (Some(id), None, None, Some(_)) => (Kind::Error(id), error),
            _ => return Err("it is not exactly one of a request, a notification and a response".into()),
        };
        let method = method.unwrap_or_default();
        if method.len() > MAX_METHOD_BYTES {
            return Err(format!("its method is longer than {MAX_METHOD_BYTES} bytes"));
        }
        for checked_method in [CALL_TOOL, LIST_TOOLS, GET_PROMPT, LIST_PROMPTS, INITIALIZE, DISCOVER] {
            if json::resembles(method.trim(), checked_method)
                || (method != checked_method && method.trim() == checked_method)
            {
                return Err(format!("its method could be taken for {checked_method}"));
            } else if method == checked_method && kind == Kind::Notification {
                return Err(format!("it is a {checked_method} with no id"));
            }
        }
        let body = body.map(|body| json::range_of(body, &text));
        Ok(Self { kind, method, arrived: Instant::now(), text, body })
    }

    /// Builds a request with a random id. `params` is JSON text.
    pub fn request(method: &str, params: &str) -> Result<Self, String> {
        let id = Id::random();
        let text = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#);
        Self::parse(&Line::Whole(text.into_bytes())).map_err(|invalid| invalid.why)
    }

    pub fn notification(method: &str, params: Value) -> Bytes {
        line(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string())
    }

    pub fn cancellation(id: &Id, reason: &str) -> Bytes {
        let id: Value = serde_json::from_str(id.as_json()).unwrap_or_default();
        Self::notification(super::CANCELLED, json!({"requestId": id, "reason": reason}))
    }

    pub fn result(id: &Id, result: Value) -> Bytes {
        line(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#))
    }

    /// Builds the line of an error response. `error` must display as JSON text.
    pub fn error(id: Option<&Id>, error: impl fmt::Display) -> Bytes {
        line(format!(r#"{{"jsonrpc":"2.0","id":{},"error":{error}}}"#, id.map_or("null", Id::as_json)))
    }

    pub fn id(&self) -> Option<&Id> {
        match &self.kind {
            Kind::Request(id) | Kind::Result(id) | Kind::Error(id) => Some(id),
            Kind::Notification => None,
        }
    }

    pub fn is_result(&self) -> bool {
        matches!(self.kind, Kind::Result(_))
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn size(&self) -> usize {
        self.text.len()
    }

    /// Returns the JSON text of the message's `params`, `result` or `error`, or `{}` if it has none.
    pub fn body(&self) -> &str {
        self.body.clone().map_or("{}", |range| &self.text[range])
    }

    /// Returns the JSON text of one member of the body.
    pub fn get(&self, name: &str) -> Option<&str> {
        json::member(self.body(), name)
    }

    /// Returns the request's [`ENVELOPE`] members as a JSON object, if it is in a stateless revision.
    /// sandboxd uses that object as the `_meta` of its own requests, so that the server treats them as the
    /// same client's.
    pub fn envelope(&self) -> Option<String> {
        let values = json::members(self.get("_meta")?, ENVELOPE).ok().filter(|values| values[0].is_some())?;
        let members =
            ENVELOPE.iter().zip(values).filter_map(|(key, value)| Some(format!("\"{key}\":{}", value?)));
        Some(format!("{{{}}}", members.collect::<Vec<_>>().join(",")))
    }

    pub fn with_id(&self, id: Id) -> Self {
        let mut changed =
            json::member(&self.text, "id").map_or(self.clone(), |old| self.replace(old, id.as_json()));
        if let Kind::Request(old) | Kind::Result(old) | Kind::Error(old) = &mut changed.kind {
            *old = id;
        }
        changed
    }

    /// Returns a copy with `new` in place of `part`, which must be a slice of this message's text.
    pub fn replace(&self, part: &str, new: &str) -> Self {
        let (mut changed, old) = (self.clone(), json::range_of(part, &self.text));
        changed.text.replace_range(old.clone(), new);
        let moved = |at: usize| if at >= old.end { at + new.len() - old.len() } else { at };
        changed.body = changed.body.map(|body| moved(body.start)..moved(body.end));
        changed
    }

    pub fn into_line(self) -> Bytes {
        line(self.text)
    }
}

/// Returns `object` without the member whose value is the slice `value`. The member's key must contain no
/// quote, and the object must have another member.
fn without_member(object: &str, value: &str) -> String {
    let value = json::range_of(value, object);
    let key_start = object[..value.start].rmatch_indices('"').nth(1).map_or(0, |(at, _)| at);
    let (before, after) = (object[..key_start].trim_ascii_end(), object[value.end..].trim_ascii_start());
    match before.strip_suffix(',') {
        Some(before) => [before, after].concat(),
        None => [before, after.strip_prefix(',').unwrap_or(after)].concat(),
    }
}

fn line(mut text: String) -> Bytes {
    text.push('\n');
    text.into()
}

fn too_long() -> String {
    format!("it is longer than {}", format_size(limits::MCP_MESSAGE_BYTES as u64))
}
