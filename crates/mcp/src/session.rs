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
//! No enum holds these states: they follow from `current`, its `is_restored`, and `closing`. A session closes
//! when it is stopped, when its relayed client leaves, when it has no such client and is idle for its `ttl`,
//! or when a restarted server speaks another revision of MCP.
//!
//! A tool call takes three steps, so that the gate can act between them: [`Session::prepare`],
//! [`PreparedCall::send`] and [`Session::wait_for_outcome`].

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::filtering::SessionFilter;
use super::launch::Launch;
use super::list::ListItem;
use super::log::SessionLog;
use super::outcome::NotSent;
use super::request::{PreparedCall, SentRequest};
use super::server::ServerInstance;
use super::services::Services;
use super::shared_state::{ClientLine, SharedState};
use super::state_loss::StateTracker;
use super::tool_call::ToolCall;
use super::{prompts, queue, supervisor, tools};
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, RunId, SideEffect, clip, limits, lock};
use sandboxd_parsers::jsonrpc::{GET_PROMPT, INITIALIZED, Id, Message, PING};
use sandboxd_run::SessionUsageGuard;

/// The most bytes of tool calls that may wait to be sent. A small call counts for a minimum size, so that
/// this also limits the number of calls.
const MAX_QUEUED_BYTES: usize = 2 * limits::MCP_MESSAGE_BYTES;

/// One client's use of one server.
pub struct Session {
    pub(super) shared: Arc<SharedState>,
    /// Canceled to end the session.
    pub(super) closing: CancellationToken,
    /// The instance that was started last. It may have ended.
    current: Mutex<Option<Arc<ServerInstance>>>,
    /// A task must hold this lock in order to start an instance.
    start_lock: tokio::sync::Mutex<()>,
    /// One permit for each byte of [`MAX_QUEUED_BYTES`].
    queue_space: Arc<Semaphore>,
    pub(super) state: StateTracker,
    /// How many instances the session has had, including those of earlier daemons.
    instance_count: AtomicU64,
    /// Whether the session has a record in the store.
    is_resumable: AtomicBool,
    /// Held while the session's record is written, so that the newest record is written last.
    pub(super) save_lock: tokio::sync::Mutex<()>,
    /// Tracks the tasks that wait for the answers to a relayed client's requests.
    pub(super) answers: TaskTracker,
    /// Tracks the calls that must finish even if the client leaves.
    pub(super) keep_open: TaskTracker,
    /// Keeps the record of what the session has spent, so that one budget covers all its instances.
    _usage_guard: SessionUsageGuard,
}

