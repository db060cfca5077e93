//! One instance of a server, and the task that passes its messages to and from HTTP requests.
//!
//! A session belongs to one client that has sent `initialize`, or is shared by all the stateless clients that
//! one user has for one resource.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::StatusCode;
use sandboxd_model::lock;
use sandboxd_parsers::jsonrpc::{CALL_TOOL, CANCELLED, INITIALIZE, Id, LISTEN, Line, Message};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::capacity::Capacity;
use crate::refusal::{Refusal, Result};
use crate::servers::{Channels, LARGE_LINE_BYTES};
use crate::sessions::Owner;
use crate::stateless::ServerFacts;
use crate::streams::{Action, Event, Streams};

/// The session stops reading from its server while this many bytes wait for its clients.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
/// The memory that a waiting message takes in addition to its text.
const MESSAGE_OVERHEAD_BYTES: usize = 256;
/// How long a server has to finish after its input has been closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Session {
    pub owner: Owner,
    pub facts: ServerFacts,
    /// This is canceled when the session ends.
    pub ending: CancellationToken,
    is_shared: bool,
    input: mpsc::Sender<Bytes>,
    state: Mutex<State>,
}

struct State {
    streams: Streams,
    usage: Usage,
    /// What a request gets once the session has ended.
    ended: Option<Refusal>,
}

impl State {
    fn refusal_after_end(&self) -> Refusal {
        self.ended.clone().unwrap_or_else(|| Refusal::outcome_unknown("the session has ended"))
    }
}

/// What `sessions` needs to know to decide which sessions end.
#[derive(Clone, Copy)]
pub struct Usage {
    pub open_exchanges: usize,
    pub last_used: Instant,
    pub has_called_tool: bool,
    pub had_standalone_stream: bool,
}

/// The receiving end of one stream.
pub struct Exchange {
    session: Arc<Session>,
    number: u64,
    events: mpsc::UnboundedReceiver<Event>,
    /// The client's id of the request. This is `None` for the standalone stream.
    pub client_id: Option<Id>,
    /// Whether the request is canceled if the exchange ends first. Only the stateless revision says that a
    /// client cancels by disconnecting.
    pub cancels_on_drop: bool,
    /// Whether the stream only delivers notifications, and has no answer to wait for.
    pub is_endless: bool,
    is_handshake: bool,
}

impl Session {
    /// Starts the server in the background. If that fails, the session's requests get the error.
    pub fn start(capacity: Arc<Capacity>, owner: Owner, is_shared: bool) -> Arc<Self> {
        let (input, lines) = mpsc::channel(1);
        let last_used = Instant::now();
        let usage =
            Usage { open_exchanges: 0, last_used, has_called_tool: false, had_standalone_stream: false };
        let state = State { streams: Streams::new(is_shared), usage, ended: None }.into();
        let (facts, ending) = Default::default();
        let session = Arc::new(Self { owner, facts, is_shared, input, ending, state });
        tokio::spawn(session.clone().run(capacity, lines));
        session
    }

    async fn run(self: Arc<Self>, capacity: Arc<Capacity>, mut lines: mpsc::Receiver<Bytes>) {
        let Owner { subject, resource } = &self.owner;
        let (Channels { input, mut output }, _slot) = match capacity.connect(&self).await {
            Ok(connected) => connected,
            Err(refusal) => return self.end_with(refusal),
        };
        tracing::info!(subject, path = resource.path(), "a session has started");
        let write = async {
            while let Some(line) = lines.recv().await {
                _ = input.send(line).await;
            }
        };
        let read = async {
            let budget = Arc::new(Semaphore::new(MAX_OUTPUT_BYTES));
            while let Some(line) = output.next().await.transpose()? {
                self.receive(&line, &budget).await;
                // A large line counts against its user for as long as it exists, so keep it until it is sent.
                if line.len() > LARGE_LINE_BYTES {
                    drop(budget.acquire_many(MAX_OUTPUT_BYTES as u32).await);
                }
            }
            Ok::<_, String>(())
        };
        tokio::select! {
            outcome = read => self.end(&outcome.err().unwrap_or("the server has ended".into())),
            () = write => {}
            () = self.ending.cancelled() => {}
        }
        drop((input, lines));
        _ = timeout(EXIT_TIMEOUT, output.count()).await;
    }

    async fn receive(&self, line: &[u8], budget: &Arc<Semaphore>) {
        let cost = (line.len() + MESSAGE_OVERHEAD_BYTES).min(MAX_OUTPUT_BYTES);
        let Ok(permit) = budget.clone().acquire_many_owned(cost as u32).await else { return };
        // The daemon has refused every invalid line of the server's. An error with no id has no stream.
        let Ok(message) = Message::parse(&Line::Whole(line.into())) else { return };
        let mut state = lock(&self.state);
        match state.streams.deliver(message, permit) {
            Action::None => {}
            Action::AnswerServer(line) => self.send_later(line),
            Action::End => self.end_locked(&mut state, Refusal::outcome_unknown("the handshake has failed")),
        }
    }

