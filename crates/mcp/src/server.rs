//! One instance of an MCP server: a single start of it, in a Run of its own. `session` starts instances and
//! sends them requests. One task, [`ServerInstance::supervise`], runs each instance until it has ended.
//!
//! ```text
//!           its output ends (it exited or crashed),
//!           or `stop` is called (TERM, then KILL)               its Run is destroyed
//! Running ───────────────────────────────────────────▶ Stopping ────────────────────▶ Ended
//! ```
//!
//! sandboxd calls `stop` when the server is idle, times out or stops reading, and when its session closes.
//! Pending requests fail only in `Ended`, so by the time a caller hears that the server has ended, none of
//! its processes is left.

use std::collections::{HashMap, HashSet};
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::checker::Checker;
use super::reader::Reader;
use super::sandbox::Sandbox;
use super::session::SharedState;
use super::tools::VerdictCache;
use super::{Services, queue, state_loss};
use sandboxd_config::{McpEntry, OnTimeout};
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, limits, lock};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, Id, Message, PING};
use sandboxd_run::{Attachment, Stdin};

/// How long a stopped server's remaining output is still read, in case the client is slow to accept it.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// A handle to one instance of a server.
pub struct ServerInstance {
    /// How many instances the session has had before this one.
    pub generation: u64,
    pub sandbox: Sandbox,
    pub verdict_cache: VerdictCache,
    pub checker: Checker,
    pub(super) traffic: Mutex<Traffic>,
    /// The lines to write to the server's stdin. `None` closes stdin.
    input: queue::Sender<Option<Bytes>>,
    /// How long the server may leave its stdin unread before it is stopped.
    write_timeout: Duration,
    call_was_canceled: Notify,
    phase: watch::Sender<Phase>,
}

/// The requests between sandboxd and one instance, in both directions.
#[derive(Default)]
pub struct Traffic {
    /// The requests that the server has yet to answer.
    pub waiting: HashMap<Id, oneshot::Sender<WaitResult>>,
    /// The server's own requests that the client has yet to answer, by the ids that the client sees.
    pub server_requests: HashSet<Id>,
    /// How many answers the server has sent.
    pub answer_count: u64,
    /// Whether the server has been sent any request besides those that a client sends just to connect.
    is_used: bool,
}

#[derive(Clone)]
enum Phase {
    Running,
    /// The text says why sandboxd stops the server. It is empty once the server's call is over.
    Stopping(String),
    Ended(EndInfo),
}

/// Why an instance has ended.
#[derive(Clone)]
pub struct EndInfo {
    /// A sentence that starts with "the server".
    pub why: String,
    /// Whether the server ended without being stopped by sandboxd, and other than by exiting with status 0.
    pub is_failure: bool,
}

/// What ends the wait of a [`PendingRequest`].
pub enum WaitResult {
    Answer(Answer),
    /// The answer was invalid, or the server has ended. The text says which.
    Lost(String),
    /// The client has canceled the request.
    Canceled,
}

/// The server's JSON-RPC response to a request: a result or an error.
pub struct Answer {
    pub message: Message,
    /// Nothing more is read from the server until this is dropped, so that its messages stay in order.
    pub order_guard: oneshot::Sender<()>,
}

/// A request that has been sent to an instance. If this is dropped before the answer to a tool call arrives,
/// the server is told to cancel the call.
pub struct PendingRequest {
    pub server: Arc<ServerInstance>,
    id: Id,
    is_tool_call: bool,
    receiver: oneshot::Receiver<WaitResult>,
}

impl ServerInstance {
    pub async fn start(services: &Services, shared: &Arc<SharedState>, generation: u64) -> Result<Arc<Self>> {
        let sandbox = Sandbox::start(services, &shared.log.owner, &shared.launch).await?;
        shared.log.note(format_args!("started in Run {}", sandbox.run.id));
        let (output, stdin) = (
            sandbox.call.clone().attach([0, 0], true, String::new()).await?,
            sandbox.call.stream_stdin().await,
        );
        let (input, queued) = queue::new();
        let entry = &shared.launch.entry;
        let server = Arc::new(Self {
            generation,
            sandbox,
            verdict_cache: VerdictCache::default(),
            checker: Checker::default(),
            traffic: Mutex::default(),
            input,
            write_timeout: entry.timeout().max(entry.start_timeout),
            call_was_canceled: Notify::new(),
            phase: watch::Sender::new(Phase::Running),
        });
        tokio::spawn(server.clone().supervise(shared.clone(), output, stdin, queued));
        Ok(server)
    }

