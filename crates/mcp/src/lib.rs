//! Runs stdio MCP servers in sandboxes, reaches remote ones, and checks what passes between them and their
//! clients.
//!
//! A *session* is one client's use of one server. It outlives crashes and restarts: each start of the server
//! is a new *instance*, with its own Run or helper process. The gate opens sessions through [`Servers`]. A
//! caller either brings its own MCP client, whose messages `relay` forwards, or uses the typed RPCs, for
//! which `client` speaks MCP.
//!
//! ```text
//! an MCP client ─▶ relay ──┐                                          ┌─▶ sandbox (the server's stdin)
//!                          ├─▶ the gate ─────────▶ session ─▶ server ─┤
//! typed RPCs ────▶ client ─┘   (tool calls only)                      └◀─ reader (its stdout and stderr)
//! ```
//!
//! A module imports only from its own row and from the rows below it, except that `services` holds the state
//! that `remote` shares between sessions.
//!
//! | Job | Modules |
//! |---|---|
//! | Serve a client | `relay`, `relay_input`, `resume` |
//! | Be the client, or install, pin or remove a server | `client`, `install`, `inspection`, `removal` |
//! | Keep a session going | `session`, `session_record`, `renewal`, `request`, `recent_denials`, `state_loss` |
//! | Decide what a client may see and call | `tools`, `misspelt_tools`, `prompts`, `instructions`, `listing` |
//! | Run one instance | `supervisor`, `reader`, `server`, `transport`, `sandbox`, `remote`, `verdict_cache` |
//! | Keep a server's data between sessions | `data_folder`, `data_files` |
//! | Answer a relayed request | `responder`, `open_call` |
//! | Hold what a session's instances share | `shared_state`, `services`, `client_setup`, `activity`, `queue` |
//! | Filter and log what a server sends | `filtering`, `log`, `log_filter` |
//! | Store a server's *pin* and package | `server_store`, `pin`, `package`, `registries`, `stock_servers` |
//! | Validate a tool's arguments | `checker`, `schema_repair`, `key_case` |
//! | Define the values that the rest pass around | `launch`, `tool_call`, `outcome`, `position`, `list`, `methods` |
//!
//! The JSON-RPC messages themselves are parsed in [`sandboxd_parsers::jsonrpc`].

mod activity;
pub mod checker;
mod client;
mod client_setup;
mod data_files;
mod data_folder;
mod filtering;
mod inspection;
mod install;
mod instructions;
mod key_case;
mod launch;
mod list;
mod listing;
mod log;
mod log_filter;
pub mod methods;
mod misspelt_tools;
mod open_call;
pub mod outcome;
mod package;
mod pin;
mod position;
mod prompts;
mod queue;
mod reader;
mod recent_denials;
mod registries;
mod relay;
mod relay_input;
mod remote;
mod removal;
mod renewal;
mod request;
mod responder;
mod resume;
mod sandbox;
mod schema_repair;
mod server;
mod server_store;
mod services;
mod session;
mod session_record;
mod shared_state;
mod state_loss;
mod stock_servers;
mod supervisor;
mod tool_call;
mod tools;
mod transport;
mod verdict_cache;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio_util::sync::DropGuard;

pub use self::client::Client;
use self::client::ClientOptions;
pub use self::data_files::Skipped;
pub use self::data_folder::{DataFolder, DataOwner};
pub use self::filtering::{
    AnswerSource, FilterGate, FilterMatches, FilteredArguments, HeldAnswer, RequestKind, SessionFilter,
};
pub use self::inspection::PinOutcome;
pub use self::launch::Launch;
pub use self::log::SessionLog;
pub use self::outcome::{NotSent, Outcome};
pub use self::package::Package;
pub use self::relay::{Relay, RelayOutput};
pub use self::relay_input::ToolCallGate;
pub use self::remote::{LoginRequest, LoginState, LoginStep};
pub use self::removal::{PurgeOutcome, has_logins_or_data};
pub use self::request::{PreparedCall, SentRequest};
pub use self::responder::Responder;
pub use self::resume::{ResumeRequest, Suspended};
use self::server_store::ServerStore;
use self::services::Services;
pub use self::session::Session;
use self::shared_state::ClientLine;
pub use self::stock_servers::StockServer;
pub use self::tool_call::ToolCall;
use sandboxd_config::LiveConfig;
use sandboxd_egress::Egress;
use sandboxd_model::{AuditEntry, Error, Reason, Result, limits, lock};
pub use sandboxd_parsers::jsonrpc::{CALL_TOOL, Message, json};
use sandboxd_run::Runs;
use sandboxd_store::Store;

/// How many logs of ended sessions are kept.
const MAX_ENDED_LOGS: usize = 64;

/// Opens, finds and closes the MCP sessions of a daemon. It also installs and pins servers.
pub struct Servers {
    services: Arc<Services>,
    table: Mutex<SessionTable>,
    filter_gate: OnceLock<Arc<dyn FilterGate>>,
}

/// The open sessions by id, and the logs of open and recently ended ones.
#[derive(Default)]
struct SessionTable {
    sessions: HashMap<String, Arc<Session>>,
    /// The clients of the sessions that take typed calls.
    clients: HashMap<String, Arc<Client>>,
    /// The sessions of the previous daemon whose clients have not returned yet.
    suspended: HashMap<String, Suspended>,
    /// The audit entries of the tool calls that the previous daemon left open, and that nobody has resumed.
    unfinished_calls: Vec<AuditEntry>,
    /// The logs, oldest first.
    logs: Vec<Arc<SessionLog>>,
}

