//! The gate: the checks between the API and a Run or an MCP server. The API has no other way to reach either.
//! The gate identifies the caller of every request. A request for a command, a new Run or a tool call passes
//! all of these steps:
//!
//! ```text
//! identify ─▶ key ─▶ validate ─▶ policy ─▶ approval ─▶ limits ─▶ record ─▶ execute ─▶ record
//!              └─▶ a repeat: the result of the first request
//! ```
//!
//! - The steps above are in `request_context` (identify), `keys` (key) and `admission` (from the policy to
//!   the audit records). Admission works on the `Operation` that `operation` defines, and uses `approvals`
//!   and `accounts`.
//! - `pipeline` takes the requests that can have a key through those steps. The handlers of those requests
//!   are in `create_run`, `calls` and `tool_calls`, and `relay_gate` supplies the tool calls of relayed
//!   sessions.
//! - The other request handlers call `admission` directly where they need it. They are `runs`, `stdin`,
//!   `files`, `images`, `builds`, `commit_image`, `export_image`, `snapshots`, `servers`, `server_admin`
//!   and `dry_run`.
//!   `image_slots` limits how many builds, commits and exports run at once.
//! - `run_lookup` finds the Run that a request names, and `run_images` finds its image. `image_hints` lists
//!   the images that a caller could have meant.
//! - `identity` verifies credentials. The other decisions are functions that do no I/O, in `policy`, `fields`
//!   and the `*_rules` modules.
//! - `steps` remembers the marks that callers have used, and `held_results` keeps the results that a content
//!   filter holds. `server_requests` applies marks and filters to MCP requests other than tool calls.
//! - `fleet` checks that a fleet's proxy has sent a request with a key to the right node.
//! - `drain`, `reload` and `audit_queries` handle requests about the daemon itself.
//! - `maintenance` runs the background tasks, including those of `holds` and `pools`.

mod accounts;
mod admission;
mod approvals;
mod audit_queries;
mod builds;
mod call_rules;
mod calls;
mod circuit_breaker;
mod code;
mod commit_image;
mod create_run;
mod drain;
mod dry_run;
mod egress_rules;
mod export_image;
pub mod fields;
mod files;
#[cfg(test)]
mod fixture;
mod fleet;
mod held_results;
mod holds;
mod identity;
mod image_hints;
mod image_rules;
mod image_slots;
mod images;
mod keys;
mod linked_runs;
mod logins;
mod maintenance;
mod operation;
mod pipeline;
mod policy;
mod pools;
mod rate_limited_audit;
mod relay_gate;
mod reload;
mod request_context;
mod run_images;
mod run_lookup;
mod run_rules;
mod runs;
mod secret_rules;
mod server_admin;
mod server_requests;
mod server_rules;
mod servers;
mod snapshot_rules;
mod snapshots;
mod stdin;
mod steps;
mod system_rules;
mod tool_calls;

use std::sync::Arc;

pub use self::accounts::Accounts;
use self::admission::{Admission, StartTokenIssuer};
pub use self::approvals::ApprovalWatch;
use self::approvals::Approvals;
pub use self::audit_queries::AuditStream;
use self::audit_queries::AuditStreamSlots;
pub use self::builds::{Build, BuildRequest};
pub use self::call_rules::CallRequest;
pub use self::calls::{Started, command_fingerprint};
use self::circuit_breaker::CircuitBreakers;
pub use self::code::{CodeExecution, CodeRequest};
pub use self::create_run::Created;
pub use self::drain::Drain;
pub use self::egress_rules::{EgressChange, EgressRequest};
pub use self::fields::Paging;
pub use self::files::{AuditedUpload, Location};
use self::fleet::StateId;
pub use self::fleet::{KeyRouting, Routing};
use self::held_results::HeldResults;
use self::holds::Holds;
pub use self::identity::{Credentials, login_name};
use self::image_slots::ImageSlots;
use self::keys::Keys;
pub use self::keys::RequestOptions;
use self::rate_limited_audit::RateLimitedAudit;
pub use self::request_context::{RequestContext, RequestMetadata};
pub use self::run_rules::RunRequest;
pub use self::secret_rules::SecretRequest;
pub use self::server_rules::LaunchRequest;
pub use self::servers::{LogSource, ServerListing};
pub use self::stdin::StdinRequest;
use self::stdin::StdinTrackers;
use self::steps::Steps;
pub use self::tool_calls::{ToolRequest, ToolResult};
use sandboxd_audit::Audit;
use sandboxd_backend::image::Images;
use sandboxd_build::Builder;
use sandboxd_config::LiveConfig;
use sandboxd_egress::Egress;
use sandboxd_host::HostSize;
use sandboxd_ingest::Ingester;
use sandboxd_mcp::Servers;
use sandboxd_model::{Caller, Error, Reason, Result};
use sandboxd_run::Runs;
use sandboxd_store::Store;

