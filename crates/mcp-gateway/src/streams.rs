//! Decides which HTTP response carries each message from a server. Nothing here does I/O.
//!
//! Over stdio, all messages share one channel. Over HTTP, each open request has a stream of its own, and a
//! client of the earlier revisions can open one more, the standalone stream, with a GET request.
//!
//! Clients of the stateless revision share a session, and their ids can collide. There the server sees the
//! number of a request's stream as its id, progress token and subscription id, and the client's own values
//! are put back here.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bytes::Bytes;
use http::StatusCode;
use sandboxd_parsers::jsonrpc::{
    CALL_TOOL, CANCELLED, INITIALIZE, Id, Kind, LISTEN, Message, PING, code, json,
};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::refusal::{Refusal, Result};

const PROGRESS: &str = "notifications/progress";
const LOG: &str = "notifications/message";
const PROGRESS_TOKEN: &str = "progressToken";
const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
/// The most bytes of messages that wait for a client to open a stream.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

pub enum Event {
    /// A notification or a request from the server.
    Message(Bytes),
    Answer {
        line: Bytes,
        status: StatusCode,
    },
    Failed(Refusal),
    /// The stream ends with no answer, because its request was canceled or a newer stream replaces it.
    Closed,
}

/// What the session must do after a message from the server.
pub enum Action {
    None,
    AnswerServer(Bytes),
    /// The handshake has failed, so the session is of no use.
    End,
}

#[derive(Default)]
pub struct Streams {
    is_shared: bool,
    /// The open streams, by the order in which they were opened.
    open: BTreeMap<u64, Stream>,
    /// The requests that continue although their clients have disconnected, by `server_id`.
    abandoned: HashMap<Id, OpenRequest>,
    last_number: u64,
    backlog: VecDeque<Bytes>,
    backlog_bytes: usize,
}

struct Stream {
    events: mpsc::UnboundedSender<Event>,
    /// This is `None` for the standalone stream.
    request: Option<OpenRequest>,
}

struct OpenRequest {
    method: String,
    client_id: Id,
    /// The id under which the server knows the request.
    server_id: Id,
    /// The client's progress token.
    progress_token: Option<Id>,
    wants_logs: bool,
    _memory: Option<OwnedSemaphorePermit>,
}

/// A line that counts against its session's output budget until the connection has sent it.
struct Counted {
    line: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.line
    }
}

impl Streams {
    pub fn new(is_shared: bool) -> Self {
        Self { is_shared, ..Self::default() }
    }

    /// Opens the stream of a request. Returns its number, and the request as the server must get it.
    pub fn open_for(
        &mut self,
        mut request: Message,
        client_id: Id,
        events: mpsc::UnboundedSender<Event>,
        memory: Option<OwnedSemaphorePermit>,
    ) -> Result<(u64, Message)> {
        let (number, mut server_id) = (self.last_number + 1, client_id.clone());
        let progress_token = meta(&request, PROGRESS_TOKEN).and_then(Id::parse);
        if self.is_shared {
            server_id = Id::from_text(&number.to_string());
            request = request.with_id(server_id.clone());
            if let Some(token) = meta(&request, PROGRESS_TOKEN).filter(|_| progress_token.is_some()) {
                request = request.replace(token, server_id.as_json());
            }
        } else if self.abandoned.contains_key(&server_id)
            || self.find(|open| open.server_id == server_id).is_some()
        {
            return Err(Refusal::invalid("a request with that id is still open; use another"));
        }
        let (method, wants_logs) = (request.method.clone(), meta(&request, LOG_LEVEL).is_some());
        let open = OpenRequest { method, client_id, server_id, progress_token, wants_logs, _memory: memory };
        Ok((self.insert(Stream { events, request: Some(open) }), request))
    }

    /// Opens the standalone stream. It replaces an earlier one, whose client may have lost its connection.
    pub fn open_standalone(&mut self, events: mpsc::UnboundedSender<Event>) -> u64 {
        self.open.retain(|_, stream| stream.request.is_some());
        self.insert(Stream { events, request: None })
    }

    fn insert(&mut self, stream: Stream) -> u64 {
        self.backlog.drain(..).for_each(|line| _ = stream.events.send(Event::Message(line)));
        self.backlog_bytes = 0;
        self.last_number += 1;
        self.open.insert(self.last_number, stream);
        self.last_number
    }

    /// Closes a stream. If its request had no answer yet, returns the id under which the server knows it.
    pub fn close(&mut self, number: u64) -> Option<Id> {
        Some(self.open.remove(&number)?.request?.server_id)
    }

    /// Closes a stream whose request continues.
    pub fn abandon(&mut self, number: u64) {
        if let Some(request) = self.open.remove(&number).and_then(|stream| stream.request) {
            self.abandoned.insert(request.server_id.clone(), request);
        }
    }

    /// Closes the stream of the request that a `notifications/cancelled` names. No answer will come for it.
    pub fn close_canceled(&mut self, cancellation: &Message) {
        let Some(id) = cancellation.get("requestId").and_then(Id::parse) else { return };
        self.abandoned.remove(&id);
        if let Some(number) = self.find(|open| open.server_id == id) {
            self.close(number);
        }
    }

    pub fn fail_all(&mut self, refusal: &Refusal) {
        self.abandoned.clear();
        for stream in std::mem::take(&mut self.open).into_values() {
            _ = stream.events.send(Event::Failed(refusal.clone()));
        }
    }

