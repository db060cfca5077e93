//! Relays one session. Each line from the daemon becomes an HTTP request, in a task of its own, and each
//! message from the server becomes a line. A message keeps its text, apart from line breaks between its
//! tokens.
//!
//! `exchange` follows one request until it has an answer, and `event_streams` reads the server's streams.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::client::Client;
use super::endpoint::Endpoint;
use super::headers::{self, ParamHeaders};
use super::protocol::{EVENT_MARK, EndpointSettings, Event, RemoteSession, to_line};
use sandboxd_model::{limits, lock};
use sandboxd_parsers::jsonrpc::{CANCELLED, ENVELOPE, INITIALIZE, INITIALIZED, Id, json};

/// How long the server has to accept a notification or an answer.
const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long later messages wait for the server's own event stream to open. Some servers send its headers only
/// with its first event.
const STREAM_HEAD_START: Duration = Duration::from_millis(500);
/// How long the server has to confirm the end of the session.
const DELETE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the other open requests have to fail by themselves, once the server has lost the session.
const LOST_SESSION_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LOGGED_CHARS: usize = 16 << 10;

pub struct Relay {
    pub endpoint: Endpoint,
    pub session: Mutex<RemoteSession>,
    /// Canceled when the server no longer knows the session.
    pub session_lost: CancellationToken,
    /// The requests that wait for an answer, which may arrive on any stream.
    pub open: Mutex<HashMap<Id, oneshot::Sender<String>>>,
    /// The tools that have `Mcp-Param-*` headers, by name.
    pub tools: Mutex<HashMap<String, ParamHeaders>>,
    /// The revision that the last request named, if it was a stateless one.
    stateless_revision: Mutex<Option<String>>,
    /// The lines for the daemon. An empty one ends the output.
    output: mpsc::Sender<String>,
    tasks: TaskTracker,
}

/// A message for the server.
pub struct Outgoing {
    pub body: Bytes,
    /// The method, which is empty in an answer.
    pub method: String,
    pub id: Option<Id>,
    /// The revision in the message's `_meta`, which only the stateless revision has.
    pub revision: Option<String>,
}

impl Outgoing {
    pub fn parse(text: String) -> Option<Self> {
        let [id, method, params] = json::members(&text, ["id", "method", "params"]).ok()?;
        let meta = params.and_then(|params| json::member(params, "_meta"));
        let revision = meta.and_then(|meta| json::member(meta, ENVELOPE[0])).and_then(json::string);
        let (id, method) = (id.and_then(Id::parse), method.and_then(json::string).unwrap_or_default());
        Some(Self { body: text.into(), method, id, revision })
    }

    /// Returns the JSON of the message's `params`.
    pub fn params(&self) -> &str {
        str::from_utf8(&self.body).ok().and_then(|text| json::member(text, "params")).unwrap_or("{}")
    }
}

/// Relays until the daemon's input ends or the daemon says to stop. `session` is that of an earlier helper.
pub async fn run(client: Client, settings: EndpointSettings, session: RemoteSession, data: UnixStream) {
    let Ok(endpoint) = Endpoint::new(client, &settings) else { return };
    let ((input, mut writer), (output, mut lines)) = (data.into_split(), mpsc::channel::<String>(1));
    let writing = tokio::spawn(async move {
        while let Some(line) = lines.recv().await.filter(|line| !line.is_empty())
            && writer.write_all(line.as_bytes()).await.is_ok()
        {}
    });
    let is_resumed = session.revision.is_some();
    let relay = Arc::new(Relay {
        endpoint,
        session: session.into(),
        session_lost: CancellationToken::new(),
        open: Mutex::default(),
        tools: Mutex::default(),
        stateless_revision: Mutex::default(),
        output,
        tasks: TaskTracker::new(),
    });
    relay.tasks.close();
    if is_resumed {
        tokio::spawn(relay.clone().listen(None));
    }
    let after_loss = async {
        relay.session_lost.cancelled().await;
        let _ = timeout(LOST_SESSION_TIMEOUT, relay.tasks.wait()).await;
    };
    tokio::select! {
        () = async { relay.read_input(input).await; relay.tasks.wait().await } => {}
        () = after_loss => {}
        () = relay.endpoint.client.daemon.stopping.cancelled() => {}
    }
    let (headers, was_session_lost) = (relay.session_headers(), relay.session_lost.is_cancelled());
    if headers.contains_key(headers::SESSION_ID) && !was_session_lost {
        let _ = timeout(DELETE_TIMEOUT, relay.endpoint.send(Method::DELETE, &headers, &Bytes::new())).await;
    }
    relay.report(Event::Ended { was_session_lost }).await;
    let _ = relay.output.send(String::new()).await;
    let _ = writing.await;
}

