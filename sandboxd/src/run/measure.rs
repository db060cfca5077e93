//! The Runs as a scrape sees them. It asks no agent, so no Run can hold it up.

use super::Runs;
use crate::monitoring::gauges::Gauges;

impl Runs {
    /// It blocks.
    pub fn measure(&self) -> anyhow::Result<Gauges> {
        let gauges = Gauges::default();
        for run in self.all() {
            // One with a budget is counted anyway, by a watch that must see all that is new.
            if !run.account.has_cpu_budget() {
                run.count_cpu();
            }
            gauges.add_run(&run.spec.tenant, run.spec.backend, run.sandbox.host_memory());
        }
        self.pools.measure(&gauges);
        self.ledger.measure(&gauges)?;
        Ok(gauges)
    }
}
