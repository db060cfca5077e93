//! All that leaves a Run: its lookups, its connections, and the credentials that they carry.
//!
//! ```text
//! query ─▶ lookup: allowed? ─▶ outside: resolve, check ─▶ names: an address that stands for the name
//! SYN ───▶ allowed? ─▶ outside: dial what was checked ─▶ handshake ─▶ wire::screen: which name? ─┬─▶ relay
//!                                                                                                └─▶ broker
//! ```

mod broker;
mod connection;
mod denials;
mod gateway;
mod handshake;
mod lookup;
mod meter;
mod names;
mod outside;
mod proxy;
mod relay;
mod wire;
mod witness;

use std::path::Path;
use std::sync::Arc;

use self::broker::{Tls, Vault};
pub use self::denials::DenialWatch;
pub use self::gateway::Gateway;
use self::outside::Outside;
pub use self::witness::{Passage, Witness};
use crate::config::Live;
use crate::model::{DenialReason, Host, Result, RunId, RunSpec};
use crate::store::Store;

/// What the gateways of all Runs share.
pub struct Egress {
    outside: Outside,
    tls: Tls,
    config: Live,
    store: Store,
    /// Its Runs die with this process, so nothing is kept for another.
    tethered: bool,
}

impl Egress {
    pub fn new(config: &Live, state_dir: &Path, store: Store, tethered: bool) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            outside: Outside::new(config.clone()),
            tls: Tls::new(state_dir, config.get().egress.ca_file.as_deref())?,
            config: config.clone(),
            store,
            tethered,
        }))
    }

    /// Checks that a new Run's secrets can be read. Returns the certificate that it must trust, if it has any.
    pub async fn prepare_secrets(&self, spec: &RunSpec) -> Result<Option<String>> {
        if spec.secrets.is_empty() {
            return Ok(None);
        }
        Vault::check(&spec.secrets, &self.config.get().secrets).await?;
        Ok(Some(self.tls.authority()?.certificate_pem.clone()))
    }

    /// For a Run that died while the daemon was down.
    pub fn forget(id: &RunId, spec: &RunSpec) {
        Vault::forget(id, &spec.secrets);
    }
}

/// Why something was denied. The gateway adds what it was.
#[derive(Clone, Debug)]
struct Refusal {
    reason: DenialReason,
    why: String,
    /// The name to report, if that is not the one that was connected to.
    unlisted_name: Option<Host>,
    /// It may work if it is tried again.
    is_passing: bool,
}

impl Refusal {
    fn new(reason: DenialReason, why: impl Into<String>) -> Self {
        Self { reason, why: why.into(), unlisted_name: None, is_passing: false }
    }

    fn passing(why: &str) -> Self {
        Self { is_passing: true, ..Self::new(DenialReason::Unreachable, why) }
    }

    fn not_allowed() -> Self {
        Self::new(DenialReason::NotAllowed, "it is not on the Run's allowlist")
    }
}

/// Why a connection ended early.
enum Stop {
    Denied(Refusal),
    /// By one of its ends, which needs no explaining.
    Broken,
    /// The receiving end takes no more, but may still have something to say.
    Unheard,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Denied(refusal)
    }
}

impl From<std::io::Error> for Stop {
    fn from(_: std::io::Error) -> Self {
        Self::Broken
    }
}
