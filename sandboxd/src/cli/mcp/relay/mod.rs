//! The client's end of a relayed MCP session, for `mcp run` and `mcp gateway`. It passes lines to and from a
//! `RelayMcp` stream, and resumes the session if the daemon restarts.
//!
//! The daemon makes every decision about a message. This module only looks at ids, in `open_requests`, so
//! that each request gets an answer even if the daemon does not give one. `stdio` is `mcp run` itself.

mod line_buffer;
mod open_requests;
pub mod stdio;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use sandboxd_proto::v1::{self, relay_mcp_request, relay_mcp_response};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use self::line_buffer::LineBuffer;
use self::open_requests::{OpenRequests, Remedy};
use crate::cli::client::Client;
use crate::cli::errors::{describe_status, error_reason, is_interruption};
use crate::cli::requests::RECONNECT_TIMEOUT;
use sandboxd_model::lock;

const CHUNK_BYTES: usize = 256 << 10;
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// The pause between attempts once the daemon has been away for [`RECONNECT_TIMEOUT`].
const SLOW_RETRY_DELAY: Duration = Duration::from_secs(1);
const RESTARTED: &str = "The request's outcome is unknown; check its effects before you repeat it. What happened: \
                         the sandboxd daemon was restarted while the request was open";
const UNREACHABLE: &str = "The request's outcome is unknown; check its effects before you repeat it. What \
                           happened: the connection to the sandboxd daemon broke, and it has not come back";
const NOT_SENT: &str =
    "The request was not sent, because the sandboxd daemon cannot be reached. Try again later.";

/// One item from a relayed session.
pub enum RelayEvent {
    /// A whole line for the MCP client, with its newline.
    Line(Bytes),
    /// Lines of the session's log.
    Log(String),
}

pub struct Relay {
    client: Client,
    launch: v1::McpLaunch,
    own_keys: bool,
    /// Limits the large lines that this session and others have in memory together.
    large_lines: Option<Arc<Semaphore>>,
    /// It is empty if the session cannot be resumed, as with a private daemon.
    session_id: String,
    position: Bytes,
    open_requests: Mutex<OpenRequests>,
    input: mpsc::Receiver<Bytes>,
    events: mpsc::Sender<Result<RelayEvent>>,
}

/// One `RelayMcp` stream.
struct Connection {
    requests: mpsc::Sender<v1::RelayMcpRequest>,
    responses: Streaming<v1::RelayMcpResponse>,
}

impl Relay {
    /// Starts a session, and returns the channels for the client's lines and for the events.
    ///
    /// Dropping the sender ends the server's input, and dropping the receiver ends the session at once. The
    /// events end when the session does, with an error as the last one if it failed.
    pub async fn start(
        client: &Client,
        launch: v1::McpLaunch,
        own_keys: bool,
        large_lines: Option<Arc<Semaphore>>,
    ) -> Result<(mpsc::Sender<Bytes>, mpsc::Receiver<Result<RelayEvent>>)> {
        let ((lines, input), (events, receiver)) = (mpsc::channel(1), mpsc::channel(1));
        let relay = Self {
            client: client.clone(),
            launch,
            own_keys,
            large_lines,
            session_id: String::new(),
            position: Bytes::new(),
            open_requests: Mutex::default(),
            input,
            events: events.clone(),
        };
        let connection = relay.connect().await?;
        tokio::spawn(async move {
            tokio::select! {
                outcome = relay.run(connection) => if let Err(status) = outcome {
                    let _ = events.send(Err(status.into())).await;
                },
                () = events.closed() => {}
            }
        });
        Ok((lines, receiver))
    }

    async fn connect(&self) -> Result<Connection, Status> {
        let (requests, outgoing) = mpsc::channel(2);
        let mut stream = tonic::Request::new(ReceiverStream::new(outgoing));
        // A fleet's proxy chooses the node by these headers.
        let home = if self.own_keys { &self.launch.server[..] } else { "" };
        for (name, value) in [("sandboxd-mcp-home", home), ("sandboxd-mcp-session", &self.session_id)] {
            if let Some(value) = value.parse().ok().filter(|_| !value.is_empty()) {
                stream.metadata_mut().insert(name, value);
            }
        }
        let resume = v1::McpResume {
            session_id: self.session_id.clone(),
            position: self.position.clone(),
            open_request_ids: lock(&self.open_requests).ids(),
        };
        let part = Some(relay_mcp_request::Part::Launch(self.launch.clone()));
        let _ = requests.send(v1::RelayMcpRequest { part, resume: Some(resume) }).await;
        Ok(Connection { requests, responses: self.client.mcp().relay_mcp(stream).await?.into_inner() })
    }

    /// Relays until the session ends.
    async fn run(mut self, mut connection: Connection) -> Result<(), Status> {
        loop {
            let interruption = match self.exchange(connection).await {
                Err(status) if is_interruption(&status) && !self.session_id.is_empty() => status,
                outcome => return outcome,
            };
            let why = describe_status(&interruption);
            self.log(format!("the connection to the daemon broke, so waiting for it to return: {why}")).await;
            connection = match self.reconnect().await {
                Ok(Some(connection)) => connection,
                Ok(None) => return Err(interruption),
                Err(status) => {
                    self.fail_open_requests(UNREACHABLE).await;
                    // If a daemon ended the stream and kept running, its reason says why the session is gone.
                    let is_cause = error_reason(&interruption).is_some_and(|reason| reason != "DRAINING");
                    return Err(if is_cause { interruption } else { status });
                }
            };
        }
    }