    /// Sends a request. Fails if its id is in use, or if too many requests are open.
    pub async fn request(self: &Arc<Self>, request: Message) -> Result<PendingRequest> {
        let id = request.id().cloned().ok_or_else(|| Error::invalid("id", "it is missing"))?;
        let (sender, receiver) = oneshot::channel();
        {
            let Traffic { waiting, is_used, .. } = &mut *lock(&self.traffic);
            if waiting.contains_key(&id) {
                return Err(Error::invalid("id", "a request with that id is still open; use another"));
            } else if waiting.len() >= limits::MCP_OPEN_REQUESTS {
                let problem =
                    format!("{} requests are open already; wait for some", limits::MCP_OPEN_REQUESTS);
                return Err(Error::new(Reason::ServerBusy, problem));
            }
            waiting.insert(id.clone(), sender);
            *is_used |= state_loss::counts_as_use(&request.method);
        }
        let pending_request =
            PendingRequest { server: self.clone(), id, is_tool_call: request.method == CALL_TOOL, receiver };
        self.write(request.into_line()).await;
        Ok(pending_request)
    }

    /// Queues a line for the server's stdin. Stops the server if the queue stays full for too long.
    pub async fn write(&self, line: Bytes) {
        if timeout(self.write_timeout, self.input.send(line.len(), Some(line))).await.is_err() {
            self.stop("it did not read its input");
        }
    }

    /// Queues a line without waiting, or drops it if the queue is full. Use it for lines that matter little
    /// to a server that is not reading.
    pub fn try_write(&self, line: Bytes) {
        self.input.try_send(line.len(), Some(line));
    }

    pub async fn close_input(&self) {
        self.input.send(0, None).await;
    }

    /// Ends the wait for a request that the client has canceled.
    pub fn mark_canceled(&self, id: &Id) {
        if let Some(waiter) = lock(&self.traffic).waiting.remove(id) {
            let _ = waiter.send(WaitResult::Canceled);
        }
    }

    pub fn has_answered(&self) -> bool {
        lock(&self.traffic).answer_count > 0
    }

