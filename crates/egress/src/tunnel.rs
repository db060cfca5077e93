//! Connects the helper process of a remote MCP server to the network. The helper has no network of its own.
//! It names a destination, and gets one end of a socket pair whose bytes the daemon relays to there.
//!
//! A server chooses where its OAuth discovery and its redirects lead, and real servers use authorization
//! servers on other hosts. So any public address may be reached with TLS on port 443. Every other destination
//! must be the server's own, or be granted by the entry's rules.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use rustls::RootCertStore;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::OwnedSemaphorePermit;

use super::broker::loopback::LoopbackServer;
use super::denials::{DenialLog, DenialWatch};
use super::outbound::{Outbound, is_loopback};
use super::{ConnectionError, Egress, EgressAuditor, Refusal, relay};
use sandboxd_model::address::{is_public, unwrap_ipv4};
use sandboxd_model::{Denial, DenialReason, EgressRules, Host, RunId};

const HTTPS_PORT: u16 = 443;
const BUFFER_BYTES: usize = 16 << 10;

/// Opens the connections of one helper.
pub struct Tunnels {
    outbound: Outbound,
    /// The host and the port of the entry's URL.
    server: (Host, u16),
    denials: DenialLog,
}

/// An open connection, which counts against the cap on connections until it is dropped.
pub struct Tunnel {
    tunnels: Arc<Tunnels>,
    destination: (Host, u16),
    stream: TcpStream,
    _slot: OwnedSemaphorePermit,
}

/// What allows a destination. It decides which addresses the destination may have.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Grant {
    /// The entry's `allow` or `host_ports` lists it.
    Listed,
    /// It is the destination of the entry's URL.
    Server,
    /// Nothing lists it, so it must be public.
    Public,
}

impl Egress {
    pub fn tunnels(
        self: &Arc<Self>,
        id: &RunId,
        server: (Host, u16),
        rules: EgressRules,
        auditor: Arc<dyn EgressAuditor>,
    ) -> Arc<Tunnels> {
        Arc::new(Tunnels {
            outbound: Outbound::new(self, rules, auditor),
            server,
            denials: DenialLog::new(id),
        })
    }

    /// Returns the certificates against which servers are verified. The first call reads them from disk.
    pub fn trusted_roots(&self) -> Arc<RootCertStore> {
        self.tls.roots()
    }
}

impl Tunnels {
    /// Connects to a destination. `has_tls` says whether the helper will encrypt the connection.
    pub async fn open(self: &Arc<Self>, host: Host, port: u16, has_tls: bool) -> Result<Tunnel, Denial> {
        let Outbound { shared, rules, meter, .. } = &self.outbound;
        let connect = async {
            let grant = find_grant(&host, port, &self.server, rules)?;
            let slot = meter.admit_connection()?;
            let config = shared.config.get();
            let check =
                |found: &[_]| check_addresses(found, grant, has_tls, &config.egress.internal_networks);
            let stream = self.outbound.dial(&host, port, |found| check(found.as_slice())).await?;
            // A failure only means that the server has already closed the connection.
            let _ = relay::prepare(&stream);
            Ok((stream, slot))
        };
        let (stream, _slot) = connect.await.map_err(|refusal| self.deny(&host, port, refusal))?;
        Ok(Tunnel { tunnels: self.clone(), destination: (host, port), stream, _slot })
    }

    /// Returns a watch that collects each later denial until it is dropped.
    pub fn watch_denials(&self) -> DenialWatch {
        self.denials.watch()
    }

    fn deny(&self, host: &Host, port: u16, refusal: Refusal) -> Denial {
        let denial = self.outbound.deny(host, port, refusal);
        self.denials.record(&denial);
        denial
    }
}

impl Tunnel {
    /// Returns the user who has the other end of a connection to the host's loopback, if that is known.
    pub async fn owner(&self) -> Option<u32> {
        LoopbackServer::of(&self.stream).ok()?.find_owner().await.ok()
    }

    /// Refuses a connection to the host's loopback unless its server belongs to root or to `allowed_uid`.
    /// Call it before the secret with the name `secret` may be sent there.
    pub async fn check_owner(&self, secret: &str, allowed_uid: u32) -> Result<(), Denial> {
        let checked = match LoopbackServer::of(&self.stream) {
            Ok(server) => server.check_owner(secret, allowed_uid).await,
            Err(error) => Err(Refusal::new(DenialReason::Unreachable, error.to_string())),
        };
        checked.map_err(|refusal| self.tunnels.deny(&self.destination.0, self.destination.1, refusal))
    }

