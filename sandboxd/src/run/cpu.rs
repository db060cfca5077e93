//! Holds Runs to their budgets of CPU time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{Empty, Measures};

use super::{Run, Runs};
use crate::model::lock;

const INTERVAL: Duration = Duration::from_millis(500);
/// More than an agent with no calls uses in that time.
const STIRRING: Duration = Duration::from_millis(25);

impl Runs {
    /// Never returns.
    pub async fn hold_to_cpu_budgets(&self) {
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
                if is_spent && (!was_spent || used > STIRRING) {
                    tokio::spawn(run.cancel_all());
                }
            }
        }
    }
}

impl Run {
    /// Brings its account up to date. Returns what it has used since that last was.
    pub(super) fn count_cpu(&self) -> Duration {
        self.account.count_cpu(self.sandbox.usage(&Measures::default()).cpu_time)
    }

    /// So that calls which are shorter than the interval cannot run on a budget that is spent.
    pub fn count_budgeted_cpu(&self) {
        if self.account.has_cpu_budget() {
            self.count_cpu();
        }
    }

    pub fn is_out_of_cpu(&self) -> bool {
        self.is_out_of_cpu.load(Relaxed)
    }

    /// The Run lives on, so that its files can be fetched.
    async fn cancel_all(self: Arc<Self>) {
        if self.ask(Operation::CancelAll(Empty {})).await.is_err() {
            self.is_out_of_cpu.store(false, Relaxed);
        }
    }
}
