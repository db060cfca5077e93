//! The methods of [`Run`] that change its egress rules and secrets, and that report its denials. They keep
//! the Run's gateway, its stored record and its agent consistent.

use std::sync::Arc;
use std::time::Instant;

use super::lifecycle::Run;
use super::sharing::SharingLock;
use sandboxd_egress::DenialWatch;
use sandboxd_model::{Denial, Denials, EgressRules, Result, SecretValue, lock};

impl Run {
    /// Replaces the Run's egress rules with the result of `decide`, which is given the current rules. No
    /// other change can happen in between. `sharing_lock` is held until the change has taken effect.
    pub async fn change_egress(
        self: Arc<Self>,
        decide: impl FnOnce(EgressRules) -> Result<EgressRules> + Send + 'static,
        sharing_lock: Option<SharingLock>,
    ) -> Result<()> {
        // This runs in its own task, so that canceling the request cannot leave the gateway and the store
        // with different rules.
        let change = async move {
            let _guards = (sharing_lock, self.record_lock.lock().await);
            self.ensure_not_ended()?;
            let old = lock(&self.record).spec.granted.egress.clone();
            let new = decide(old.clone())?;
            let opens_ports = !new.host_ports.is_subset(&old.host_ports);
            if opens_ports {
                self.send_host_ports(&new.host_ports).await?;
            }
            let mut record = self.record();
            record.spec.granted.egress = new.clone();
            self.store.put_run(&record).await?;
            *lock(&self.record) = record;
            self.gateway.set_rules(new.clone());
            lock(&self.shared).set_egress(&new);
            // This only makes the agent stop listening on the removed ports. The gateway already blocks them,
            // whatever the agent does.
            if !opens_ports && new.host_ports != old.host_ports {
                let _ = self.send_host_ports(&new.host_ports).await;
            }
            Ok(())
        };
        tokio::spawn(change).await.map_err(anyhow::Error::from)?
    }

    pub fn set_secret(&self, name: &str, value: SecretValue) -> Result<()> {
        self.ensure_not_ended()?;
        self.gateway.set_secret(name, value)
    }

    /// Collects the Run's denials from now on, until the returned value is dropped.
    pub fn watch_denials(&self) -> DenialWatch {
        self.gateway.watch_denials()
    }

    /// Returns the last denial of each destination that was denied after `start`, the newest first.
    pub fn denials_since(&self, start: Instant) -> Vec<Denial> {
        self.gateway.denials_since(start)
    }

    pub fn denials(&self) -> Denials {
        self.gateway.usage().denials
    }
}
