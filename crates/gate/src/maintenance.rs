//! The gate's background tasks, such as saving usage and deleting expired records. The daemon runs them while
//! it serves, and calls [`Gate::close`] when it stops.

use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::Gate;
use sandboxd_model::AuditEntry;

const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
/// How long an approval is kept after its `expire_time`.
const APPROVAL_RETENTION: Duration = Duration::from_secs(24 * 3600);
/// The pause between two batches of deleted keys. Small batches ensure that no call waits long for the store.
const EXPIRY_PAUSE: Duration = Duration::from_millis(20);

impl Gate {
    /// Runs all of the gate's background tasks. Never returns.
    pub async fn run_maintenance(&self) {
        let warn = |what: &str, error: &dyn std::fmt::Display| tracing::warn!("cannot {what}: {error:#}");
        let save = async {
            loop {
                sleep(SAVE_INTERVAL).await;
                if let Err(error) = self.accounts.save().await {
                    warn("store what was spent", &error);
                    sleep(10 * SAVE_INTERVAL).await;
                }
            }
        };
        let clean_up = async {
            if let Err(error) = self.store.expire_orphaned_keys(self.config.get().keys.retention).await {
                warn("expire orphaned keys", &error);
            }
            loop {
                if let Err(error) =
                    self.store.delete_approvals_expired_before(SystemTime::now() - APPROVAL_RETENTION).await
                {
                    warn("delete old approvals", &error);
                }
                sleep(CLEANUP_INTERVAL).await;
                self.rate_limited_audit.flush_counts();
            }
        };
        let expire = async {
            loop {
                let deleted = self
                    .store
                    .delete_expired_keys()
                    .await
                    .inspect_err(|error| warn("delete expired keys", error));
                sleep(deleted.map_or(10 * SAVE_INTERVAL, |has_more| {
                    if has_more { EXPIRY_PAUSE } else { SAVE_INTERVAL }
                }))
                .await;
            }
        };
        let reclaim = async {
            loop {
                sleep(SAVE_INTERVAL).await;
                if let Err(error) = self.store.reclaim_space().await {
                    warn("give back the space of deleted records", &error);
                    sleep(10 * SAVE_INTERVAL).await;
                }
            }
        };
        let expire_sessions = async {
            self.drop_unlisted_sessions();
            if let Err(error) = self.servers.expire_suspended().await {
                warn("delete the MCP sessions that nobody resumed", &error);
            }
            for entry in self.servers.take_unfinished_calls() {
                self.audit.enqueue(entry.with_outcome("lost"));
            }
        };
        let expire_steps = async {
            loop {
                self.held_results.drop_expired().await;
                if let Err(error) = self.steps.expire().await {
                    warn("store the marks of steps", &error);
                    sleep(10 * SAVE_INTERVAL).await;
                }
                sleep(SAVE_INTERVAL).await;
            }
        };
        tokio::join!(
            expire_steps,
            expire_sessions,
            save,
            clean_up,
            expire,
            reclaim,
            self.destroy_abandoned_runs(),
            self.stdin_trackers.drop_idle(),
            self.update_pool_plans(),
            self.runs.enforce_cpu_budgets()
        );
    }

    /// Stops the steps of builds and the MCP sessions that cannot be resumed, and saves usage and audit
    /// records before the daemon exits. Other Runs keep running, and the next daemon adopts them.
    pub async fn close(&self) {
        self.servers.suspend_or_stop_all().await;
        for run in self.runs.all().iter().filter(|run| run.spec.is_build_step) {
            if let Err(error) = run.destroy().await {
                tracing::warn!(run = %run.id, "cannot destroy the Run of a build: {error}");
            }
        }
        if let Err(error) = self.accounts.save().await {
            tracing::warn!("cannot store what was spent: {error}");
        }
        self.rate_limited_audit.flush_counts();
        self.runs.flush_event_counts();
        self.audit.enqueue(AuditEntry::new("daemon", "stopped"));
        self.audit.sync().await;
        self.runs.close().await;
        if !self.is_private
            && let Err(error) = self.store.sync_all().await
        {
            tracing::warn!("cannot checkpoint the store: {error:#}");
        }
    }
}