impl Relay {
    async fn read_input(self: &Arc<Self>, input: OwnedReadHalf) {
        let mut lines = BufReader::new(input).lines();
        // HTTP requests may overtake each other, so those that follow a step of the handshake wait for it.
        let mut last_step = CancellationToken::new();
        last_step.cancel();
        while let Ok(Some(line)) = lines.next_line().await {
            let Some(message) = Outgoing::parse(line) else { continue };
            let (relay, earlier_step) = (self.clone(), last_step.clone());
            let step_guard = [INITIALIZE, INITIALIZED].contains(&&message.method[..]).then(|| {
                last_step = CancellationToken::new();
                last_step.clone().drop_guard()
            });
            match message.id.clone() {
                // The server may be waiting for this answer in order to finish the handshake.
                _ if message.method.is_empty() => {
                    _ = self.tasks.spawn(async move { relay.post(&message).await })
                }
                Some(id) => {
                    lock(&self.stateless_revision).clone_from(&message.revision);
                    let answer = self.expect_answer(&id);
                    self.tasks.spawn(async move {
                        earlier_step.cancelled().await;
                        relay.handle_request(&id, &message, answer).await;
                        drop(step_guard);
                    });
                }
                None if message.method == CANCELLED && self.cancel(&message) => {}
                None => _ = self.tasks.spawn(relay.notify(message, earlier_step, step_guard)),
            }
        }
    }

    /// Closes the stream of a canceled request. Returns whether that is all that the revision needs.
    fn cancel(&self, notification: &Outgoing) -> bool {
        if let Some(id) = json::member(notification.params(), "requestId").and_then(Id::parse) {
            lock(&self.open).remove(&id);
        }
        lock(&self.stateless_revision).is_some()
    }

    async fn notify(
        self: Arc<Self>,
        message: Outgoing,
        earlier_step: CancellationToken,
        _step: Option<DropGuard>,
    ) {
        earlier_step.cancelled().await;
        self.post(&message).await;
        if message.method == INITIALIZED && lock(&self.session).revision.is_some() {
            let opened = CancellationToken::new();
            tokio::spawn(self.listen(Some(opened.clone().drop_guard())));
            opened.run_until_cancelled(sleep(STREAM_HEAD_START)).await;
        }
    }

    /// Posts a notification or an answer. A failure is only logged, because nobody waits for a response.
    async fn post(&self, message: &Outgoing) {
        let headers = self.headers_for(message);
        let why = match timeout(NOTIFICATION_TIMEOUT, self.endpoint.post(&headers, &message.body)).await {
            Ok(Ok(response)) if response.status().is_success() => return,
            Ok(Ok(response)) => format!("the server answered {}", response.status()),
            Ok(Err(failure)) => failure.to_string(),
            Err(_) => "the server did not answer".into(),
        };
        let what = if message.method.is_empty() { "an answer" } else { &message.method };
        self.log(&format!("{what} was not delivered: {why}")).await;
    }

    /// Registers a request. The receiver fails if the request is canceled.
    pub fn expect_answer(&self, id: &Id) -> oneshot::Receiver<String> {
        let (sender, answer) = oneshot::channel();
        lock(&self.open).insert(id.clone(), sender);
        answer
    }

    /// Returns the headers that name the session and its revision.
    pub fn session_headers(&self) -> HeaderMap {
        let RemoteSession { id, revision } = lock(&self.session).clone();
        let values = [(headers::SESSION_ID, id), (headers::PROTOCOL_VERSION, revision)];
        values
            .into_iter()
            .filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?)))
            .collect()
    }

    pub fn headers_for(&self, message: &Outgoing) -> HeaderMap {
        let is_request = message.id.is_some() && !message.method.is_empty();
        let revision =
            if is_request { message.revision.clone() } else { lock(&self.stateless_revision).clone() };
        let is_in_session = revision.is_none() && message.method != INITIALIZE;
        let mut map = if is_in_session { self.session_headers() } else { HeaderMap::new() };
        let mut values =
            vec![(headers::METHOD, Some(message.method.clone()).filter(|method| !method.is_empty()))];
        if revision.is_some() {
            let name = headers::name_of(&message.method, message.params());
            values.extend([(headers::PROTOCOL_VERSION, revision), (headers::NAME, name)]);
            values.extend(self.param_headers(message));
        }
        let encode = |value: String| HeaderValue::try_from(headers::encode_value(&value)).ok();
        map.extend(values.into_iter().filter_map(|(name, value)| Some((name, encode(value?)?))));
        map
    }

    /// Passes on what the server has sent as one JSON text. The revision 2025-03-26 allows a batch there.
    pub async fn receive(&self, text: &str) {
        let text = text.trim_start_matches('\u{feff}').trim_ascii();
        let batch = json::elements(text, limits::MCP_OPEN_REQUESTS).unwrap_or_else(|_| vec![text]);
        for message in batch.into_iter().filter(|message| !message.is_empty()) {
            if !message.starts_with('{') || json::check_syntax(message).is_err() {
                self.log(&format!("the server sent something that is not JSON-RPC: {message}")).await;
                continue;
            }
            let [id, method] = json::members(message, ["id", "method"]).unwrap_or_default();
            let id = id.and_then(Id::parse).filter(|_| method.is_none());
            match id.and_then(|id| lock(&self.open).remove(&id)) {
                Some(waiter) => _ = waiter.send(message.into()),
                // The daemon checks every message, and drops an answer that nobody waits for.
                None => self.emit(message).await,
            }
        }
    }

    /// Sends a JSON object to the daemon. Its line breaks can only be whitespace, because it is valid JSON.
    pub async fn emit(&self, message: &str) {
        let _ = self.output.send(message.replace(['\r', '\n'], " ") + "\n").await;
    }

    pub async fn report(&self, event: Event) {
        let _ = self.output.send(format!("{EVENT_MARK}{}", to_line(&event))).await;
    }

    pub async fn log(&self, text: &str) {
        self.report(Event::Log(text.chars().take(MAX_LOGGED_CHARS).collect())).await;
    }
}