    /// Moves lines in both directions until the stream ends.
    async fn exchange(&mut self, Connection { requests, mut responses }: Connection) -> Result<(), Status> {
        let mut repeats = VecDeque::new();
        if !self.session_id.is_empty() {
            let first = responses.message().await?.and_then(|response| response.part);
            let Some(relay_mcp_response::Part::Resumable(resumable)) = first else {
                // Another attempt would get the same answer.
                self.session_id.clear();
                return Err(Status::failed_precondition("the daemon did not resume the session"));
            };
            let remedies =
                lock(&self.open_requests).take_all_except(&resumable.continued_request_ids, RESTARTED);
            for remedy in remedies {
                match remedy {
                    Remedy::SendAgain(line) => repeats.push_back(line),
                    Remedy::Fail(line) => self.emit(RelayEvent::Line(line)).await,
                }
            }
            repeats.iter().for_each(|line| lock(&self.open_requests).note_sent(line));
        }
        let Self { input, open_requests, events, session_id, position, large_lines, .. } = self;
        let send = async {
            let requests = requests;
            for line in repeats {
                send_line(&requests, line).await;
            }
            // No line is taken from the client once the stream is closed, so that it waits for the next one.
            while let Some(line) = tokio::select! {
                biased;
                () = requests.closed() => None,
                line = input.recv() => line,
            } {
                lock(open_requests).note_sent(&line);
                send_line(&requests, line).await;
            }
            drop(requests);
            std::future::pending::<Infallible>().await
        };
        let receive = async {
            // A line that a broken stream leaves unfinished never reaches the client.
            let mut buffer = LineBuffer::default();
            while let Some(response) = responses.message().await? {
                match response.part {
                    Some(relay_mcp_response::Part::Resumable(resumable)) => {
                        *session_id = resumable.session_id
                    }
                    Some(relay_mcp_response::Part::Log(text)) => {
                        _ = events.send(Ok(RelayEvent::Log(text))).await
                    }
                    Some(relay_mcp_response::Part::Data(data)) => {
                        for piece in data.split_inclusive(|byte| *byte == b'\n') {
                            if let Some(line) = buffer.push(piece, large_lines.as_ref()).await {
                                lock(open_requests).note_received(&line);
                                let _ = events.send(Ok(RelayEvent::Line(line))).await;
                            }
                        }
                    }
                    None => {}
                }
                if !response.position.is_empty() {
                    *position = response.position;
                }
            }
            Ok(())
        };
        tokio::select! {
            outcome = receive => outcome,
            never = send => match never {},
        }
    }

    /// Resumes the session once the daemon is back. Returns `None` if the client leaves first.
    ///
    /// For [`RECONNECT_TIMEOUT`], the client's requests wait. After that, each gets an error at once.
    async fn reconnect(&mut self) -> Result<Option<Connection>, Status> {
        let wait = async {
            while !(self.input.is_closed() && self.input.is_empty() && lock(&self.open_requests).is_empty()) {
                if let Some(connection) = self.try_to_connect().await? {
                    return Ok(Some(connection));
                }
                sleep(RETRY_DELAY).await;
            }
            Ok(None)
        };
        if let Ok(outcome) = timeout(RECONNECT_TIMEOUT, wait).await {
            return outcome;
        }
        self.fail_open_requests(UNREACHABLE).await;
        loop {
            let line = timeout(SLOW_RETRY_DELAY, self.input.recv()).await;
            match line {
                Ok(None) => return Ok(None),
                Ok(Some(line)) => {
                    lock(&self.open_requests).note_sent(&line);
                    self.fail_open_requests(NOT_SENT).await;
                }
                Err(_) => {}
            }
            if let Some(connection) = self.try_to_connect().await? {
                return Ok(Some(connection));
            }
        }
    }

    /// Returns `None` if the daemon cannot be reached.
    async fn try_to_connect(&self) -> Result<Option<Connection>, Status> {
        match self.connect().await {
            Err(status) if is_interruption(&status) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    async fn fail_open_requests(&self, why: &str) {
        let errors = lock(&self.open_requests).fail_all(why);
        for line in errors {
            self.emit(RelayEvent::Line(line)).await;
        }
    }

    async fn log(&self, text: String) {
        self.emit(RelayEvent::Log(format!("sandboxd: {text}\n"))).await;
    }

    async fn emit(&self, event: RelayEvent) {
        let _ = self.events.send(Ok(event)).await;
    }
}

/// Sends a line in chunks. A failure is ignored, because the stream's responses report it too.
async fn send_line(requests: &mpsc::Sender<v1::RelayMcpRequest>, mut line: Bytes) {
    while !line.is_empty() {
        let part = Some(relay_mcp_request::Part::Data(line.split_to(line.len().min(CHUNK_BYTES))));
        let _ = requests.send(v1::RelayMcpRequest { part, resume: None }).await;
    }
}
