//! Reads request headers, and checks that the `Mcp-*` headers agree with the body. A proxy in front of the
//! gateway may have acted on the headers alone.

use http::header::{ACCEPT, AUTHORIZATION};
use http::{HeaderMap, StatusCode};
use sandboxd_mcp_remote::headers::{decode_value, name_of};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, GET_PROMPT, Message, code};

use crate::refusal::{Refusal, Result};

pub const PROTOCOL_VERSION: &str = "mcp-protocol-version";
pub const SESSION_ID: &str = "mcp-session-id";

/// Returns the value of a header. Two values are refused, because a proxy could have used the other one.
pub fn single<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>> {
    let mut values = headers.get_all(name).iter();
    match (values.next().map(|value| value.to_str()).transpose(), values.next()) {
        (Ok(value), None) => Ok(value),
        _ => {
            let refusal = Refusal::invalid(format!("the header {name} must have one value, in ASCII"));
            Err(if name == AUTHORIZATION { refusal } else { refusal.with_code(code::HEADER_MISMATCH) })
        }
    }
}

/// Like [`single`], for a header whose value can have the form `=?base64?DATA?=`.
pub fn decoded(headers: &HeaderMap, name: &str) -> Result<Option<String>> {
    single(headers, name)?.map(|value| decode_value(value).ok_or_else(|| mismatch(name))).transpose()
}

pub fn mismatch(name: &str) -> Refusal {
    Refusal::invalid(format!("the header {name} is missing, or does not match the body"))
        .with_code(code::HEADER_MISMATCH)
}

/// Checks `Mcp-Method` and `Mcp-Name`.
pub fn check_standard(headers: &HeaderMap, message: &Message, are_required: bool) -> Result<()> {
    if single(headers, "Mcp-Method")?.map_or(are_required, |method| method != message.method) {
        return Err(mismatch("Mcp-Method"));
    }
    let name = name_of(&message.method, message.body());
    let needs_name = [CALL_TOOL, GET_PROMPT, "resources/read"].contains(&&message.method[..]);
    let differs = |header| (needs_name || name.is_some()) && Some(header) != name;
    if decoded(headers, "Mcp-Name")?.map_or(are_required && needs_name, differs) {
        return Err(mismatch("Mcp-Name"));
    }
    Ok(())
}

/// Refuses a request whose `Accept` header excludes `media_type`.
pub fn check_accepts(headers: &HeaderMap, media_type: &str) -> Result<()> {
    let covers = |range: &str| {
        let range = range.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        range == media_type
            || range == "*/*"
            || range.strip_suffix('*').is_some_and(|it| media_type.starts_with(it))
    };
    let mut ranges =
        headers.get_all(ACCEPT).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    if headers.contains_key(ACCEPT) && !ranges.any(covers) {
        return Err(Refusal::new(
            StatusCode::NOT_ACCEPTABLE,
            format!("the Accept header must include {media_type}"),
        ));
    }
    Ok(())
}
