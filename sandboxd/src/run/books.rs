//! What Runs need of the gate: quotas, budgets and the audit log.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::egress::Witness;
use crate::model::{EndCause, Entry, Result, RunId, RunRecord, RunSpec};

/// While it is held, what the Runs of an MCP session have spent is not forgotten.
pub type Tab = Arc<dyn Send + Sync>;

#[async_trait]
pub trait Books: Send + Sync {
    /// The Run must not be built unless this succeeds.
    async fn open(&self, id: &RunId, owner: &str, spec: &RunSpec) -> Result<Arc<dyn Account>>;

    /// For a Run of an earlier daemon's, whether or not there is room for it.
    async fn reopen(&self, record: &RunRecord) -> Result<Arc<dyn Account>>;

    fn tab(&self, session_id: &str) -> Tab;
}

/// One Run's. It counts against its tenant's quota until it is closed or dropped.
#[async_trait]
pub trait Account: Witness {
    /// Of a command that has ended.
    async fn report(&self, entry: Entry);

    fn has_cpu_budget(&self) -> bool;

    /// Takes all that the Run has used so far. Returns how much of that is new.
    fn count_cpu(&self, total: Duration) -> Duration;

    fn check_cpu(&self) -> Result<()>;

    /// Of the egress events that had no record of their own.
    fn record_counts(&self);

    async fn close(&self, cause: &EndCause);
}
