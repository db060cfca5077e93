//! Carries relayed sessions across a restart of the daemon.
//!
//! ```text
//!        the daemon stops or dies               its client returns
//! Open ───────────────────────────▶ Suspended ──────────────────────▶ Open
//!                                       └──── `RESUME_TIMEOUT` passes ──▶ its Run is destroyed
//! ```
//!
//! The server keeps running while its session is suspended, and the Run's agent holds its output. The new
//! daemon has the session's record from the store. The client adds what only it knows: how much output it has
//! received, and which answers it still waits for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;

use super::launch::Launch;
use super::open_call::OpenCall;
use super::position::Position;
use super::relay::Relay;
use super::relay_input::ToolCallGate;
use super::request::SentRequest;
use super::sandbox::AdoptedSandbox;
use super::server::ServerInstance;
use super::session::Session;
use super::session_record::{InstanceRecord, SessionRecord};
use super::transport::Connected;
use super::{Servers, queue, supervisor};
use sandboxd_model::{AuditEntry, Error, Reason, Result, clip, limits, lock};
use sandboxd_parsers::jsonrpc::{Id, Message, PING};
use sandboxd_run::{Runs, SessionUsageGuard};
use sandboxd_store::Store;

/// How long after the daemon's start a client can resume its session.
const RESUME_TIMEOUT: Duration = Duration::from_secs(30);

/// What a client says about the session that it wants to continue.
pub struct ResumeRequest {
    pub session_id: String,
    pub position: Bytes,
    /// The JSON of the ids of the requests whose answers the client waits for.
    pub open_request_ids: Vec<String>,
}

/// A session of an earlier daemon. Dropping it destroys its server's Run.
pub struct Suspended {
    record: SessionRecord,
    sandbox: Option<AdoptedSandbox>,
    _usage_guard: SessionUsageGuard,
}

impl Suspended {
    /// Whether the operator has changed what the server is or may do. If so, the old instance is replaced.
    pub fn has_other_settings_than(&self, launch: &Launch) -> bool {
        self.record.settings != launch.settings_digest()
    }

    /// Returns the audit entries of the tool calls that are known to have no ending yet.
    pub(super) fn unfinished_calls(&self) -> impl Iterator<Item = AuditEntry> {
        let instance = self.record.instance.iter().filter(|_| self.record.is_final);
        instance.flat_map(|instance| &instance.open_calls).map(|call| call.audit_entry.clone())
    }
}

/// Loads the sessions of the previous daemon by id, and destroys each adopted Run that none of them names.
pub(super) async fn load_suspended(runs: &Runs, database: &Store) -> Result<HashMap<String, Suspended>> {
    let sandboxes = runs.adopted_server_runs().into_iter().filter_map(AdoptedSandbox::new);
    let mut sandboxes: HashMap<_, _> = sandboxes.map(|sandbox| (sandbox.handle(), sandbox)).collect();
    let mut suspended = HashMap::new();
    for (id, record) in database.mcp_sessions().await? {
        match serde_json::from_str::<SessionRecord>(&record) {
            Ok(record) => {
                let sandbox =
                    record.instance.as_ref().and_then(|instance| sandboxes.remove(&instance.handle));
                let _usage_guard = runs.accounting.reopen_session_usage(&id).await?;
                suspended.insert(id, Suspended { record, sandbox, _usage_guard });
            }
            Err(error) => tracing::warn!(session = id, "cannot read the record of the MCP session: {error}"),
        }
    }
    Ok(suspended)
}

impl Servers {
    /// Prepares for the daemon's exit. It leaves the servers of resumable sessions running, and stops the
    /// rest.
    pub async fn suspend_or_stop_all(&self) {
        let sessions = Vec::from_iter(lock(&self.table).sessions.values().cloned());
        let suspend_or_stop = async |session: Arc<Session>| {
            if session.is_resumable() && !session.is_closing() {
                session.shared.suspended.cancel();
                session.serving().iter().for_each(|server| server.transport.detach());
                session.save().await;
            } else {
                self.close(&session).await;
            }
        };
        futures_util::future::join_all(sessions.into_iter().map(suspend_or_stop)).await;
        self.finish_refreshes().await;
        let suspended = &lock(&self.table).suspended;
        suspended.values().flat_map(|suspended| &suspended.sandbox).for_each(AdoptedSandbox::detach);
    }

    /// Waits for [`RESUME_TIMEOUT`], and then ends the sessions whose clients have not returned.
    pub async fn expire_suspended(&self) -> Result<()> {
        tokio::time::sleep(RESUME_TIMEOUT).await;
        lock(&self.table).suspended.clear();
        let database = &self.services.database;
        for id in database.mcp_sessions().await?.into_keys() {
            if !lock(&self.table).sessions.contains_key(&id) {
                database.delete_mcp_session(&id).await?;
            }
        }
        Ok(())
    }

    /// Returns the audit entries of the previous daemon's tool calls that no session has resumed.
    pub fn take_unfinished_calls(&self) -> Vec<AuditEntry> {
        std::mem::take(&mut lock(&self.table).unfinished_calls)
    }

