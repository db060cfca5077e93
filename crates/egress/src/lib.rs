//! Handles all network traffic that leaves a Run: its DNS queries, its TCP connections, and the credentials
//! that they carry.
//!
//! ```text
//! query ─▶ name_server: allowed? ─▶ dialer: resolve and check ─▶ name_table: pin an address
//! SYN ───▶ connection: allowed? ─▶ dialer: connect ─▶ handshake ─▶ inspector: which name? ─┬─▶ relay
//!                                                                                          └─▶ broker
//! ```
//!
//! The `run` crate gives each Run a [`Gateway`], and `serve` starts the two paths above. `query_pairs` joins
//! the two queries for a name, and `pins` chooses the address in the answer. `destination` says where a
//! connection is going, and `proxy` connects through an upstream HTTP proxy. `meter` enforces the Run's caps,
//! `denials` collects what was refused, and `auditor` is the interface to the gate. `vault` and `keyring`
//! hold the Run's secrets. The inspector and the other parsers of the Run's bytes are in the `parsers` crate.
//! `download` fetches a URL for a build, and `tunnel` connects to remote MCP servers. Both use `outbound`,
//! which applies the same rules.

mod auditor;
mod broker;
mod connection;
mod denials;
mod destination;
mod dialer;
mod download;
mod gateway;
mod handshake;
mod keyring;
mod meter;
mod name_server;
mod name_table;
mod outbound;
mod pins;
mod proxy;
mod query_pairs;
mod relay;
mod serve;
mod tunnel;
mod vault;

use std::path::Path;
use std::sync::Arc;

pub use self::auditor::{EgressAuditor, EgressEvent};
pub use self::broker::Mask;
use self::broker::Tls;
pub use self::denials::DenialWatch;
use self::dialer::Dialer;
pub use self::gateway::Gateway;
pub use self::name_server::MemberNames;
pub use self::tunnel::{Tunnel, Tunnels};
use self::vault::Vault;
use sandboxd_config::LiveConfig;
use sandboxd_model::{DenialReason, Host, Result, RunId, RunSpec};
use sandboxd_store::Store;

/// The state that the gateways of all Runs share.
pub struct Egress {
    dialer: Dialer,
    tls: Tls,
    config: LiveConfig,
    store: Store,
    /// Whether this is a private daemon. Its Runs end when it exits, so it does not persist their secrets.
    is_private_daemon: bool,
}

impl Egress {
    pub fn new(
        config: &LiveConfig,
        state_dir: &Path,
        store: Store,
        is_private_daemon: bool,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            dialer: Dialer::new(config.clone()),
            tls: Tls::new(state_dir, config.get().egress.ca_file.as_deref())?,
            config: config.clone(),
            store,
            is_private_daemon,
        }))
    }

    /// Checks that a new Run's secrets can be read. If the Run has secrets, this returns the broker's CA
    /// certificate, which the Run must trust.
    pub async fn prepare_secrets(&self, spec: &RunSpec) -> Result<Option<String>> {
        if spec.secrets.is_empty() {
            return Ok(None);
        }
        Vault::check(&spec.secrets, &self.config.get().secrets).await?;
        Ok(Some(self.tls.authority()?.certificate_pem.clone()))
    }

    /// Removes from the kernel keyring the secrets of a Run that died while the daemon was down.
    pub fn forget_secrets(id: &RunId, spec: &RunSpec) {
        Vault::forget(id, &spec.secrets);
    }
}

/// The reason why something was denied. [`Gateway::deny`] adds the destination, to make a `Denial`.
#[derive(Clone, Debug)]
struct Refusal {
    reason: DenialReason,
    /// The explanation for the user, in which "it" means the destination.
    why: String,
    /// The name to report instead of the destination, if the client asked for a name that is not allowed.
    unlisted_name: Option<Host>,
    /// Whether a retry may succeed.
    is_transient: bool,
}

impl Refusal {
    fn new(reason: DenialReason, why: impl Into<String>) -> Self {
        Self { reason, why: why.into(), unlisted_name: None, is_transient: false }
    }

    fn transient(why: &str) -> Self {
        Self { is_transient: true, ..Self::new(DenialReason::Unreachable, why) }
    }

    fn not_allowed() -> Self {
        Self::new(DenialReason::NotAllowed, "it is not on the Run's allowlist")
    }
}

/// The reason why a connection ended early.
enum ConnectionError {
    Denied(Refusal),
    /// The client or the server broke the connection. No denial is recorded for this.
    Broken,
    /// A write failed because the receiver accepts no more data. The receiver may still have data to send.
    WriteClosed,
}

impl From<Refusal> for ConnectionError {
    fn from(refusal: Refusal) -> Self {
        Self::Denied(refusal)
    }
}

impl From<std::io::Error> for ConnectionError {
    fn from(_: std::io::Error) -> Self {
        Self::Broken
    }
}
