//! Charges each Run's CPU time to its account, and kills the Run's processes when a CPU budget is used up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sandboxd_proto::agent::Empty;
use sandboxd_proto::agent::request::Operation as AgentRequest;

use super::{Run, Runs};
use sandboxd_model::lock;

const INTERVAL: Duration = Duration::from_millis(500);
/// More CPU time than an agent without calls uses in one [`INTERVAL`]. A Run that uses more has processes
/// running.
const IDLE_CPU_THRESHOLD: Duration = Duration::from_millis(25);

impl Runs {
    /// Periodically checks every Run that has a CPU budget. Never returns.
    pub async fn enforce_cpu_budgets(&self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let budgeted: Vec<_> =
                lock(&self.live).values().filter(|run| run.account.has_cpu_budget()).cloned().collect();
            if budgeted.is_empty() {
                continue;
            }
            let count = move || Vec::from_iter(budgeted.into_iter().map(|run| (run.count_cpu(), run)));
            for (used, run) in tokio::task::spawn_blocking(count).await.unwrap_or_default() {
                let is_spent = run.account.check_cpu().is_err();
                let was_spent = run.is_out_of_cpu.swap(is_spent, Relaxed);
                if is_spent && (!was_spent || used > IDLE_CPU_THRESHOLD) {
                    tokio::spawn(run.cancel_all());
                }
            }
        }
    }
}

impl Run {
    /// Charges the Run's CPU time to its account. Returns how much the Run has used since the previous count.
    pub(super) fn count_cpu(&self) -> Duration {
        self.account.count_cpu(self.sandbox.cpu_time())
    }

    /// Brings the account up to date if the Run has a CPU budget. The gate does this before each call, so
    /// that no call starts on a budget that was used up since the last periodic check.
    pub fn count_budgeted_cpu(&self) {
        if self.account.has_cpu_budget() {
            self.count_cpu();
        }
    }

    pub fn is_out_of_cpu(&self) -> bool {
        self.is_out_of_cpu.load(Relaxed)
    }

    /// Kills all of the Run's calls. The Run stays alive, so that its files can still be fetched.
    async fn cancel_all(self: Arc<Self>) {
        if self.query_agent(AgentRequest::CancelAll(Empty {})).await.is_err() {
            self.is_out_of_cpu.store(false, Relaxed);
        }
    }
}
