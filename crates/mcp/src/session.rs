//! One client's use of one MCP server, across all the server's restarts. Every request from `relay` and from
//! `client` passes through a [`Session`], which starts a server instance whenever one is needed.
//!
//! ```text
//!               a request arrives             the client's setup is replayed
//! No instance ───────────────────▶ Restoring ────────────────────────────────▶ Serving
//!      ▲                               │                                          │
//!      ├────── the replay fails ───────┘                                          │
//!      └────── the instance exits, crashes or is stopped ─────────────────────────┘
//!
//!             `closing` is canceled           the last instance has ended
//! Any state ────────────────────────▶ Closing ────────────────────────────▶ Closed
//! ```
//!
//! No enum holds these states: they follow from `current`, `is_restored` and `closing`. A session closes when
//! it is stopped, when its relayed client leaves, when it has no such client and is idle for its `ttl`, or
//! when a restarted server speaks another revision of MCP.
//!
//! A tool call takes three steps, so that the gate can act between them: [`Session::prepare`],
//! [`PreparedCall::send`] and [`Session::wait_for_outcome`].

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::activity::{Activity, BusyGuard};
use super::client_setup::ClientSetup;
use super::log::SessionLog;
use super::outcome::{self, Outcome};
use super::prompts::PinnedText;
use super::sandbox::explain_denial;
use super::server::{Answer, PendingRequest, ServerInstance, WaitResult};
use super::state_loss::{self, StateTracker};
use super::tool_call::ToolCall;
use super::{Launch, Services, queue};
use sandboxd_config::OnTimeout;
use sandboxd_egress::DenialWatch;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Denials, Error, Reason, Result, RunId, SideEffect, clip, limits, lock};
use sandboxd_parsers::jsonrpc::{
    CALL_TOOL, DISCOVER, GET_PROMPT, INITIALIZE, INITIALIZED, Id, LIST_PROMPTS, LIST_TOOLS, Message, PING,
};
use sandboxd_run::SessionUsageGuard;

/// The most bytes of tool calls that may wait to be sent. A small call counts for a minimum size, so that
/// this also limits the number of calls.
const MAX_QUEUED_BYTES: usize = 2 * limits::MCP_MESSAGE_BYTES;

/// The state that a session shares with each instance of its server.
pub struct SharedState {
    pub launch: Launch,
    pub log: Arc<SessionLog>,
    pub setup: Mutex<ClientSetup>,
    pub activity: Activity,
    /// The queue of lines for the relayed client. It is `None` in a session of typed calls.
    client: Option<queue::Sender<Bytes>>,
}

/// One client's use of one server.
pub struct Session {
    pub(super) services: Arc<Services>,
    pub(super) shared: Arc<SharedState>,
    /// Canceled to end the session.
    pub(super) closing: CancellationToken,
    /// The instance that was started last. It may have ended.
    current: Mutex<Option<Arc<ServerInstance>>>,
    /// Whether the client's whole setup has been replayed to `current`. A task must hold this lock in order
    /// to start an instance.
    is_restored: tokio::sync::Mutex<bool>,
    /// One permit for each byte of [`MAX_QUEUED_BYTES`].
    queue_space: Arc<Semaphore>,
    pub(super) state: StateTracker,
    /// Tracks the calls that must finish even if the client leaves.
    pub(super) keep_open: TaskTracker,
    /// Keeps the record of what the session has spent, so that one budget covers all its instances.
    _usage_guard: SessionUsageGuard,
}

/// Why a request never reached the server.
#[derive(Clone)]
pub enum NotSent {
    /// sandboxd refused the request, or could not start the server.
    Refused(Error),
    /// The server answered a request for its tools or prompts with this JSON-RPC error.
    ListFailed(String),
}

/// Shows that a tool call has passed the session's checks, and holds the instance that it may be sent to.
pub struct PreparedCall {
    server: Arc<ServerInstance>,
    busy: BusyGuard,
    may_leave_state: bool,
}