    pub fn is_running(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Running)
    }

    /// Stops the server if it has never answered, and returns whether that was so. Call this once the
    /// server's `start_timeout` has passed.
    pub fn stop_if_never_answered(&self, start_timeout: Duration) -> bool {
        let never_answered = !self.has_answered();
        if never_answered {
            self.stop(&format!(
                "it did not answer within its start_timeout of {}",
                format_duration(start_timeout)
            ));
        }
        never_answered
    }

    /// Begins to stop the server. Only the first `cause` is kept.
    pub fn stop(&self, cause: &str) {
        self.phase.send_if_modified(|phase| {
            let is_first = matches!(phase, Phase::Running);
            if is_first {
                *phase = Phase::Stopping(cause.into());
            }
            is_first
        });
    }

    /// Waits until the server has ended and its Run has been destroyed.
    pub async fn ended(&self) -> EndInfo {
        let mut phase = self.phase.subscribe();
        loop {
            if let Phase::Ended(end) = &*phase.borrow_and_update() {
                return end.clone();
            }
            // The sender is part of `self`, so it cannot have gone.
            let _ = phase.changed().await;
        }
    }

    /// Moves the server's input and output until it exits or is stopped, and then destroys its Run.
    async fn supervise(
        self: Arc<Self>,
        shared: Arc<SharedState>,
        output: Attachment,
        stdin: Result<Stdin>,
        queued: queue::Receiver<Option<Bytes>>,
    ) {
        let mut reader = Reader::new(&self, &shared);
        let handle_stop = async {
            drop(self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Running)).await);
            let _ = self.sandbox.call.cancel().await;
            sleep(DRAIN_TIMEOUT).await;
        };
        let background = async {
            let idle = shared
                .activity
                .when_idle_for(shared.launch.entry.idle_timeout, || self.stop_if_unused(&shared));
            // A write fails if the server has ended or has closed its stdin. The error is ignored, because
            // the end of the output or a timeout will reveal either.
            let _ = tokio::join!(
                idle,
                write_stdin(stdin, queued),
                self.sandbox.keep_alive(),
                self.stop_if_stuck(&shared.launch.entry)
            );
            pending().await
        };
        tokio::select! {
            () = reader.read(output) => {}
            () = handle_stop => {}
            () = background => {}
        }

        let cause = match self.phase.send_replace(Phase::Stopping(String::new())) {
            Phase::Stopping(cause) => Some(cause),
            _ => None,
        };
        let mut end = self.sandbox.explain_end(cause, &shared.launch, &reader.finish());
        if let Err(error) = self.sandbox.run.destroy().await
            && error.reason != Reason::StateDiskFull
        {
            end.why =
                format!("the server may still be running, because its Run cannot be destroyed: {error}");
        }
        self.checker.stop().await;
        shared.log.note(&end.why);
        let server_requests = std::mem::take(&mut lock(&self.traffic).server_requests);
        server_requests
            .iter()
            .for_each(|id| shared.try_send_to_client(Message::cancellation(id, "the server has ended")));
        self.phase.send_replace(Phase::Ended(end));
    }

    /// Stops an idle server, unless it keeps state and has been used. Stopping such a server would lose its
    /// state, and the updates that its client has subscribed to.
    fn stop_if_unused(&self, shared: &SharedState) {
        let is_used = lock(&self.traffic).is_used;
        let has_listeners = !lock(&shared.setup).listens.is_empty();
        if !shared.launch.entry.keeps_state || !(is_used || has_listeners) {
            self.stop("it was idle");
        }
    }

    /// Pings the server after each canceled tool call, and stops it if it answers nothing at all within the
    /// timeout. A server need not answer a canceled call, so without the ping, a client that always cancels
    /// before the timeout would keep a stuck server forever.
    async fn stop_if_stuck(self: &Arc<Self>, entry: &McpEntry) {
        if matches!(entry.on_timeout, OnTimeout::Cancel) {
            return;
        }
        loop {
            self.call_was_canceled.notified().await;
            let answer_count = lock(&self.traffic).answer_count;
            if let Ok(ping) = Message::request(PING, "{}")
                && let Ok(mut pending_request) = self.request(ping).await
                && timeout(entry.timeout(), pending_request.wait()).await.is_err()
                && lock(&self.traffic).answer_count == answer_count
            {
                let limit = format_duration(entry.timeout());
                self.stop(&format!("it did not answer for {limit} after a tool call was canceled"));
            }
        }
    }
}

/// Writes the queued lines to the server's stdin, and then closes it.
async fn write_stdin(stdin: Result<Stdin>, mut queued: queue::Receiver<Option<Bytes>>) -> Result<()> {
    let mut stdin = stdin?;
    while let Some(Some(line)) = queued.next().await {
        stdin.write(line).await?;
    }
    stdin.close().await
}

impl PendingRequest {
    /// Waits until the request is answered or canceled, or the server has ended.
    pub async fn wait(&mut self) -> WaitResult {
        let result = tokio::select! {
            biased;
            Ok(result) = &mut self.receiver => result,
            end = self.server.ended() => WaitResult::Lost(end.why),
        };
        if self.is_tool_call && matches!(result, WaitResult::Canceled) {
            self.server.call_was_canceled.notify_one();
        }
        result
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.receiver.close();
        let waiting = &mut lock(&self.server.traffic).waiting;
        // Once this request has been answered, another may reuse its id. The entry is only ours if it is
        // closed.
        if waiting.get(&self.id).is_some_and(oneshot::Sender::is_closed) {
            waiting.remove(&self.id);
            if self.is_tool_call {
                self.server.try_write(Message::cancellation(&self.id, "nobody waits for it any more"));
                self.server.call_was_canceled.notify_one();
            }
        }
    }
}