    /// Sends a request to the server. Dropping the future before it is ready sends nothing. `memory` is
    /// held until the request has been answered or canceled.
    pub async fn request(
        self: &Arc<Self>,
        request: Message,
        memory: Option<OwnedSemaphorePermit>,
    ) -> Result<Exchange> {
        let client_id = request.id().cloned().ok_or_else(|| Refusal::invalid("the message has no id"))?;
        let slot = self.input.reserve().await;
        let (mut state, (sender, events)) = (lock(&self.state), mpsc::unbounded_channel());
        let (Ok(slot), None) = (slot, &state.ended) else { return Err(state.refusal_after_end()) };
        let (number, request) = state.streams.open_for(request, client_id.clone(), sender, memory)?;
        state.usage.has_called_tool |= request.method == CALL_TOOL;
        let mut exchange = self.exchange(&mut state, number, events);
        (exchange.client_id, exchange.is_handshake) = (Some(client_id), request.method == INITIALIZE);
        exchange.is_endless = request.method == LISTEN;
        slot.send(request.into_line());
        Ok(exchange)
    }

    /// Sends a notification or a response to the server.
    pub async fn tell(&self, message: Message) -> Result<()> {
        let slot = self.input.reserve().await;
        let mut state = lock(&self.state);
        let (Ok(slot), None) = (slot, &state.ended) else { return Err(state.refusal_after_end()) };
        if message.method == CANCELLED {
            state.streams.close_canceled(&message);
        }
        slot.send(message.into_line());
        Ok(())
    }

    pub fn open_standalone_stream(self: &Arc<Self>) -> Result<Exchange> {
        let (mut state, (sender, events)) = (lock(&self.state), mpsc::unbounded_channel());
        if state.ended.is_some() {
            return Err(state.refusal_after_end());
        }
        state.usage.had_standalone_stream = true;
        let number = state.streams.open_standalone(sender);
        Ok(self.exchange(&mut state, number, events))
    }

    fn exchange(
        self: &Arc<Self>,
        state: &mut State,
        number: u64,
        events: mpsc::UnboundedReceiver<Event>,
    ) -> Exchange {
        state.usage.open_exchanges += 1;
        let (session, cancels_on_drop) = (self.clone(), self.is_shared);
        Exchange {
            session,
            number,
            events,
            client_id: None,
            cancels_on_drop,
            is_endless: true,
            is_handshake: false,
        }
    }

    fn send_later(&self, line: Bytes) {
        let input = self.input.clone();
        tokio::spawn(async move { input.send(line).await });
    }

    pub fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    pub fn mark_used(&self) {
        lock(&self.state).usage.last_used = Instant::now();
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_cancelled()
    }

    /// Stops the server, and fails the open requests. `why` is a clause for their error.
    pub fn end(&self, why: &str) {
        self.end_with(Refusal::outcome_unknown(why));
    }

    pub fn end_with(&self, refusal: Refusal) {
        self.end_locked(&mut lock(&self.state), refusal);
    }

    fn end_locked(&self, state: &mut State, refusal: Refusal) {
        if state.ended.is_none() {
            let Owner { subject, resource } = &self.owner;
            let why = refusal.cause();
            tracing::info!(subject, path = resource.path(), why, "a session has ended");
            self.ending.cancel();
            state.streams.fail_all(&refusal);
            state.ended = Some(refusal);
        }
    }
}

impl Exchange {
    pub async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or(Event::Closed)
    }

    /// Waits for the answer to one of the gateway's own requests.
    pub async fn answer(mut self) -> Result<Message> {
        let no_answer = || Refusal::new(StatusCode::BAD_GATEWAY, "the server gave no answer");
        loop {
            match self.next().await {
                Event::Message(_) => {}
                Event::Answer { line, .. } => {
                    return Message::parse(&Line::Whole(line.into())).map_err(|_| no_answer());
                }
                Event::Failed(refusal) => return Err(refusal),
                Event::Closed => return Err(no_answer()),
            }
        }
    }

    pub fn has_session_ended(&self) -> bool {
        // The lock waits for the delivery that may be ending the session.
        lock(&self.session.state).ended.is_some()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut state = lock(&self.session.state);
        state.usage.open_exchanges -= 1;
        state.usage.last_used = Instant::now();
        if !self.is_handshake && !self.cancels_on_drop {
            return state.streams.abandon(self.number);
        }
        match state.streams.close(self.number) {
            Some(_) if self.is_handshake => {
                let refusal = Refusal::outcome_unknown("the client has left during the handshake");
                self.session.end_locked(&mut state, refusal);
            }
            Some(id) => {
                self.session.send_later(Message::cancellation(&id, "the client's stream has ended"));
            }
            None => {}
        }
    }
}
