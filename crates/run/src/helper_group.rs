//! Caps and charges the helper processes of a remote MCP server, which run outside any sandbox. The helpers
//! of one session or one login share a cgroup, and count as one Run against capacity, quotas and budgets.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::task::{block_in_place, spawn_blocking};
use tokio_util::sync::CancellationToken;

use super::{Account, Runs};
use sandboxd_host::cgroup::Cgroup;
use sandboxd_model::{Caps, EndCause, Result, RunId, RunSpec};

const CPU_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// A group of helpers. They are killed when it is closed or dropped.
pub struct HelperGroup {
    /// The id under which the audit log has the group.
    pub id: RunId,
    pub account: Arc<dyn Account>,
    /// Canceled when a CPU budget is used up. The group's owner must then stop its helpers.
    pub out_of_cpu: CancellationToken,
    cgroup: Cgroup,
    closing: CancellationToken,
    closed: CancellationToken,
}

impl Runs {
    /// Opens a group with the caps of `spec`, if the host and the tenant's quota have room for it.
    pub async fn open_helper_group(&self, owner: &str, spec: &RunSpec) -> Result<HelperGroup> {
        let (id, caps) = (self.new_id(), Caps { disk: 0, ..spec.granted.caps });
        let reservation = self.capacity.reserve_run(&caps, self.requester(owner))?;
        let account = self.accounting.open(&id, owner, spec).await?;
        self.shrink_pools();
        let cgroup = self.backends.helper_cgroup(&id);
        let [out_of_cpu, closing, closed] = [(); 3].map(|()| CancellationToken::new());
        let group = HelperGroup { id, account, out_of_cpu, cgroup, closing, closed };
        let supervision = group.supervise();
        let closed_guard = group.closed.clone().drop_guard();
        tokio::spawn(async move {
            supervision.await;
            drop(reservation);
            drop(closed_guard);
        });
        block_in_place(|| group.cgroup.create().and_then(|()| group.cgroup.set_caps(&caps)))?;
        Ok(group)
    }
}

impl HelperGroup {
    /// Moves a process into the group. This function blocks.
    pub fn add(&self, pid: u32) -> anyhow::Result<()> {
        self.cgroup.legacy.values().chain([&self.cgroup.unified]).try_for_each(|dir| {
            fs::write(dir.join("cgroup.procs"), pid.to_string())
                .with_context(|| format!("join {}", dir.display()))
        })
    }

    /// Kills the helpers, and returns once their share of the host and of the quota is free.
    pub async fn close(&self) {
        self.closing.cancel();
        self.closed.cancelled().await;
    }

    /// Returns the task that charges the group's CPU time, and that finally removes the group.
    fn supervise(&self) -> impl Future<Output = ()> + use<> {
        let (account, cgroup) = (self.account.clone(), self.cgroup.clone());
        let (closing, out_of_cpu) = (self.closing.clone(), self.out_of_cpu.clone());
        async move {
            let count_cpu = || _ = account.count_cpu(block_in_place(|| cgroup.usage().cpu_time));
            while closing.run_until_cancelled(tokio::time::sleep(CPU_CHECK_INTERVAL)).await.is_some() {
                if account.has_cpu_budget() {
                    count_cpu();
                    if account.check_cpu().is_err() {
                        out_of_cpu.cancel();
                    }
                }
            }
            count_cpu();
            if let Ok(Err(error)) = spawn_blocking(move || cgroup.destroy(KILL_TIMEOUT)).await {
                tracing::error!("cannot remove the helpers of a remote server: {error:#}");
            }
            account.close(&EndCause::Destroyed).await;
        }
    }
}

impl Drop for HelperGroup {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}
