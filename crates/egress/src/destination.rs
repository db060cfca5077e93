//! Works out the [`Destination`] of a Run's TCP connection, for `connection.rs`.
//!
//! The Run's SYN has only an address, which may stand for several names and for itself. The daemon must reach
//! a server before the client says which it wants, because in some protocols the server speaks first. So it
//! starts with the likeliest host that the rules permit, and changes to another if the client then names one.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use sandboxd_net::{DNS_PORT, GATEWAY, HOST, is_synthetic};

use super::broker::loopback::LoopbackServer;
use super::pins::Constraints;
use super::{Gateway, Refusal};
use sandboxd_model::{EgressRules, Host, HostName};

/// The number of an address's names that are resolved for one connection, to find one that is still there.
const MAX_NAMES_TRIED: usize = 4;

/// The host and port that a Run is connecting to.
#[derive(Clone)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    pub kind: Kind,
    /// The address in the Run's SYN.
    pub address: IpAddr,
    /// The server that was reached, if this is a host port and the broker has the connection.
    pub loopback_server: Option<Arc<LoopbackServer>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A destination that the allowlist must permit.
    External,
    /// A port on the host's loopback interface.
    HostPort,
    /// The Run's own name server, reached over TCP.
    NameServer,
}

impl Destination {
    /// Returns the likeliest destination of a connection to `server`. It is a permitted one if there is any.
    pub fn from_address(server: SocketAddr, gateway: &Gateway) -> Self {
        let (address, port) = (server.ip(), server.port());
        let mut to =
            Self { host: Host::Address(address), port, kind: Kind::External, address, loopback_server: None };
        match address {
            IpAddr::V4(GATEWAY) if port == DNS_PORT => to.kind = Kind::NameServer,
            IpAddr::V4(HOST) => {
                (to.host, to.kind) = (Host::Address(Ipv4Addr::LOCALHOST.into()), Kind::HostPort)
            }
            _ => {
                let mut name = to.permitted_names(gateway).next();
                if name.is_none() && !to.permits_address(gateway) {
                    // The connection will be refused, and the denial should name what the program looked up.
                    name = gateway.names.names_at(address).into_iter().next();
                }
                to.host = name.map_or(to.host, Host::Name);
            }
        }
        to
    }

    /// Returns the host that a secret must be bound to, in order to be sent here.
    pub fn secret_host(&self) -> Host {
        self.loopback_server.as_ref().map_or(self.host.clone(), |server| Host::Address(server.address.ip()))
    }

    pub fn is_permitted_by(&self, rules: &EgressRules) -> bool {
        match self.kind {
            Kind::External => rules.permits(&self.host, self.port),
            Kind::HostPort => rules.host_ports.contains(&self.port),
            Kind::NameServer => true,
        }
    }

    /// If the address stands for several hosts, changes to one that is still at that address. A connection
    /// that names no host then reaches the server that it would reach from any other machine.
    pub async fn prefer_current_host(&mut self, gateway: &Gateway) {
        let names = Vec::from_iter(self.permitted_names(gateway).take(MAX_NAMES_TRIED));
        let has_own_rule = gateway.has_rule_for(self.address) && self.permits_address(gateway);
        if names.len() + usize::from(has_own_rule) < 2 {
            return;
        }
        for name in names {
            let found = gateway.names.resolve_cached(&name, &gateway.rules, &gateway.shared.dialer).await;
            if found.is_ok_and(|found| found.may_include(self.address)) {
                self.host = Host::Name(name);
                return;
            }
        }
        if has_own_rule {
            self.host = Host::Address(self.address);
        }
    }

    /// Returns the host that the connection is really for, if the first name that its client asks for shows
    /// that to be another one.
    pub fn corrected_host(&self, requested: &Host, gateway: &Gateway) -> Result<Option<Host>, Refusal> {
        let host = match requested {
            _ if requested.is_same_as(&self.host) => return Ok(None),
            Host::Name(name) if gateway.names.is_pinned(name, self.address) => requested.clone(),
            _ if self.permits_address(gateway) => Host::Address(self.address),
            _ => return Ok(None),
        };
        if !gateway.rules.borrow().permits(&host, self.port) {
            return Err(Refusal { unlisted_name: Some(host), ..Refusal::not_allowed() });
        }
        Ok(Some(host).filter(|host| *host != self.host))
    }

    /// Returns the names at the address that the rules permit on the port, the latest to be looked up first.
    fn permitted_names(&self, gateway: &Gateway) -> impl Iterator<Item = HostName> {
        let is_permitted =
            |name: &HostName| gateway.rules.borrow().permits(&Host::Name(name.clone()), self.port);
        gateway.names.names_at(self.address).into_iter().filter(is_permitted)
    }

    /// Returns whether the rules permit the address itself, whatever names it has.
    fn permits_address(&self, gateway: &Gateway) -> bool {
        !is_synthetic(self.address) && gateway.rules.borrow().permits(&Host::Address(self.address), self.port)
    }
}
