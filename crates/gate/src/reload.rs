//! Reloads the config and the policy, on an admin's request or on a signal to the daemon. A reload applies
//! either completely or not at all. This file also audits the daemon's start, because that record has the
//! policy's digest, as a reload's record does.

use std::sync::Arc;

use super::identity::with_current_rights;
use super::{Gate, RequestContext, require_admin};
use sandboxd_config::{Config, ConfigErrors};
use sandboxd_mcp::Launch;
use sandboxd_model::{AuditEntry, Error, Reason, Result};

/// How many bytes of a config's errors the caller gets. The API cuts a whole message off at 900 bytes.
const MAX_LISTED_BYTES: usize = 760;
const NOT_RELOADED: &str = "the config was not reloaded, and the old one stays:";

impl Gate {
    /// Reloads on an admin's request. The reload continues even if the caller disconnects.
    pub async fn reload_for_caller(self: &Arc<Self>, context: &RequestContext) -> Result<Vec<String>> {
        require_admin(context, "this changes the daemon for every caller")?;
        context.stop_auditing_refusals();
        tokio::spawn(self.clone().reload(context.audit_entry(""))).await.map_err(anyhow::Error::from)?
    }

    /// Reloads, and stops the MCP sessions that the new config no longer allows. `entry` is the audit entry
    /// that says who asked for the reload. Returns the new config's warnings.
    pub async fn reload(self: Arc<Self>, entry: AuditEntry) -> Result<Vec<String>> {
        let (_guard, live) = (self.reloading.lock().await, self.config.clone());
        let config = match tokio::task::spawn_blocking(move || live.read_again())
            .await
            .map_err(anyhow::Error::from)?
        {
            Ok(config) => config,
            Err(error) => {
                let ConfigErrors(errors) =
                    error.downcast().unwrap_or_else(|error| ConfigErrors(vec![format!("{error:#}")]));
                errors.iter().for_each(|error| tracing::error!("{NOT_RELOADED} {error}"));
                let error = Error::new(Reason::BadConfig, refusal_message(&errors));
                self.audit.enqueue(entry.with_outcome("failed").with_error(&error));
                return Err(error);
            }
        };
        self.audit.enqueue_and_flush(with_policy_digest(entry.with_outcome("succeeded"), &config)).await;
        self.config.set(config);
        let config = self.config.get();
        self.servers.stop_where(|launch| !is_still_allowed(launch, &config)).await;
        self.drop_unlisted_sessions();
        tracing::info!("reloaded");
        Ok(config.warnings())
            .inspect(|warnings| warnings.iter().for_each(|warning| tracing::warn!("{warning}")))
    }

    /// Ends the previous daemon's MCP sessions whose servers are no longer in the config.
    pub(super) fn drop_unlisted_sessions(&self) {
        let config = self.config.get();
        self.servers.drop_suspended(|server| !config.mcp.contains_key(server));
    }

    pub fn record_daemon_start(&self) {
        self.audit.enqueue(with_policy_digest(
            AuditEntry::new("daemon", "started").with("version", env!("CARGO_PKG_VERSION")),
            &self.config.get(),
        ));
    }
}

/// Returns a message with one error on each line. It counts the errors for which it has no room.
fn refusal_message(errors: &[String]) -> String {
    let mut list = String::new();
    for (index, error) in errors.iter().enumerate() {
        if index > 0 && list.len() + error.len() >= MAX_LISTED_BYTES {
            let more = errors.len() - index;
            list += &format!("\nand {more} more, which `sandboxd config check` and the daemon's log list");
            break;
        }
        list += &format!("\n{error}");
    }
    format!("{NOT_RELOADED}{list}")
}

fn with_policy_digest(entry: AuditEntry, config: &Config) -> AuditEntry {
    entry.with("policy", config.policy.as_ref().map(|policy| policy.digest.to_string()))
}

/// Whether an open MCP session is still allowed under `config`. A session restarts its server with the
/// original settings, including the real values of its exposed secrets, so it must end if the command has
/// changed, if its caller has lost access, or if one of those secrets is no longer exposed.
fn is_still_allowed(Launch { name, entry: old, caller, .. }: &Launch, config: &Config) -> bool {
    config.mcp.get(name).is_some_and(|new| {
        new.command == old.command
            && new.remote == old.remote
            && config.may_use(&new.profile, &with_current_rights(caller, config))
            && old.exposed_secrets.keys().all(|secret| new.exposed_secrets.contains_key(secret))
    })
}