impl Session {
    pub(super) fn new(
        services: Arc<Services>,
        launch: Launch,
        log: Arc<SessionLog>,
        client: Option<queue::Sender<ClientLine>>,
    ) -> Self {
        let keep_open = TaskTracker::new();
        keep_open.close();
        Self {
            keep_open,
            _usage_guard: services.runs.accounting.retain_session_usage(&log.session_id),
            queue_space: Semaphore::new(MAX_QUEUED_BYTES).into(),
            state: StateTracker::default(),
            instance_count: 0.into(),
            is_resumable: false.into(),
            save_lock: tokio::sync::Mutex::default(),
            answers: TaskTracker::new(),
            shared: Arc::new(SharedState::new(services, launch, log, client)),
            closing: CancellationToken::new(),
            current: Mutex::default(),
            start_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn id(&self) -> &str {
        &self.shared.log.session_id
    }

    pub fn filter(&self) -> &SessionFilter {
        &self.shared.filter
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
    pub(super) async fn prepare_once(&self, call: &ToolCall) -> Result<PreparedCall, NotSent> {
        let busy = self.shared.activity.begin();
        let launch = self.launch();
        if !launch.entry.exposes(&call.tool) {
            return Err(launch.no_such_tool(&call.tool).into());
        }
        let (server, pin) = (self.server().await?, self.shared.services.store.pin_stamp(&launch.name)?);
        self.state.check(&server, &call.message).await?;
        tools::check_call(&self.shared, &server, call, pin).await?;
        let may_leave_state = launch.entry.side_effect(&call.tool) != SideEffect::ReadOnly;
        Ok(PreparedCall::new(server, busy, may_leave_state))
    }

    /// Starts the server if necessary, and returns the tools that a client may call.
    pub(super) async fn list_callable(&self, envelope: Option<&str>) -> Result<Vec<ListItem>> {
        let server = self.server().await?;
        tools::list_callable(&self.shared, &server, envelope).await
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
        self.running().is_none_or(|server| server.transport.id() != run)
    }

    /// Sends any request other than a tool call, and starts the server first if necessary.
    pub(super) async fn send(&self, request: Message) -> Result<SentRequest> {
        let busy = (request.method != PING).then(|| self.shared.activity.begin());
        let to_record = lock(&self.shared.setup).must_record(&request)?.then(|| request.clone());
        let server = self.server().await?;
        self.state.check(&server, &request).await?;
        let pinned_text = match request.method == GET_PROMPT {
            true => prompts::check_request(&self.shared, &server, &request).await?,
            false => None,
        };
        SentRequest::send(&server, request, to_record, busy, pinned_text).await
    }

    /// Returns the instance that was started last, even if it has ended.
    pub(super) fn latest(&self) -> Option<Arc<ServerInstance>> {
        lock(&self.current).clone()
    }

    pub(super) fn running(&self) -> Option<Arc<ServerInstance>> {
        self.latest().filter(|server| server.is_running())
    }

    /// Returns the running instance, if the client's whole setup has been replayed to it.
    pub(super) fn serving(&self) -> Option<Arc<ServerInstance>> {
        self.running().filter(|server| server.is_restored.load(SeqCst))
    }

    pub(super) fn instance_count(&self) -> u64 {
        self.instance_count.load(SeqCst)
    }

    pub(super) fn is_resumable(&self) -> bool {
        self.is_resumable.load(SeqCst)
    }

    /// Stores the session, and keeps its record up to date until it closes.
    pub(super) async fn make_resumable(self: &Arc<Self>) {
        self.is_resumable.store(true, SeqCst);
        self.save().await;
        tokio::spawn(self.clone().keep_saved());
    }

    /// Continues from the instances of an earlier daemon. `survivor` is the last of them, if it still runs.
    pub(super) fn continue_with(&self, instance_count: u64, survivor: Option<Arc<ServerInstance>>) {
        survivor.iter().for_each(|server| server.is_restored.store(true, SeqCst));
        self.instance_count.store(instance_count, SeqCst);
        *lock(&self.current) = survivor;
    }

    /// Returns the running instance. If there is none, starts one and replays the client's setup to it.
    pub(super) async fn server(&self) -> Result<Arc<ServerInstance>> {
        let get_or_start = async {
            let _start_lock = self.start_lock.lock().await;
            if let Some(server) = self.serving() {
                return Ok(server);
            }
            let _busy = self.shared.activity.begin();
            self.stop_server("its session could not be restored").await;
            let server = supervisor::start(&self.shared, self.instance_count()).await?;
            self.instance_count.fetch_add(1, SeqCst);
            *lock(&self.current) = Some(server.clone());
            self.restore(&server).await.inspect_err(|_| server.stop("its session could not be restored"))?;
            server.is_restored.store(true, SeqCst);
            self.shared.changed.notify_one();
            Ok(server)
        };
        let ended = || Error::new(Reason::SessionNotFound, "the session has ended");
        self.closing
            .run_until_cancelled(self.shared.unless_suspended(get_or_start))
            .await
            .ok_or_else(ended)?
    }

    /// Stops the server and waits until it has ended. Call this only for a session that is closing.
    pub(super) async fn shut_down(&self) {
        let _start_lock = self.start_lock.lock().await;
        self.stop_server("its session ended").await;
    }

    /// Stops the latest instance, and waits until it has ended.
    async fn stop_server(&self, cause: &str) {
        if let Some(server) = self.latest() {
            server.stop(cause);
            server.ended().await;
        }
    }

    /// Replays the client's setup to a new instance.
    async fn restore(&self, server: &Arc<ServerInstance>) -> Result<()> {
        let setup = lock(&self.shared.setup).clone();
        let limit = self.shared.launch.entry.start_timeout;
        let failed =
            |why| Error::new(Reason::ServerFailed, format!("the session could not be restored: {why}"));
        let replay = async |request: &Message| {
            let mut pending_request = server.request(request.with_id(Id::random())).await?;
            pending_request.answer_within(limit, failed).await.unwrap_or_else(|| {
                Err(failed(format!(
                    "the server did not answer {} within {}",
                    request.method,
                    format_duration(limit)
                )))
            })
        };
        if let Some((opening, version)) = &setup.opening {
            let answer = replay(opening).await?;
            if !answer.is_result() {
                return Err(failed(format!(
                    "the server refused {}: {}",
                    opening.method,
                    clip(&self.filter().redact_json("error", answer.body().into()), 200)
                )));
            } else if version.is_some() && answer.get("protocolVersion") != version.as_deref() {
                // Another restart would get the same answer, so close the session.
                self.closing.cancel();
                let why = "the server speaks another revision of MCP now; connect again";
                self.shared.log.note(why);
                return Err(failed(why.into()));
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
