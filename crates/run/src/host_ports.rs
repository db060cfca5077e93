//! Keeps each of a Run's host ports open only while a server on the host is listening on that port.
//!
//! A host port appears on the Run's loopback interface. The daemon cannot reach that interface in a microVM,
//! so the agent listens there. The Run's kernel then accepts a connection before the daemon learns of it,
//! which is too late to refuse it. So the daemon tells the agent in advance which ports to close. It polls
//! the host's listening sockets, and also checks them before it forwards a command or stdin, because the
//! caller may have just started or stopped a server.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sandboxd_proto::agent::HostPorts;
use sandboxd_proto::agent::request::Operation as AgentRequest;

use super::{Run, Runs};
use sandboxd_model::{Result, lock};

const INTERVAL: Duration = Duration::from_millis(50);
/// The polling interval while no Run has a host port.
const IDLE_INTERVAL: Duration = Duration::from_millis(500);

/// Returns the ports on which the host is listening, or `None` if its kernel cannot list them. In that case
/// every host port stays open.
fn listening_ports() -> Option<BTreeSet<u16>> {
    sandboxd_net::loopback_listeners().ok()
}

/// Builds the message for the agent, in which each port without a listener is marked as closed.
fn host_ports_message(ports: Vec<u32>, listening_ports: Option<&BTreeSet<u16>>) -> HostPorts {
    let is_closed = |port: &u32| {
        listening_ports.is_some_and(|listening_ports| !listening_ports.contains(&(*port as u16)))
    };
    HostPorts { closed: ports.iter().copied().filter(is_closed).collect(), ports }
}

impl Runs {
    /// Polls the host's listening sockets and updates the agents. Returns once `runs` has been dropped.
    pub(super) async fn watch_host_ports(runs: Weak<Self>) {
        while let Some(mut all) = runs.upgrade().map(|runs| runs.all()) {
            all.retain(|run| run.has_host_ports());
            if all.is_empty() {
                tokio::time::sleep(IDLE_INTERVAL).await;
                continue;
            }
            let listening_ports = listening_ports();
            let is_outdated =
                |sent: &HostPorts| *sent != host_ports_message(sent.ports.clone(), listening_ports.as_ref());
            for run in all
                .into_iter()
                .filter(|run| run.sent_host_ports.try_lock().is_ok_and(|sent| is_outdated(&sent)))
            {
                tokio::spawn(async move { run.refresh_host_ports().await });
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }
}

impl Run {
    /// Tells the agent that `ports` are the Run's host ports.
    pub(super) async fn send_host_ports(&self, ports: &BTreeSet<u16>) -> Result<()> {
        let mut sent = self.sent_host_ports.lock().await;
        let wanted = host_ports_message(
            ports.iter().map(|port| u32::from(*port)).collect(),
            listening_ports().as_ref(),
        );
        self.query_agent(AgentRequest::SetHostPorts(wanted.clone())).await.map(|_| *sent = wanted)
    }

    pub(super) async fn resend_host_ports(self: Arc<Self>) -> Result<()> {
        let _guard = self.record_lock.lock().await;
        self.send_host_ports(&self.record().spec.granted.egress.host_ports).await
    }

    /// Updates the agent if a server on the host has started or stopped. If that fails, the next poll tries
    /// again.
    pub(super) async fn refresh_host_ports(&self) {
        if !self.has_host_ports() {
            return;
        }
        let mut sent = self.sent_host_ports.lock().await;
        let wanted = host_ports_message(sent.ports.clone(), listening_ports().as_ref());
        if wanted != *sent && self.query_agent(AgentRequest::SetHostPorts(wanted.clone())).await.is_ok() {
            *sent = wanted;
        }
    }

    fn has_host_ports(&self) -> bool {
        !lock(&self.record).spec.granted.egress.host_ports.is_empty()
    }
}
