//! The connections that the daemon makes itself on a caller's behalf, for `download` and `tunnel`. They pass
//! the same address checks, caps and audit as a connection from a Run.

use std::sync::Arc;

use tokio::net::TcpStream;

use super::dialer::CheckedAddresses;
use super::meter::Meter;
use super::{Egress, EgressAuditor, EgressEvent, Refusal};
use sandboxd_model::{Denial, EgressRules, Host};

/// The rules, caps and audit that a group of connections shares.
pub struct Outbound {
    pub shared: Arc<Egress>,
    pub rules: EgressRules,
    pub auditor: Arc<dyn EgressAuditor>,
    pub meter: Meter,
}

impl Outbound {
    pub fn new(shared: &Arc<Egress>, rules: EgressRules, auditor: Arc<dyn EgressAuditor>) -> Self {
        Self { shared: shared.clone(), meter: Meter::new(&rules, auditor.clone()), rules, auditor }
    }

    /// Audits a connection that the caller has found to be allowed, and makes it. `check` may still refuse
    /// the addresses of a host that is not the loopback.
    pub async fn dial(
        &self,
        host: &Host,
        port: u16,
        check: impl FnOnce(&CheckedAddresses) -> Result<(), Refusal>,
    ) -> Result<TcpStream, Refusal> {
        let dialer = &self.shared.dialer;
        self.auditor.authorize(EgressEvent::Connection(host.with_port(port))).await?;
        let addresses = match host {
            _ if is_loopback(host) => return dialer.dial_loopback(port).await,
            Host::Name(name) => dialer.resolve(name, ()).await?,
            Host::Address(address) => dialer.check_address(*address)?,
        };
        check(&addresses)?;
        dialer.dial(host, port, addresses).await
    }

    /// Audits a denial, and returns it.
    pub fn deny(&self, host: &Host, port: u16, refusal: Refusal) -> Denial {
        let denial = refusal.into_denial(host, Some(port));
        self.auditor.record_denial(&denial);
        denial
    }
}

/// Returns whether `host` means the machine on which the daemon runs.
pub fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.as_str() == "localhost",
        Host::Address(address) => sandboxd_model::address::is_loopback(*address),
    }
}

#[cfg(test)]
mod tests {
    use url::Url;

    use super::*;

    #[test]
    fn every_spelling_of_the_hosts_loopback_needs_a_host_port() {
        let needs_host_port = |url: &str| {
            is_loopback(&Host::from_authority(Url::parse(url).unwrap().host_str().unwrap()).unwrap())
        };
        for host in ["LocalHost", "127.1", "0x7f000002", "0", "[::]", "[::1]", "[::ffff:127.0.0.1]"] {
            assert!(needs_host_port(&format!("http://{host}:81/")), "{host}");
        }
        assert!(!needs_host_port("http://localhost@example.com/"));
    }
}
