//! The handle to one instance of an MCP server, which is a single start of it on its own `Transport`.
//! `session` sends requests through the handle, and `supervisor` runs the instance until it has ended.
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
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::checker::Checker;
use super::open_call::OpenCall;
use super::outcome::Answer;
use super::transport::{EndInfo, Transport};
use super::verdict_cache::VerdictCache;
use super::{methods, queue};
use sandboxd_config::{McpEntry, OnTimeout};
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, limits, lock};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, Id, Message};

/// A handle to one instance of a server.
pub struct ServerInstance {
    /// How many instances the session has had before this one.
    pub generation: u64,
    pub transport: Box<dyn Transport>,
    /// Whether the client's whole setup has been replayed to this instance.
    pub is_restored: AtomicBool,
    pub verdict_cache: VerdictCache,
    pub checker: Checker,
    pub traffic: Mutex<Traffic>,
    /// The lines to write to the server's stdin. `None` closes stdin.
    input: queue::Sender<Option<Bytes>>,
    /// How long the server may leave its stdin unread before it is stopped.
    write_timeout: Duration,
    /// Wakes `supervisor`, which then checks that the server still answers.
    pub call_was_canceled: Notify,
    /// Canceled if some of the output that the server wrote during a restart of the daemon is missing.
    pub output_was_lost: CancellationToken,
    phase: watch::Sender<Phase>,
}

/// The requests between sandboxd and one instance, in both directions.
#[derive(Default)]
pub struct Traffic {
    /// The requests that the server has yet to answer.
    pub waiting: HashMap<Id, oneshot::Sender<WaitResult>>,
    /// The server's own requests that the client has yet to answer, by the ids that the client sees.
    pub server_requests: HashSet<Id>,
    /// The tool calls among `waiting` that another daemon could finish.
    pub open_calls: HashMap<Id, OpenCall>,
    /// How many answers the server has sent.
    pub answer_count: u64,
    /// Whether the server has been sent any request besides those that a client sends just to connect.
    pub is_used: bool,
}

#[derive(Clone)]
enum Phase {
    Running,
    /// The text says why sandboxd stops the server. It is empty once the server's call is over.
    Stopping(String),
    Ended(EndInfo),
}

/// What ends the wait of a [`PendingRequest`].
pub enum WaitResult {
    Answer(Answer),
    /// The answer was invalid, or the server has ended. The text says which.
    Lost(String),
    /// A remote server has refused the request, or could not be reached.
    NotRun(Error),
    /// The client has canceled the request.
    Canceled,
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
    /// Returns the handle of an instance that has just been started, and the queue of lines for its stdin.
    pub fn new(
        transport: Box<dyn Transport>,
        entry: &McpEntry,
        generation: u64,
    ) -> (Arc<Self>, queue::Receiver<Option<Bytes>>) {
        let (input, queued) = queue::new();
        let server = Arc::new(Self {
            generation,
            transport,
            is_restored: false.into(),
            verdict_cache: VerdictCache::default(),
            checker: Checker::default(),
            traffic: Mutex::default(),
            input,
            write_timeout: entry.timeout().max(entry.start_timeout),
            call_was_canceled: Notify::new(),
            output_was_lost: CancellationToken::new(),
            phase: watch::Sender::new(Phase::Running),
        });
        (server, queued)
    }

    /// Sends a request. Fails if its id is in use, or if too many requests are open.
    pub async fn request(self: &Arc<Self>, request: Message) -> Result<PendingRequest> {
        let id = request.id().cloned().ok_or_else(|| Error::invalid("id", "it is missing"))?;
        let pending_request = self.expect_answer(id, &request.method)?;
        self.write(request.into_line()).await;
        Ok(pending_request)
    }

    /// Sends a request of sandboxd's own, whose answer is read and discarded.
    pub fn send_and_forget(&self, request: Message) {
        lock(&self.traffic).waiting.extend(request.id().map(|id| (id.clone(), oneshot::channel().0)));
        self.try_write(request.into_line());
    }

    /// Registers a request without sending it.
    pub fn expect_answer(self: &Arc<Self>, id: Id, method: &str) -> Result<PendingRequest> {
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
            *is_used |= methods::counts_as_use(method);
        }
        Ok(PendingRequest { server: self.clone(), id, is_tool_call: method == CALL_TOOL, receiver })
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

    /// Applies the entry's `on_timeout` to a request that got no answer, and returns a description of what
    /// happened. `request` names the request in that description.
    pub async fn handle_timeout(&self, entry: &McpEntry, request: &str, limit: Duration) -> String {
        let cause = format!("{request} timed out after {}", format_duration(limit));
        match entry.on_timeout {
            OnTimeout::Cancel => {
                format!("{cause}; the server was only asked to cancel it, so its work may continue")
            }
            OnTimeout::Kill => {
                self.stop(&cause);
                self.ended().await.why
            }
        }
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

    /// Waits until the instance is no longer in the phase `Running`.
    pub async fn stop_requested(&self) {
        drop(self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Running)).await);
    }

    /// Records that the server's call is over. Returns why sandboxd stopped the server, if sandboxd did.
    pub fn mark_call_over(&self) -> Option<String> {
        match self.phase.send_replace(Phase::Stopping(String::new())) {
            Phase::Stopping(cause) => Some(cause),
            _ => None,
        }
    }

    /// Records that the instance's Run has been destroyed, which fails all its pending requests.
    pub fn mark_ended(&self, end: EndInfo) {
        self.phase.send_replace(Phase::Ended(end));
    }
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

    /// Waits for the answer to one of sandboxd's own requests. Returns `None` if the request is canceled or
    /// `limit` passes first. If the answer was lost, `failed` turns the reason into the error.
    pub async fn answer_within(
        &mut self,
        limit: Duration,
        failed: impl FnOnce(String) -> Error,
    ) -> Option<Result<Message>> {
        match timeout(limit, self.wait()).await.ok()? {
            WaitResult::Answer(answer) => Some(Ok(answer.message)),
            WaitResult::Lost(why) => Some(Err(failed(why))),
            WaitResult::NotRun(error) => Some(Err(self.server.finish_refusal(error).await)),
            WaitResult::Canceled => None,
        }
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.receiver.close();
        let Traffic { waiting, open_calls, .. } = &mut *lock(&self.server.traffic);
        open_calls.remove(&self.id);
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