    /// Passes a message from the server to its stream.
    pub fn deliver(&mut self, message: Message, permit: OwnedSemaphorePermit) -> Action {
        let count =
            |message: Message| Bytes::from_owner(Counted { line: message.into_line(), _permit: permit });
        let request_id = match &message.kind {
            Kind::Result(id) | Kind::Error(id) => {
                self.abandoned.remove(id);
                let stream = self.find(|open| open.server_id == *id).and_then(|it| self.open.remove(&it));
                let Some(Stream { events, request: Some(request) }) = stream else { return Action::None };
                let ends_session = request.method == INITIALIZE && !message.is_result();
                let status = if self.is_shared { stateless_status(&message) } else { StatusCode::OK };
                let answer = if self.is_shared { restore_answer(message, request) } else { message };
                _ = events.send(Event::Answer { line: count(answer), status });
                return if ends_session { Action::End } else { Action::None };
            }
            Kind::Request(id) => Some(id.clone()),
            Kind::Notification => None,
        };
        let is_ping = message.method == PING;
        let routed = if self.is_shared { self.route_shared(message) } else { self.route_own(message) };
        match (routed, request_id) {
            (Some((Some(number), message)), _) => {
                _ = self.open[&number].events.send(Event::Message(count(message)))
            }
            (Some((None, message)), _) => {
                self.backlog_bytes += message.size();
                self.backlog.push_back(message.into_line());
            }
            (None, Some(id)) if is_ping => return Action::AnswerServer(Message::result(&id, json!({}))),
            (None, Some(id)) => {
                let error =
                    json!({"code": code::METHOD_NOT_FOUND, "message": "no client can take this request"});
                return Action::AnswerServer(Message::error(Some(&id), error));
            }
            (None, None) => {}
        }
        Action::None
    }

    /// Routes a message of a session that has one client. With no stream, the message goes to the backlog.
    fn route_own(&self, message: Message) -> Option<(Option<u64>, Message)> {
        let token = message.get(PROGRESS_TOKEN).filter(|_| message.method == PROGRESS).and_then(Id::parse);
        let by_token = token.and_then(|token| self.find(|open| open.progress_token.as_ref() == Some(&token)));
        // Over stdio, a request or a log line does not say which call it belongs to. The newest is likeliest,
        // and a client reads all of its streams.
        let newest =
            self.find(|open| open.method == CALL_TOOL).or(self.find(|open| open.method != INITIALIZE));
        let standalone = self.open.iter().find(|(_, stream)| stream.request.is_none()).map(|(it, _)| *it);
        let belongs_to_call = message.id().is_some() || [LOG, CANCELLED].contains(&&message.method[..]);
        let number = by_token.or(if belongs_to_call { newest.or(standalone) } else { standalone.or(newest) });
        (number.is_some() || self.backlog_bytes + message.size() <= MAX_BACKLOG_BYTES)
            .then_some((number, message))
    }

    /// Routes a notification of a shared session. It is dropped unless it clearly belongs to one request.
    fn route_shared(&mut self, message: Message) -> Option<(Option<u64>, Message)> {
        if message.id().is_some() {
            return None;
        } else if message.method == CANCELLED {
            self.close_canceled(&message);
            return None;
        } else if message.method == LOG {
            let wants_logs = |open: &OpenRequest| open.wants_logs && open.method != LISTEN;
            let requests = self.open.values().filter_map(|stream| stream.request.as_ref());
            let is_clear = requests.filter(|open| wants_logs(open)).count() == 1;
            return is_clear.then(|| (self.find(wants_logs), message));
        }
        let is_progress = message.method == PROGRESS;
        let text = if is_progress { message.get(PROGRESS_TOKEN) } else { meta(&message, SUBSCRIPTION_ID) }?;
        let id = Id::parse(text)?;
        let number = self.find(|open| open.server_id == id && (is_progress || open.method == LISTEN))?;
        let request = self.open.get(&number)?.request.as_ref()?;
        let original = if is_progress { request.progress_token.as_ref()? } else { &request.client_id };
        Some((Some(number), message.replace(text, original.as_json())))
    }

    /// Returns the number of the newest stream whose request matches.
    fn find(&self, matches: impl Fn(&OpenRequest) -> bool) -> Option<u64> {
        let mut streams = self.open.iter().rev();
        streams.find(|(_, stream)| stream.request.as_ref().is_some_and(&matches)).map(|(number, _)| *number)
    }
}

fn meta<'a>(message: &'a Message, key: &str) -> Option<&'a str> {
    json::member(message.get("_meta")?, key)
}

/// Makes an answer in a shared session fit the client's own request.
fn restore_answer(mut answer: Message, request: OpenRequest) -> Message {
    if request.method == LISTEN
        && let Some(id) = meta(&answer, SUBSCRIPTION_ID)
    {
        answer = answer.replace(id, request.client_id.as_json());
    }
    // A stdio server assumes that it has one user. A cache must not show its results to other users.
    if request.method != CALL_TOOL
        && let Some(scope) = answer.get("cacheScope")
    {
        answer = answer.replace(scope, "\"private\"");
    }
    answer.with_id(request.client_id)
}

/// Returns the HTTP status that the stateless revision prescribes for an answer.
fn stateless_status(answer: &Message) -> StatusCode {
    let code = (!answer.is_result()).then(|| answer.get("code")?.parse().ok()).flatten();
    match code {
        Some(code::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION) => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    }
}
