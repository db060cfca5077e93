//! Runs stdio MCP servers in sandboxes, and checks what passes between them and their clients.
//!
//! A *session* is one client's use of one server. It outlives crashes and restarts: each start of the server
//! is a new *instance*, in a Run of its own. The gate opens sessions through [`Servers`]. A caller either
//! brings its own MCP client, whose messages `relay` forwards, or uses the typed RPCs, for which `client`
//! speaks MCP.
//!
//! ```text
//! an MCP client ─▶ relay ──┐                                          ┌─▶ sandbox (the server's stdin)
//!                          ├─▶ the gate ─────────▶ session ─▶ server ─┤
//! typed RPCs ────▶ client ─┘   (tool calls only)                      └◀─ reader (its stdout and stderr)
//! ```
//!
//! | Job | Modules |
//! |---|---|
//! | Parse and build JSON-RPC messages | `wire`, `tool_call`, `outcome`, `responder` |
//! | Keep a session's state across restarts | `session`, `client_setup`, `state_loss`, `activity`, `log` |
//! | Run one instance | `server`, `sandbox`, `reader`, `queue` |
//! | Decide which tools and prompts a client may use | `tools`, `prompts`, `listing` |
//! | Validate a tool's arguments | `checker`, `key_case` |
//! | Pin a server: record what it offers, so that later changes are withheld | `pin`, `inspection` |
//! | Install an `npx` or `uvx` package | `install`, `package`, `registries` |
//! | Store pins and installations | `server_store` |

mod activity;
pub mod checker;
mod client;
mod client_setup;
mod inspection;
mod install;
mod key_case;
mod listing;
mod log;
pub mod outcome;
mod package;
mod pin;
mod prompts;
mod queue;
mod reader;
mod registries;
mod relay;
mod responder;
mod sandbox;
mod server;
mod server_store;
mod session;
mod state_loss;
mod tool_call;
mod tools;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio_util::sync::DropGuard;

pub use self::client::Client;
use self::client::ClientOptions;
pub use self::log::SessionLog;
pub use self::outcome::Outcome;
pub use self::package::Package;
pub use self::pin::PinOutcome;
pub use self::relay::{Relay, RelayOutput, ToolCallGate};
use self::server_store::ServerStore;
pub use self::session::{NotSent, PreparedCall, SentRequest, Session};
pub use self::tool_call::ToolCall;
use sandboxd_config::McpEntry;
use sandboxd_model::{Caller, Environment, Error, Reason, Result, RunSpec, limits, lock};
pub use sandboxd_parsers::jsonrpc::json;
use sandboxd_run::Runs;

/// How many logs of ended sessions are kept.
const MAX_ENDED_LOGS: usize = 64;

/// Everything that is needed to start a server for one session, as the gate has approved it.
#[derive(Clone)]
pub struct Launch {
    /// The name of the server's `[mcp.NAME]` entry.
    pub name: String,
    pub entry: Arc<McpEntry>,
    /// The Run that each instance of the server gets.
    pub spec: RunSpec,
    /// The caller, as it was when the session began.
    pub caller: Caller,
    /// The environment variables that the caller has passed.
    pub env: Environment,
    /// Whether every tool call of the session is a dry run.
    pub dry_run: bool,
    pub session_id: String,
    /// Whether the session only inspects the server in order to pin it. If so, the existing pin withholds
    /// nothing from it.
    pub is_inspection: bool,
}

/// The parts of the daemon that sessions use.
struct Services {
    runs: Arc<Runs>,
    store: ServerStore,
}

/// Opens, finds and closes the MCP sessions of a daemon. It also installs and pins servers.
pub struct Servers {
    services: Arc<Services>,
    table: Mutex<SessionTable>,
}

/// The open sessions by id, and the logs of open and recently ended ones.
#[derive(Default)]
struct SessionTable {
    sessions: HashMap<String, Arc<Session>>,
    /// The clients of the sessions that take typed calls.
    clients: HashMap<String, Arc<Client>>,
    /// The logs, oldest first.
    logs: Vec<Arc<SessionLog>>,
}

impl Servers {
    pub fn new(state_dir: &Path, runs: Arc<Runs>) -> anyhow::Result<Arc<Self>> {
        let services = Arc::new(Services { runs, store: ServerStore::open(state_dir)? });
        Ok(Arc::new(Self { services, table: Mutex::default() }))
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

    pub fn client(&self, session_id: &str) -> Option<Arc<Client>> {
        lock(&self.table).clients.get(session_id).cloned()
    }

    /// Closes a session. Returns whether it was open.
    pub async fn stop(&self, session_id: &str) -> bool {
        let Some(session) = lock(&self.table).sessions.get(session_id).cloned() else { return false };
        self.close(&session).await;
        true
    }

    pub async fn stop_all(&self) {
        self.stop_where(|_| true).await;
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
        client: Option<queue::Sender<Bytes>>,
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
        let log = Arc::new(SessionLog::new(id.clone(), owner.into(), launch.name.clone()));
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
        session.closing.cancel();
        session.shut_down().await;
        let SessionTable { sessions, clients, logs } = &mut *lock(&self.table);
        sessions.remove(&session.shared.log.session_id);
        clients.remove(&session.shared.log.session_id);
        if logs.len() > sessions.len() + MAX_ENDED_LOGS
            && let Some(oldest) = logs.iter().position(|log| !sessions.contains_key(&log.session_id))
        {
            logs.remove(oldest);
        }
    }
}