/// Hashing or evaluating more bytes than this would delay the other async tasks on the same thread.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// The daemon's single gate. The API's handlers call its methods.
pub struct Gate {
    pub config: LiveConfig,
    pub runs: Arc<Runs>,
    pub servers: Arc<Servers>,
    images: Arc<Images>,
    ingester: Ingester,
    builder: Builder,
    image_slots: ImageSlots,
    egress: Arc<Egress>,
    host: HostSize,
    store: Store,
    audit: Audit,
    accounts: Arc<Accounts>,
    /// Whether this is a private daemon. It lives for one CLI command only, so it cannot offer idempotency
    /// keys or approvals, for which a caller has to come back.
    is_private: bool,
    admission: Arc<Admission>,
    start_token_issuer: StartTokenIssuer,
    approvals: Arc<Approvals>,
    drain: Drain,
    keys: Keys,
    state_id: StateId,
    circuit_breakers: CircuitBreakers,
    held_results: Arc<HeldResults>,
    steps: Arc<Steps>,
    holds: Holds,
    audit_stream_slots: AuditStreamSlots,
    rate_limited_audit: Arc<RateLimitedAudit>,
    stdin_trackers: StdinTrackers,
    /// Held during a reload, so that reloads do not overlap.
    reloading: tokio::sync::Mutex<()>,
}

/// The components from which the daemon builds a [`Gate`].
pub struct GateParts {
    pub config: LiveConfig,
    pub runs: Arc<Runs>,
    pub servers: Arc<Servers>,
    pub images: Arc<Images>,
    pub egress: Arc<Egress>,
    pub host: HostSize,
    pub store: Store,
    pub audit: Audit,
    pub accounts: Arc<Accounts>,
    pub drain: Drain,
    pub is_private: bool,
}

impl Gate {
    pub async fn new(parts: GateParts) -> Result<Arc<Self>> {
        let GateParts {
            config,
            runs,
            servers,
            images,
            egress,
            host,
            store,
            audit,
            accounts,
            drain,
            is_private,
        } = parts;
        let start_token_source = runs.take_start_token_source();
        let start_token_source = start_token_source
            .ok_or_else(|| Error::new(Reason::Internal, "these Runs already have a gate"))?;
        let approvals =
            Arc::new(Approvals::open(config.clone(), store.clone(), audit.clone(), is_private).await?);
        let rate_limited_audit = Arc::new(RateLimitedAudit::new(audit.clone()));
        let held_results =
            HeldResults::open(&store, approvals.clone(), audit.clone(), rate_limited_audit.clone()).await?;
        servers.set_filter_gate(held_results.clone());
        Ok(Arc::new(Self {
            held_results,
            steps: Steps::open(config.clone(), store.clone(), servers.clone()).await?,
            admission: Arc::new(Admission {
                config: config.clone(),
                store: store.clone(),
                audit: audit.clone(),
                rate_limited_audit: rate_limited_audit.clone(),
                accounts: accounts.clone(),
                approvals: approvals.clone(),
            }),
            start_token_issuer: StartTokenIssuer::new(start_token_source),
            approvals,
            keys: Keys::new(config.clone(), store.clone(), is_private),
            state_id: StateId::read(&config.get().state_dir)?,
            circuit_breakers: CircuitBreakers::default(),
            holds: Holds::default(),
            stdin_trackers: StdinTrackers::default(),
            audit_stream_slots: AuditStreamSlots::default(),
            rate_limited_audit,
            reloading: Default::default(),
            ingester: Ingester::new(images.clone(), config.clone(), runs.disk_space_check()),
            builder: Builder::new(images.clone(), config.clone(), runs.disk_space_check()),
            image_slots: ImageSlots::new(host.cpus as usize),
            images,
            egress,
            config,
            runs,
            servers,
            host,
            store,
            audit,
            accounts,
            drain,
            is_private,
        }))
    }
}

/// Fails unless the caller is an admin. `why` is the reason, and begins the error's message.
fn require_admin(caller: &Caller, why: &str) -> Result<()> {
    let refusal = || Error::new(Reason::AdminOnly, format!("{why}, so it needs root or an admin; use sudo"));
    caller.is_admin.then_some(()).ok_or_else(refusal)
}

/// Runs CPU-bound work on an input of `bytes` bytes. For a large input, the runtime first moves this thread's
/// other tasks to another thread.
fn run_cpu_bound<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes <= MAX_INLINE_BYTES { work() } else { tokio::task::block_in_place(work) }
}