/// A request that has been sent. Pass it to [`Session::wait_for_outcome`].
pub struct SentRequest {
    pending_request: PendingRequest,
    method: String,
    /// A copy of the request, if it must be recorded in the [`ClientSetup`] when it succeeds.
    to_record: Option<Message>,
    denials: DenialWatch,
    busy: Option<BusyGuard>,
    may_leave_state: bool,
    /// The text that the answer must match, if the request is for a prompt whose text is pinned.
    pinned_text: Option<PinnedText>,
}

impl PreparedCall {
    pub fn run_id(&self) -> RunId {
        self.server.sandbox.run.id.clone()
    }

    pub async fn send(self, call: ToolCall) -> Result<SentRequest> {
        let sent = SentRequest::new(&self.server, call.message, None, Some(self.busy)).await?;
        Ok(SentRequest { may_leave_state: self.may_leave_state, ..sent })
    }
}

impl SentRequest {
    async fn new(
        server: &Arc<ServerInstance>,
        request: Message,
        to_record: Option<Message>,
        busy: Option<BusyGuard>,
    ) -> Result<Self> {
        let (method, denials) = (request.method.clone(), server.sandbox.run.watch_denials());
        let (pending_request, may_leave_state) =
            (server.request(request).await?, state_loss::may_leave_state(&method));
        Ok(Self { pending_request, method, to_record, denials, busy, may_leave_state, pinned_text: None })
    }
}

impl SharedState {
    pub fn has_client(&self) -> bool {
        self.client.is_some()
    }

    /// Queues a line for the relayed client. Returns whether the session has such a client.
    pub async fn send_to_client(&self, line: Bytes) -> bool {
        if let Some(client) = &self.client {
            client.send(line.len(), line).await;
        }
        self.has_client()
    }

    /// Waits until the queue to the relayed client has space.
    pub async fn wait_for_client_capacity(&self) {
        if let Some(client) = &self.client {
            client.wait_for_capacity().await;
        }
    }

    pub fn try_send_to_client(&self, line: Bytes) {
        if let Some(client) = &self.client {
            client.try_send(line.len(), line);
        }
    }
}

impl Session {
    pub(super) fn new(
        services: Arc<Services>,
        launch: Launch,
        log: Arc<SessionLog>,
        client: Option<queue::Sender<Bytes>>,
    ) -> Self {
        let keep_open = TaskTracker::new();
        keep_open.close();
        Self {
            keep_open,
            _usage_guard: services.runs.accounting.retain_session_usage(&log.session_id),
            queue_space: Semaphore::new(MAX_QUEUED_BYTES).into(),
            state: StateTracker::default(),
            services,
            shared: Arc::new(SharedState {
                launch,
                log,
                setup: Mutex::default(),
                activity: Activity::new(),
                client,
            }),
            closing: CancellationToken::new(),
            current: Mutex::default(),
            is_restored: tokio::sync::Mutex::default(),
        }
    }

    pub fn id(&self) -> &str {
        &self.shared.log.session_id
    }

    pub fn launch(&self) -> &Launch {
        &self.shared.launch
    }

    /// Counts a tool call against the limit on unsent calls. Keep the permit until the call has been sent for
    /// the last time, since it may be retried.
    pub fn reserve_queue_space(&self, call: &ToolCall) -> Result<OwnedSemaphorePermit> {
        let size = call.size().clamp(MAX_QUEUED_BYTES / limits::MCP_OPEN_REQUESTS, MAX_QUEUED_BYTES);
        let busy = |_| Error::new(Reason::ServerBusy, "too many calls wait to be sent; wait for some");
        self.queue_space.clone().try_acquire_many_owned(size as u32).map_err(busy)
    }

    /// Starts the server if necessary, and checks the call against the server's tools.
    pub async fn prepare(&self, call: &ToolCall) -> Result<PreparedCall, NotSent> {
        let busy = self.shared.activity.begin();
        let may_leave_state = self.launch().entry.side_effect(&call.tool) != SideEffect::ReadOnly;
        Ok(PreparedCall { server: self.check_call(call).await?, busy, may_leave_state })
    }

    /// Whether the client relies on state that a restarted server would not have.
    pub fn has_state(&self) -> bool {
        self.state.has_state()
    }

