//! What keeps the gate in order: reloading, the audit log, and upkeep.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::{Gate, Visit, require_admin};
use crate::audit::{Anchors, Filter, Reader, Verified};
use crate::config::Config;
use crate::mcp::Launch;
use crate::model::{AUDIT_SCOPE, Caller, Entry, Error, Reason, Result};

const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const TIDY_INTERVAL: Duration = Duration::from_secs(60);
/// After their `expire_time`.
const APPROVAL_RETENTION: Duration = Duration::from_secs(24 * 3600);
/// Keys go a few at a time, so that no call waits long for the store.
const EXPIRY_BATCH: u32 = 64;
const EXPIRY_PAUSE: Duration = Duration::from_millis(20);

pub struct AuditStream {
    gate: Arc<Gate>,
    visit: Visit,
    reader: Reader,
}

impl Gate {
    pub async fn reload_for(self: &Arc<Self>, visit: &Visit) -> Result<Vec<String>> {
        require_admin(visit, "this changes the daemon for every caller")?;
        visit.admit();
        tokio::spawn(self.clone().reload(visit.entry(""))).await.map_err(anyhow::Error::from)?
    }

    /// `entry` says who has asked for it. Returns the new config's warnings.
    pub async fn reload(self: Arc<Self>, entry: Entry) -> Result<Vec<String>> {
        let (_turn, live) = (self.reloading.lock().await, self.config.clone());
        let config = match tokio::task::spawn_blocking(move || live.read_again())
            .await
            .map_err(anyhow::Error::from)?
        {
            Ok(config) => config,
            Err(error) => {
                let error = Error::new(
                    Reason::BadConfig,
                    format!("the config was not reloaded, and the old one stays: {error:#}"),
                );
                tracing::error!("{error}");
                self.audit.note(entry.with_outcome("failed").with_error(&error));
                return Err(error);
            }
        };
        self.audit.report(with_policy(entry.with_outcome("succeeded"), &config)).await;
        self.config.set(config);
        let config = self.config.get();
        let is_unlisted = |launch: &Launch| {
            config.mcp.get(&launch.name).is_none_or(|entry| entry.command != launch.entry.command)
        };
        self.servers.stop_where(is_unlisted).await;
        tracing::info!("reloaded");
        Ok(config.warnings())
            .inspect(|warnings| warnings.iter().for_each(|warning| tracing::warn!("{warning}")))
    }

    pub async fn read_audit(
        self: &Arc<Self>,
        visit: &Visit,
        like: Entry,
        since: Option<SystemTime>,
        after: u64,
        follow: bool,
    ) -> Result<AuditStream> {
        let reader =
            self.audit.read(Filter { sight: visit.sight(AUDIT_SCOPE), like, since, after }, follow).await?;
        Ok(AuditStream { gate: self.clone(), visit: visit.clone(), reader })
    }

    pub async fn verify_audit(&self, caller: &Caller, anchors: Anchors) -> Result<Verified> {
        require_admin(caller, "this reads the records of every tenant")?;
        self.audit.verify(anchors).await
    }

    pub fn record_daemon_start(&self) {
        self.audit.note(with_policy(
            Entry::new("daemon", "started").with("version", env!("CARGO_PKG_VERSION")),
            &self.config.get(),
        ));
    }

    /// Never returns.
    pub async fn keep_tidy(&self) {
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
        let tidy = async {
            loop {
                if let Err(error) =
                    self.store.delete_approvals_expired_before(SystemTime::now() - APPROVAL_RETENTION).await
                {
                    warn("delete old approvals", &error);
                }
                sleep(TIDY_INTERVAL).await;
                self.remarks.record_counts();
            }
        };
        let expire =
            async {
                loop {
                    let deleted = self
                        .store
                        .delete_expired_keys(EXPIRY_BATCH)
                        .await
                        .inspect_err(|error| warn("delete expired keys", error));
                    sleep(deleted.map_or(
                        TIDY_INTERVAL,
                        |has_more| if has_more { EXPIRY_PAUSE } else { SAVE_INTERVAL },
                    ))
                    .await;
                }
            };
        tokio::join!(save, tidy, expire, self.runs.hold_to_cpu_budgets());
    }

    /// Leaves live Runs as they are, for the next daemon.
    pub async fn close(&self) {
        self.servers.stop_all().await;
        if let Err(error) = self.accounts.save().await {
            tracing::warn!("cannot store what was spent: {error}");
        }
        self.remarks.record_counts();
        self.runs.record_counts();
        self.audit.note(Entry::new("daemon", "stopped"));
        self.audit.sync().await;
        self.runs.close();
    }
}

impl AuditStream {
    /// Ends in an error once its caller may see less than at first.
    pub async fn next(&mut self) -> Result<Option<Vec<String>>> {
        let lines = self.reader.next().await?;
        match self.gate.identify_again(&self.visit)?.sight(AUDIT_SCOPE) == self.visit.sight(AUDIT_SCOPE) {
            true => Ok(lines),
            false => Err(Error::new(Reason::UnknownCaller, "the caller's rights have changed; ask again")),
        }
    }
}

fn with_policy(entry: Entry, config: &Config) -> Entry {
    entry.with("policy", config.policy.as_ref().map(|policy| policy.digest.to_string()))
}
