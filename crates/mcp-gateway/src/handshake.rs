//! Streamable HTTP in the revisions up to 2025-11-25, where `initialize` starts a session that has an id.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use sandboxd_parsers::jsonrpc::{HANDSHAKE_REVISIONS, INITIALIZE, Kind, Message};

use crate::headers::{self, PROTOCOL_VERSION, SESSION_ID};
use crate::refusal::{Refusal, Result};
use crate::response::Reply;
use crate::session::Session;
use crate::sessions::{Owner, Sessions};
use crate::subjects::Slots;

/// Passes on the message of a POST request.
pub async fn send(
    sessions: &Sessions,
    owner: &Owner,
    headers: &HeaderMap,
    message: Message,
    slots: &Slots,
) -> Result<Reply> {
    // These revisions need no such headers, but a proxy may have acted on those that are there.
    headers::check_standard(headers, &message, false)?;
    if message.method == INITIALIZE {
        let (permit, memory) = (slots.open_request()?, slots.reserve_memory(&message)?);
        let (id, session) = sessions.start(owner)?;
        return Ok(Reply::awaited(session.request(message, Some(memory)).await?, permit, Some(id)));
    }
    let missing = || Refusal::invalid("the request has no Mcp-Session-Id; send `initialize` first");
    let session = find(sessions, owner, headers)?.ok_or_else(missing)?;
    if !matches!(message.kind, Kind::Request(_)) {
        // This takes no slot, because a user who has none left must still be able to cancel and to answer.
        return session.tell(message).await.map(|()| Reply::Empty(StatusCode::ACCEPTED));
    }
    let (permit, memory) = (slots.open_request()?, slots.reserve_memory(&message)?);
    Ok(Reply::awaited(session.request(message, Some(memory)).await?, permit, None))
}

/// Handles a GET request.
pub fn open_stream(sessions: &Sessions, owner: &Owner, headers: &HeaderMap, slots: &Slots) -> Result<Reply> {
    let session = find(sessions, owner, headers)?.ok_or_else(only_post)?;
    let permit = slots.open_request()?;
    Ok(Reply::awaited(session.open_standalone_stream()?, permit, None))
}

/// Handles a DELETE request.
pub fn end_session(sessions: &Sessions, owner: &Owner, headers: &HeaderMap) -> Result<Reply> {
    find(sessions, owner, headers)?.ok_or_else(only_post)?.end("the client has ended the session");
    Ok(Reply::Empty(StatusCode::NO_CONTENT))
}

/// Returns the session that the request names, or `None` if it names none.
fn find(sessions: &Sessions, owner: &Owner, headers: &HeaderMap) -> Result<Option<Arc<Session>>> {
    let Some(id) = headers::single(headers, SESSION_ID)? else { return Ok(None) };
    if headers::single(headers, PROTOCOL_VERSION)?
        .is_some_and(|version| !HANDSHAKE_REVISIONS.contains(&version))
    {
        let revisions = HANDSHAKE_REVISIONS.join(", ");
        return Err(Refusal::invalid(format!(
            "in a session, MCP-Protocol-Version must be one of {revisions}"
        )));
    }
    sessions.find(owner, id).map(Some)
}

fn only_post() -> Refusal {
    Refusal::method_not_allowed("POST", "without Mcp-Session-Id, only POST is allowed")
}