    /// Relays bytes until either side closes the connection, or a cap is reached.
    pub async fn relay(mut self, helper: &mut UnixStream) -> Result<(), Denial> {
        let outbound = &self.tunnels.outbound;
        let ((from_server, to_server), (from_helper, to_helper)) = (self.stream.split(), helper.split());
        let upload = async {
            match copy(from_helper, to_server, outbound).await {
                // A server may answer and close before it has read the whole request.
                Err(ConnectionError::WriteClosed) => std::future::pending().await,
                ended => ended,
            }
        };
        let ended = tokio::select! {
            ended = upload => ended,
            ended = copy(from_server, to_helper, outbound) => ended,
        };
        let (host, port) = &self.destination;
        if let Err(ConnectionError::Denied(refusal)) = ended {
            return Err(self.tunnels.deny(host, *port, refusal));
        }
        // HTTP marks the ends of its messages, so a reset is not needed to show that one was cut short.
        let _ = rustix::net::sockopt::set_socket_linger(&self.stream, None);
        Ok(())
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    outbound: &Outbound,
) -> Result<(), ConnectionError> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        outbound.meter.charge(length as u64)?;
        to.write_all(&buffer[..length]).await.map_err(|_| ConnectionError::WriteClosed)?;
    }
}

fn find_grant(host: &Host, port: u16, server: &(Host, u16), rules: &EgressRules) -> Result<Grant, Refusal> {
    let is_server =
        port == server.1 && (host.is_same_as(&server.0) || is_loopback(host) && is_loopback(&server.0));
    let is_internal = matches!(host, Host::Address(address) if !is_public(*address));
    match is_loopback(host) {
        true if rules.host_ports.contains(&port) => Ok(Grant::Listed),
        false if rules.permits(host, port) => Ok(Grant::Listed),
        _ if is_server => Ok(Grant::Server),
        true => Err(Refusal::new(
            DenialReason::InternalAddress,
            format!("it is a port of the host; {port} in `host_ports` would permit it"),
        )),
        false if is_internal => Err(unlisted_internal_address()),
        false if port == HTTPS_PORT => Ok(Grant::Public),
        false => Err(Refusal::new(DenialReason::NotAllowed, "it is not on the entry's allowlist")),
    }
}

/// Checks the addresses that the dialer has accepted. There are none if only the proxy can resolve the name.
fn check_addresses(
    addresses: &[IpAddr],
    grant: Grant,
    has_tls: bool,
    internal_networks: &[IpNet],
) -> Result<(), Refusal> {
    let is_granted =
        |address: &IpAddr| internal_networks.iter().any(|range| range.contains(&unwrap_ipv4(*address)));
    let is_internal = |address: &IpAddr| !is_public(*address) || is_granted(address);
    if grant == Grant::Public && addresses.iter().any(is_internal) {
        Err(unlisted_internal_address())
    } else if grant == Grant::Server
        && addresses.iter().any(|address| is_internal(address) && !is_granted(address))
    {
        let why = "it is not a public address, and egress.internal_networks does not grant it";
        Err(Refusal::new(DenialReason::InternalAddress, why))
    } else if !has_tls && (addresses.is_empty() || !addresses.iter().all(is_internal)) {
        let why = "it is not in an internal network, so it may be reached only with https";
        Err(Refusal::new(DenialReason::Malformed, why))
    } else {
        Ok(())
    }
}

fn unlisted_internal_address() -> Refusal {
    Refusal::new(DenialReason::InternalAddress, "it has an internal address, and `allow` does not list it")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(text: &str) -> Host {
        Host::from_authority(text).unwrap()
    }

    #[test]
    fn only_the_server_listed_destinations_and_public_https_are_allowed() {
        let allow = vec!["10.0.0.7:8443".parse().unwrap()];
        let rules = EgressRules { allow, host_ports: [9000].into(), ..EgressRules::default() };
        let grant = |server, to, port| find_grant(&host(to), port, &(host(server), 8000), &rules).ok();
        assert_eq!(grant("a.test", "a.test", 8000), Some(Grant::Server));
        assert_eq!(grant("localhost", "127.0.0.1", 8000), Some(Grant::Server));
        assert_eq!(grant("a.test", "b.test", 443), Some(Grant::Public));
        assert_eq!(grant("a.test", "10.0.0.7", 8443), Some(Grant::Listed));
        assert_eq!(grant("a.test", "[::1]", 9000), Some(Grant::Listed));
        for (to, port) in [
            ("a.test", 22),
            ("localhost", 8000),
            ("localhost", 443),
            ("10.0.0.7", 443),
            ("169.254.169.254", 80),
            ("[::ffff:169.254.169.254]", 443),
        ] {
            assert_eq!(grant("a.test", to, port), None, "{to}");
        }
    }

    #[test]
    fn an_internal_network_is_open_only_to_named_hosts_and_plain_http_only_there() {
        let [public, granted, other] = [[11, 0, 0, 1], [10, 0, 0, 1], [169, 254, 169, 254]].map(IpAddr::from);
        let passes = |found: &[IpAddr], grant, has_tls| {
            check_addresses(found, grant, has_tls, &[granted.into()]).is_ok()
        };
        assert!(passes(&[public], Grant::Public, true) && !passes(&[public, granted], Grant::Public, true));
        assert!(passes(&[granted], Grant::Server, false) && !passes(&[other], Grant::Server, true));
        assert!(!passes(&[granted, public], Grant::Listed, false) && !passes(&[], Grant::Server, false));
    }
}