    /// Returns a token that keeps the session open, even if its client leaves, until the token is dropped.
    pub fn hold_open(&self) -> TaskTrackerToken {
        self.keep_open.token()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    /// Whether the server instance that was started in `run` is no longer running.
    pub fn instance_has_ended(&self, run: &RunId) -> bool {
        self.running().is_none_or(|server| server.sandbox.run.id != *run)
    }

    /// Sends any request other than a tool call, and starts the server first if necessary.
    pub(super) async fn send(&self, request: Message) -> Result<SentRequest> {
        let busy = (request.method != PING).then(|| self.shared.activity.begin());
        let to_record = lock(&self.shared.setup).must_record(&request)?.then(|| request.clone());
        let server = self.server().await?;
        self.state.check(&server, &request).await?;
        let pinned_text = match request.method == GET_PROMPT {
            true => self.check_prompt_request(&server, &request).await?,
            false => None,
        };
        Ok(SentRequest { pinned_text, ..SentRequest::new(&server, request, to_record, busy).await? })
    }

    /// Waits for the answer to a request, and removes from it whatever the client may not see. Also returns
    /// the egress denials that occurred meanwhile.
    ///
    /// Only a tool call times out after `limit`. Once the server has answered something, any other request
    /// may take as long as the server runs, but in time it stops counting as a use of the session.
    pub async fn wait_for_outcome(&self, sent: SentRequest, limit: Duration) -> (Outcome, Denials) {
        let SentRequest {
            mut pending_request,
            method,
            to_record,
            denials,
            busy,
            may_leave_state,
            pinned_text,
        } = sent;
        let (server, is_call) = (pending_request.server.clone(), method == CALL_TOOL);
        let start_timeout = self.shared.launch.entry.start_timeout;
        let limit = match (is_call, server.has_answered()) {
            (true, _) => limit,
            (false, true) => limit.max(start_timeout),
            (false, false) => start_timeout,
        };
        let result = match timeout(limit, pending_request.wait()).await {
            Ok(result) => Some(result),
            Err(_) if is_call => None,
            Err(_) => {
                server.stop_if_never_answered(limit);
                drop(busy);
                Some(pending_request.wait().await)
            }
        };
        drop(pending_request);

        if may_leave_state && self.launch().entry.keeps_state && matches!(result, Some(WaitResult::Answer(_)))
        {
            self.state.record(&server);
        }
        let outcome = match result {
            Some(WaitResult::Answer(answer)) if !answer.message.is_result() => Outcome::Answer(answer),
            Some(WaitResult::Answer(Answer { message, order_guard })) => {
                let allowed = match (&method[..], pinned_text) {
                    (LIST_TOOLS, _) => self.filter_tools(&server, message).await,
                    (LIST_PROMPTS, _) => self.filter_prompts(message).await,
                    (INITIALIZE | DISCOVER, _) => self.filter_instructions(message).await,
                    (_, Some(pinned)) => pinned.check(&message).map(|()| message),
                    (_, None) => Ok(message),
                };
                match allowed {
                    Ok(message) => {
                        if let Some(request) = to_record {
                            lock(&self.shared.setup).record(request, &message);
                        }
                        Outcome::Answer(Answer { message, order_guard })
                    }
                    Err(why) => Outcome::Lost(why),
                }
            }
            Some(WaitResult::Lost(why)) if is_call => Outcome::Lost(outcome::unknown_outcome_message(&why)),
            Some(WaitResult::Lost(why)) => Outcome::Lost(why),
            Some(WaitResult::Canceled) => Outcome::Canceled,
            None => Outcome::TimedOut(outcome::unknown_outcome_message(
                &self.handle_timeout(&server, "a tool call", limit).await,
            )),
        };
        let denials = denials.collected();
        denials.listed.iter().for_each(|denial| self.shared.log.note(explain_denial(denial)));
        (outcome, denials)
    }

    /// Applies the entry's `on_timeout` to a request that got no answer, and returns a description of what
    /// happened. `request` names the request in that description.
    pub(super) async fn handle_timeout(
        &self,
        server: &ServerInstance,
        request: &str,
        limit: Duration,
    ) -> String {
        let cause = format!("{request} timed out after {}", format_duration(limit));
        match self.shared.launch.entry.on_timeout {
            OnTimeout::Cancel => {
                format!("{cause}; the server was only asked to cancel it, so its work may continue")
            }
            OnTimeout::Kill => {
                server.stop(&cause);
                server.ended().await.why
            }
        }
    }

    /// Returns the instance that was started last, even if it has ended.
    pub(super) fn latest(&self) -> Option<Arc<ServerInstance>> {
        lock(&self.current).clone()
    }

    pub(super) fn running(&self) -> Option<Arc<ServerInstance>> {
        self.latest().filter(|server| server.is_running())
    }

    /// Returns the running instance. If there is none, starts one and replays the client's setup to it.
    pub(super) async fn server(&self) -> Result<Arc<ServerInstance>> {
        let get_or_start = async {
            let mut is_restored = self.is_restored.lock().await;
            if let Some(server) = self.running().filter(|_| *is_restored) {
                return Ok(server);
            }
            *is_restored = false;
            let _busy = self.shared.activity.begin();
            let generation =
                self.stop_server("its session could not be restored").await.map_or(0, |last| last + 1);
            let server = ServerInstance::start(&self.services, &self.shared, generation).await?;
            *lock(&self.current) = Some(server.clone());
            if let Err(why) = self.restore(&server).await {
                server.stop("its session could not be restored");
                return Err(Error::new(
                    Reason::ServerFailed,
                    format!("the session could not be restored: {why}"),
                ));
            }
            *is_restored = true;
            Ok(server)
        };
        let ended = || Error::new(Reason::SessionNotFound, "the session has ended");
        self.closing.run_until_cancelled(get_or_start).await.ok_or_else(ended)?
    }

    /// Stops the server and waits until it has ended. Call this only for a session that is closing.
    pub(super) async fn shut_down(&self) {
        let _start_lock = self.is_restored.lock().await;
        self.stop_server("its session ended").await;
    }

    /// Stops the latest instance, waits until it has ended, and returns its generation.
    async fn stop_server(&self, cause: &str) -> Option<u64> {
        let server = self.latest()?;
        server.stop(cause);
        server.ended().await;
        Some(server.generation)
    }

    /// Replays the client's setup to a new instance.
    async fn restore(&self, server: &Arc<ServerInstance>) -> Result<(), String> {
        let setup = lock(&self.shared.setup).clone();
        let limit = self.shared.launch.entry.start_timeout;
        let replay = async |request: &Message| {
            let mut pending_request =
                server.request(request.with_id(Id::random())).await.map_err(|error| error.message)?;
            match timeout(limit, pending_request.wait()).await {
                Ok(WaitResult::Answer(answer)) => Ok(answer.message),
                Ok(WaitResult::Lost(why)) => Err(why),
                _ => Err(format!(
                    "the server did not answer {} within {}",
                    request.method,
                    format_duration(limit)
                )),
            }
        };
        if let Some((opening, version)) = &setup.opening {
            let answer = replay(opening).await?;
            if !answer.is_result() {
                return Err(format!("the server refused {}: {}", opening.method, clip(answer.body(), 200)));
            } else if version.is_some() && answer.get("protocolVersion") != version.as_deref() {
                // Another restart would get the same answer, so close the session.
                self.closing.cancel();
                let why = "the server speaks another revision of MCP now; connect again";
                self.shared.log.note(why);
                return Err(why.into());
            }
        }
        if setup.is_initialized {
            server.write(Message::notification(INITIALIZED, json!({}))).await;
        }
        // An error answer is ignored. A subscription to a resource that no longer exists, for example, must
        // not fail the whole session.
        for setting in setup.settings.values() {
            replay(setting).await?;
        }
        for listen in setup.listens.into_values() {
            server.write(listen.into_line()).await;
        }
        Ok(())
    }
}

impl From<Error> for NotSent {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<NotSent> for Error {
    fn from(not_sent: NotSent) -> Self {
        match not_sent {
            NotSent::Refused(error) => error,
            NotSent::ListFailed(error) => Self::new(
                Reason::ServerFailed,
                format!("the server would not list its tools: {}", clip(&error, 400)),
            ),
        }
    }
}
