//! Collects the gauges of Runs, pools and capacity for the metrics endpoint. It asks no agent, so no Run can
//! delay a scrape.

use super::Runs;
use sandboxd_monitoring::gauges::Gauges;

impl Runs {
    /// Returns the current gauges. This function blocks.
    pub fn measure(&self) -> anyhow::Result<Gauges> {
        let gauges = Gauges::default();
        for run in self.all() {
            // A Run with a CPU budget is counted by `enforce_cpu_budgets`. That loop tells from the increase
            // since the last count whether processes are still running, so a count here could hide them.
            if !run.account.has_cpu_budget() {
                run.count_cpu();
            }
            gauges.add_run(&run.spec.tenant, run.spec.backend, run.sandbox.host_memory());
        }
        self.pools.measure(&gauges);
        self.capacity.measure(&gauges)?;
        Ok(gauges)
    }
}