    /// Ends the suspended sessions that `is_unwanted` selects by their server's name.
    pub fn drop_suspended(&self, is_unwanted: impl Fn(&str) -> bool) {
        lock(&self.table).suspended.retain(|_, suspended| !is_unwanted(&suspended.record.server));
    }

    /// Takes the suspended session `launch.session_id`, if `owner` began it with the same request.
    ///
    /// If this daemon is stopping and has suspended the session itself, this never returns. The client tries
    /// again once the daemon's exit has closed its connection.
    pub async fn take_suspended(&self, owner: &str, launch: &Launch) -> Result<Suspended> {
        let open = lock(&self.table).sessions.get(&launch.session_id).cloned();
        if open.is_some_and(|session| session.shared.suspended.is_cancelled()) {
            return std::future::pending().await;
        }
        let (suspended, id) = (&mut lock(&self.table).suspended, &launch.session_id);
        let is_same = suspended.get(id).is_some_and(|Suspended { record, .. }| {
            record.owner == owner && record.server == launch.name && record.request == launch.request_digest()
        });
        is_same.then(|| suspended.remove(id)).flatten().ok_or_else(|| {
            let problem = format!("there is no session \"{}\" to resume; start a new one", clip(id, 80));
            Error::for_field(Reason::SessionNotFound, "resume.session_id", problem)
        })
    }

    /// Opens a suspended session again. If its server is gone, the next request starts a new instance.
    pub async fn resume(
        self: &Arc<Self>,
        suspended: Suspended,
        launch: Launch,
        request: ResumeRequest,
        gate: Arc<dyn ToolCallGate>,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Relay> {
        let has_other_settings = suspended.has_other_settings_than(&launch);
        let Suspended { record, sandbox, _usage_guard } = suspended;
        let open_ids = request.open_request_ids.iter().take(2 * limits::MCP_OPEN_REQUESTS);
        let open_ids: HashSet<_> = open_ids.filter_map(|id| Id::parse(id)).collect();
        let mut continued = Vec::from_iter(record.setup.listens.keys().cloned());

        let (client, lines) = queue::new();
        let (session, close_guard) = self.open(&record.owner, launch, Some(client))?;
        *lock(&session.shared.setup) = record.setup;
        let generation = record.instance_count.saturating_sub(1);
        let position =
            Position::decode(&request.position).filter(|position| position.generation == generation);
        let position = position.unwrap_or(Position::start_of(generation));
        let connected = match &record.instance {
            Some(instance) if !has_other_settings => {
                supervisor::reconnect(&session.shared, sandbox, &instance.handle, position).await
            }
            _ => None,
        };
        let server = connected.zip(record.instance).map(|(connected, mut instance)| {
            instance.open_calls.retain(|call| open_ids.contains(&call.responder.id));
            continued.extend(instance.open_calls.iter().map(|call| call.responder.id.clone()));
            let is_resumed =
                |entry: &AuditEntry| instance.open_calls.iter().any(|call| call.audit_entry.id == entry.id);
            lock(&self.table).unfinished_calls.retain(|entry| !is_resumed(entry));
            take_over(&session, &gate, connected, instance, position)
        });
        let why = match has_other_settings {
            true => "the server was stopped, because its entry changed while the daemon was restarted",
            false => "the server ended while the daemon was restarted",
        };
        session.state.restore(record.stateful_generation, server.as_ref(), why);
        session.continue_with(record.instance_count, server);
        session.shared.log.note("resumed the session after a restart of the daemon");

        continued.retain(|id| open_ids.contains(id));
        let relay = Relay::start(session, lines, gate, input, Some(continued), position).await;
        close_guard.disarm();
        Ok(relay)
    }
}

/// Supervises an instance that an earlier daemon started, and delivers the answers to its open calls.
fn take_over(
    session: &Arc<Session>,
    gate: &Arc<dyn ToolCallGate>,
    connected: Connected,
    instance: InstanceRecord,
    position: Position,
) -> Arc<ServerInstance> {
    let (server, supervision) = supervisor::prepare(&session.shared, connected, position);
    {
        let mut traffic = lock(&server.traffic);
        (traffic.is_used, traffic.answer_count) = (instance.is_used, 1);
        traffic.server_requests.extend(instance.server_requests);
    }
    // The calls must be registered before any output is read, because their answers may be there already.
    for call in instance.open_calls {
        if let Ok(sent) = SentRequest::resume(&server, &call, session.shared.activity.begin()) {
            session.answers.spawn(finish_call(session.clone(), gate.clone(), sent, call));
        }
    }
    // The previous daemon may have died in the middle of a line. The newline of this ping ends such a line,
    // so that it spoils no real request. An empty line would do so too, but many servers report one as an
    // error.
    if let Ok(ping) = Message::request(PING, "{}") {
        server.send_and_forget(ping);
    }
    // The server may be stuck in a call that the record lacks, and that no timeout would then end.
    server.call_was_canceled.notify_one();
    tokio::spawn(supervision);
    server
}

async fn finish_call(session: Arc<Session>, gate: Arc<dyn ToolCallGate>, sent: SentRequest, call: OpenCall) {
    let (outcome, _) = session.wait_for_outcome(sent, session.launch().entry.timeout()).await;
    gate.audit_resumed_call(call.audit_entry, &outcome);
    call.responder.send_outcome(&session.shared, outcome).await;
}
