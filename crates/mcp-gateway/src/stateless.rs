//! Streamable HTTP in the 2026-07-28 revision, where each request stands alone and there is no handshake.
//!
//! The gateway does not translate between revisions. If a server speaks only an earlier one, the client gets
//! the status 400 with none of this revision's error codes, which tells it to fall back to `initialize`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use sandboxd_model::clip;
use sandboxd_parsers::jsonrpc::{
    CALL_TOOL, DISCOVER, ENVELOPE, HANDSHAKE_REVISIONS, INITIALIZE, Id, Kind, Message, PING, SET_LEVEL,
    STATELESS_REVISION, SUBSCRIBE, UNSUBSCRIBE, code, json,
};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};

use crate::headers::{self, PROTOCOL_VERSION, SESSION_ID};
use crate::param_headers::ToolHeaders;
use crate::refusal::{Refusal, Result};
use crate::response::Reply;
use crate::session::Session;
use crate::sessions::{Owner, Sessions};
use crate::subjects::Slots;

/// This revision has removed these methods. Each would change the session for all the clients that share it.
const REMOVED_METHODS: [&str; 5] = [INITIALIZE, PING, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE];
/// How long a running server has to answer `server/discover`. Some older servers never do.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const STATE_LOST: &str = "This call was not made. The server has been restarted since your earlier calls, \
                          because it was idle or had failed, and has lost what it kept in memory and in \
                          temporary files. Repeat the call if it does not depend on those.";

/// What the gateway has learnt about the server of a shared session.
#[derive(Default)]
pub struct ServerFacts {
    /// This is set once the server is known to speak this revision.
    is_stateless: OnceCell<()>,
    tool_headers: ToolHeaders,
}

/// Returns whether a message is in this revision, or claims to be in a later one.
pub fn is_stateless(headers: &HeaderMap, message: &Message) -> Result<bool> {
    let is_later =
        headers::single(headers, PROTOCOL_VERSION)?.is_some_and(|it| !HANDSHAKE_REVISIONS.contains(&it));
    Ok((matches!(message.kind, Kind::Request(_)) && message.envelope().is_some())
        || (is_later && message.method != INITIALIZE && !headers.contains_key(SESSION_ID)))
}

/// Passes on the message of a POST request.
pub async fn send(
    sessions: &Sessions,
    owner: &Owner,
    headers: &HeaderMap,
    message: Message,
    slots: &Slots,
) -> Result<Reply> {
    let id = match &message.kind {
        Kind::Request(id) => id,
        // This revision has no notification for HTTP. A cancellation could name another client's request.
        Kind::Notification => return Ok(Reply::Empty(StatusCode::ACCEPTED)),
        _ => return Err(Refusal::invalid("in this revision, a client sends no responses")),
    };
    check_envelope(headers, &message)?;
    headers::check_standard(headers, &message, true)?;
    if REMOVED_METHODS.contains(&&message.method[..]) {
        let text = format!("the {STATELESS_REVISION} revision has no method {}", message.method);
        return Err(Refusal::new(StatusCode::NOT_FOUND, text).with_code(code::METHOD_NOT_FOUND));
    }

    let (permit, memory) = (slots.open_request()?, slots.reserve_memory(&message)?);
    let session = sessions.shared(owner)?;
    session.facts.is_stateless.get_or_try_init(|| probe(&session)).await?;
    if message.method == CALL_TOOL {
        session.facts.tool_headers.check(&session, headers, &message).await?;
        if sessions.take_loss(owner) {
            return Ok(Reply::Ready(state_lost(id)));
        }
    }
    Ok(Reply::awaited(session.request(message, Some(memory)).await?, permit, None))
}

fn check_envelope(headers: &HeaderMap, request: &Message) -> Result<()> {
    let [version_key, capabilities_key, _] = ENVELOPE;
    let members =
        json::members(request.get("_meta").unwrap_or("{}"), [version_key, capabilities_key, "progressToken"]);
    let [version, capabilities, progress_token] =
        members.map_err(|why| Refusal::invalid_params(format!("_meta was refused: {why}")))?;
    let missing = |key| Refusal::invalid_params(format!("_meta has no valid {key}"));
    let version = version.and_then(json::string).ok_or_else(|| missing(version_key))?;
    if headers::single(headers, PROTOCOL_VERSION)? != Some(&version) {
        return Err(headers::mismatch("MCP-Protocol-Version"));
    } else if version != STATELESS_REVISION {
        let data = json!({"supported": [STATELESS_REVISION], "requested": clip(&version, 100)});
        let refusal = Refusal::invalid("the gateway does not support that revision without `initialize`");
        return Err(refusal.with_code(code::UNSUPPORTED_VERSION).with_data(data));
    } else if progress_token.is_some_and(|token| token != "null" && Id::parse(token).is_none()) {
        return Err(missing("progressToken"));
    }
    capabilities.filter(|object| object.starts_with('{')).map(drop).ok_or_else(|| missing(capabilities_key))
}

/// Sends a request of the gateway's own, and returns the answer. `cursor` is JSON text.
pub async fn ask(session: &Arc<Session>, method: &str, cursor: Option<&str>) -> Result<Message> {
    let client = json!({"name": "sandboxd", "version": env!("CARGO_PKG_VERSION")});
    let envelope = Value::from_iter(ENVELOPE.into_iter().zip([STATELESS_REVISION.into(), json!({}), client]));
    let cursor = cursor.map(|cursor| format!(",\"cursor\":{cursor}")).unwrap_or_default();
    let request = Message::request(method, &format!("{{\"_meta\":{envelope}{cursor}}}"));
    let request = request.map_err(|why| Refusal::new(StatusCode::BAD_GATEWAY, why))?;
    session.request(request, None).await?.answer().await
}

/// Fails, and ends the session, unless the server speaks this revision. An older server could otherwise
/// carry out a request under the rules of its own revision.
async fn probe(session: &Arc<Session>) -> Result<()> {
    let mut discover = pin!(ask(session, DISCOVER, None));
    // Any answer to a ping shows that a silent server has finished starting.
    let is_running = async {
        sleep(PROBE_TIMEOUT).await;
        ask(session, PING, None).await
    };
    let answer = tokio::select! {
        biased;
        answer = &mut discover => Some(answer?),
        _ = is_running => timeout(PROBE_TIMEOUT, discover).await.ok().transpose()?,
    };
    let revisions =
        answer.as_ref().and_then(|answer| json::elements(answer.get("supportedVersions")?, 100).ok());
    if revisions.is_some_and(|list| {
        list.into_iter().any(|it| json::string(it).as_deref() == Some(STATELESS_REVISION))
    }) {
        return Ok(());
    }
    let error = answer.as_ref().and_then(|answer| json::string(answer.get("message")?));
    let detail = error.map(|error| format!(" ({})", clip(&error, 1000))).unwrap_or_default();
    let refusal = Refusal::invalid(format!(
        "the server has not accepted the {STATELESS_REVISION} revision{detail}; send `initialize`"
    ));
    session.end_with(refusal.clone());
    Err(refusal)
}

fn state_lost(id: &Id) -> Bytes {
    let (content, meta) =
        (json!([{"type": "text", "text": STATE_LOST}]), json!({"sandboxd/reason": "STATE_LOST"}));
    Message::result(id, json!({"resultType": "complete", "content": content, "isError": true, "_meta": meta}))
}
