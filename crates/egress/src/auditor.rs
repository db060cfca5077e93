//! The trait through which a gateway writes to the audit log and charges budgets. The gate implements it.

use async_trait::async_trait;

use super::Refusal;
use sandboxd_model::{Denial, DenialReason, Error, HostName, Result};

/// An action that the Run's rules allow and that is about to happen. A destination has the form `HOST:PORT`.
pub enum EgressEvent<'a> {
    Lookup(&'a HostName),
    Connection(String),
    Secret { name: &'a str, destination: String },
}

#[async_trait]
pub trait EgressAuditor: Send + Sync {
    /// Checks the Run's limits and records the event. The action must not happen unless this succeeds.
    async fn authorize(&self, event: EgressEvent<'_>) -> Result<()>;

    fn record_denial(&self, denial: &Denial);

    /// Charges `bytes` to the egress budgets. It is called before the bytes are forwarded.
    fn charge(&self, bytes: u64) -> Result<()>;
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { is_transient: error.retry_after.is_some(), ..Self::new(DenialReason::Limit, error.message) }
    }
}
