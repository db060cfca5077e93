//! The traits through which a Run reports its usage to the gate, for quotas, budgets and the audit log. The
//! gate implements them, so this crate does not depend on the gate.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use sandboxd_egress::EgressAuditor;
use sandboxd_model::{AuditEntry, EndCause, Result, RunId, RunRecord, RunSpec};

/// A guard that keeps the budget usage of an MCP session in memory, so that the usage carries over from one
/// of the session's Runs to the next.
pub type SessionUsageGuard = Arc<dyn Send + Sync>;

/// Opens an [`Account`] for each Run.
#[async_trait]
pub trait Accounting: Send + Sync {
    /// Opens the account of a new Run. This reserves the Run's share of its tenant's quotas, if they have room.
    /// The Run must not be built unless this succeeds.
    async fn open(&self, id: &RunId, owner: &str, spec: &RunSpec) -> Result<Arc<dyn Account>>;

    /// Opens the account of a Run that an earlier daemon created, even if the Run exceeds its tenant's quota.
    async fn reopen(&self, record: &RunRecord) -> Result<Arc<dyn Account>>;

    fn retain_session_usage(&self, session_id: &str) -> SessionUsageGuard;

    /// Does the same for a session of an earlier daemon, and loads what that session has spent.
    async fn reopen_session_usage(&self, session_id: &str) -> Result<SessionUsageGuard>;
}

/// The account of one Run. The Run counts against its tenant's quota until the account is closed or dropped.
#[async_trait]
pub trait Account: EgressAuditor {
    /// Records the audit entry of a call that has ended.
    async fn report_call(&self, entry: AuditEntry);

    fn has_cpu_budget(&self) -> bool;

    /// Updates the account with the total CPU time that the Run has used. Returns the increase since the last
    /// update.
    fn count_cpu(&self, total: Duration) -> Duration;

    /// Fails if a CPU budget is used up.
    fn check_cpu(&self) -> Result<()>;

    /// Writes to the audit log the counts of the egress events that were not recorded individually.
    fn flush_event_counts(&self);

    /// Releases the Run's quota and records its end in the audit log.
    async fn close(&self, cause: &EndCause);
}