impl Servers {
    /// Also takes over the resumable sessions of the previous daemon.
    pub async fn recover(
        config: LiveConfig,
        runs: Arc<Runs>,
        egress: Arc<Egress>,
        database: Store,
    ) -> Result<Arc<Self>> {
        // This comes first, because opening the store removes the installed files that no server has locked.
        let suspended = resume::load_suspended(&runs, &database).await?;
        let unfinished_calls = suspended.values().flat_map(Suspended::unfinished_calls).collect();
        let store = ServerStore::open(&config.get().state_dir)?;
        let services =
            Arc::new(Services { runs, store, database, egress, config, oauth_exchanges: Default::default() });
        Ok(Arc::new(Self {
            services,
            filter_gate: OnceLock::new(),
            table: SessionTable { suspended, unfinished_calls, ..SessionTable::default() }.into(),
        }))
    }

    /// Opens a session for typed calls: starts the server, and connects sandboxd's own client to it.
    pub async fn start(self: &Arc<Self>, owner: &str, launch: Launch) -> Result<Arc<Client>> {
        let (session, close_guard) = self.open(owner, launch, None)?;
        let client = match Client::connect(session.clone(), &ClientOptions::default()).await {
            Ok(client) => Arc::new(client),
            Err(error) => {
                drop(close_guard);
                session.shut_down().await;
                return Err(error);
            }
        };
        let mut table = lock(&self.table);
        if table.sessions.contains_key(client.session.id()) {
            table.clients.insert(client.session.id().into(), client.clone());
        }
        close_guard.disarm();
        Ok(client)
    }

    pub fn is_open(&self, session_id: &str) -> bool {
        let table = lock(&self.table);
        table.sessions.contains_key(session_id) || table.suspended.contains_key(session_id)
    }

    pub fn client(&self, session_id: &str) -> Option<Arc<Client>> {
        lock(&self.table).clients.get(session_id).cloned()
    }

    /// Closes a session. Returns whether it was open.
    pub async fn stop(&self, session_id: &str) -> bool {
        let Some(session) = lock(&self.table).sessions.get(session_id).cloned() else { return false };
        self.close(&session).await;
        true
    }

    pub async fn stop_where(&self, is_unwanted: impl Fn(&Launch) -> bool) {
        let sessions: Vec<_> = lock(&self.table)
            .sessions
            .values()
            .filter(|session| is_unwanted(session.launch()))
            .cloned()
            .collect();
        futures_util::future::join_all(sessions.iter().map(|session| self.close(session))).await;
    }

    /// Returns the newest log that `wanted` accepts. Its session may have ended.
    pub fn log(&self, wanted: impl Fn(&SessionLog) -> bool) -> Option<Arc<SessionLog>> {
        lock(&self.table).logs.iter().rfind(|log| wanted(log)).cloned()
    }

    /// Returns whether the server needs to be installed, and whether it is pinned.
    pub async fn readiness(&self, launch: &Launch) -> Result<(bool, bool)> {
        let needs_install = match Package::parse(&launch.entry.command) {
            Ok(package) => self.services.store.installation(launch, &package).await?.is_none(),
            Err(_) => false,
        };
        Ok((needs_install, self.services.store.pin_stamp(&launch.name)?.is_some()))
    }

    /// Registers a new session without starting its server. `client` is the queue to a relayed client.
    ///
    /// Dropping the returned guard closes the session. A session with no relayed client also closes when it
    /// has been idle for its `ttl`.
    fn open(
        self: &Arc<Self>,
        owner: &str,
        mut launch: Launch,
        client: Option<queue::Sender<ClientLine>>,
    ) -> Result<(Arc<Session>, DropGuard)> {
        let mut table = lock(&self.table);
        if table.sessions.values().filter(|session| session.shared.log.owner == owner).count()
            >= limits::MCP_SESSIONS
        {
            let problem = format!("a caller can have {} sessions; stop some", limits::MCP_SESSIONS);
            return Err(Error::new(Reason::HostFull, problem).retry_after(Duration::from_secs(1)));
        }
        let (id, ttl) = (launch.session_id.clone(), launch.spec.granted.ttl);
        launch.spec.server.get_or_insert_default().session_id = id.clone();
        let log = Arc::new(SessionLog::new(
            id.clone(),
            owner.into(),
            launch.name.clone(),
            self.filter_for(&launch)?,
        ));
        let session = Arc::new(Session::new(self.services.clone(), launch, log.clone(), client));
        table.sessions.insert(id, session.clone());
        table.logs.push(log);

        let (servers, watched) = (self.clone(), session.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = watched.closing.cancelled() => {}
                () = watched.shared.activity.when_idle_for(ttl, || watched.closing.cancel()), if !watched.shared.has_client() => {}
            }
            servers.close(&watched).await;
        });
        let close_guard = session.closing.clone().drop_guard();
        Ok((session, close_guard))
    }

    async fn close(&self, session: &Session) {
        if session.shared.suspended.is_cancelled() {
            return;
        }
        session.closing.cancel();
        session.shut_down().await;
        let SessionTable { sessions, clients, logs, .. } = &mut *lock(&self.table);
        sessions.remove(&session.shared.log.session_id);
        clients.remove(&session.shared.log.session_id);
        if logs.len() > sessions.len() + MAX_ENDED_LOGS
            && let Some(oldest) = logs.iter().position(|log| !sessions.contains_key(&log.session_id))
        {
            logs.remove(oldest);
        }
    }
}
