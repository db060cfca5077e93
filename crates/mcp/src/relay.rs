//! Relays between a caller's own MCP client and a session. The client does its own handshake and its messages
//! pass unchanged, except that sandboxd refuses some requests itself.
//!
//! The API calls [`Relay::next`] for what to send to the client. `relay_input` handles the other direction.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use super::launch::Launch;
use super::position::Position;
use super::relay_input::{ToolCallGate, forward_input};
use super::session::Session;
use super::shared_state::ClientLine;
use super::{Servers, queue};
use sandboxd_model::{Error, Reason, Result, lock};
use sandboxd_parsers::jsonrpc::Id;

/// The pause between two sends of the log, so that most of a flood is dropped and not sent to the client.
const LOG_PAUSE: Duration = Duration::from_millis(50);
const CHUNK_BYTES: usize = 256 << 10;

/// One item for a relayed client.
pub enum RelayOutput {
    /// The first item of a resumable session. It lists the client's open requests that will get an answer.
    Resumable { session_id: String, continued_requests: Vec<Id> },
    /// Bytes of the JSON-RPC stream.
    Data(Bytes),
    /// Lines of the session's log.
    Log(String),
}

/// The output side of a relayed session. Dropping it closes the session, once no call holds the session open.
pub struct Relay {
    session: Arc<Session>,
    /// The item `Resumable`, until it has been sent.
    first: Option<RelayOutput>,
    lines: queue::Receiver<ClientLine>,
    /// The position of the last line that was taken from `lines`.
    position: Position,
    /// The rest of a line that is being sent in chunks.
    unsent: Bytes,
    log_position: usize,
    /// The earliest time at which more of the log may be sent.
    next_log_time: Instant,
    input_task: InputTask,
}

/// The state of the task that forwards the client's input.
enum InputTask {
    Running(JoinHandle<Result<()>>),
    Done(Result<()>),
}

impl Servers {
    /// Opens a session for a caller's own MCP client, and starts its server. `input` is what the client
    /// writes.
    pub async fn relay(
        self: &Arc<Self>,
        owner: &str,
        launch: Launch,
        is_resumable: bool,
        gate: Arc<dyn ToolCallGate>,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Relay> {
        let (client, lines) = queue::new();
        let (session, close_guard) = self.open(owner, launch, Some(client))?;
        session.server().await?;
        let relay =
            Relay::start(session, lines, gate, input, is_resumable.then(Vec::new), Position::default()).await;
        close_guard.disarm();
        Ok(relay)
    }
}

impl Relay {
    /// Begins to forward the client's input. The session is resumable if there is a list of
    /// `continued_requests`.
    pub(super) async fn start(
        session: Arc<Session>,
        lines: queue::Receiver<ClientLine>,
        gate: Arc<dyn ToolCallGate>,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
        continued_requests: Option<Vec<Id>>,
        position: Position,
    ) -> Self {
        let first = continued_requests.map(|continued_requests| RelayOutput::Resumable {
            session_id: session.id().into(),
            continued_requests,
        });
        if first.is_some() {
            session.make_resumable().await;
        }
        let input_task = InputTask::Running(tokio::spawn(forward_input(session.clone(), gate, input)));
        Self {
            session,
            first,
            lines,
            position,
            unsent: Bytes::new(),
            log_position: 0,
            next_log_time: Instant::now(),
            input_task,
        }
    }

    /// Returns the position from which the client can resume once it has the last item. It is empty in the
    /// middle of a line, and in a session that is not resumable.
    pub fn position(&self) -> Bytes {
        let is_wanted = self.unsent.is_empty() && self.session.is_resumable();
        if is_wanted { self.position.encode() } else { Bytes::new() }
    }

    /// Returns the next item for the client, or `None` once the session has ended.
    pub async fn next(&mut self) -> Result<Option<RelayOutput>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let log = &self.session.shared.log;
        while self.unsent.is_empty() {
            let running_task = match &mut self.input_task {
                InputTask::Running(task) => task,
                InputTask::Done(outcome) => {
                    let rest = log.read(&mut self.log_position);
                    return if rest.is_empty() {
                        outcome.clone().map(|()| None)
                    } else {
                        Ok(Some(RelayOutput::Log(rest)))
                    };
                }
            };
            let (position, due) = (self.log_position, self.next_log_time);
            tokio::select! {
                biased;
                Some(line) = self.lines.next() => (self.unsent, self.position) = line,
                // Stopping can take seconds. Whatever the client sent in that time would be lost.
                () = self.session.shared.suspended.cancelled() => {
                    return Err(Error::new(Reason::Draining, "the daemon is stopping").with("interrupted", "true"));
                }
                () = async { log.wait_for_lines(position).await; sleep_until(due).await } => {
                    self.next_log_time = Instant::now() + LOG_PAUSE;
                    let latest = *lock(&self.session.shared.position);
                    if latest.generation == self.position.generation {
                        self.position.stderr = latest.stderr;
                    }
                    return Ok(Some(RelayOutput::Log(log.read(&mut self.log_position))));
                }
                outcome = running_task => self.input_task = InputTask::Done(outcome.map_err(anyhow::Error::from)?),
            }
        }
        Ok(Some(RelayOutput::Data(self.unsent.split_to(self.unsent.len().min(CHUNK_BYTES)))))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.session.shared.suspended.is_cancelled() {
            return;
        }
        let session = self.session.clone();
        tokio::spawn(async move {
            session.keep_open.wait().await;
            session.closing.cancel();
        });
    }
}
