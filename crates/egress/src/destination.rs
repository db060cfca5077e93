//! The [`Destination`] of a Run's TCP connection. `connection` works it out from the address in the Run's SYN,
//! and passes it to the broker.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use sandboxd_net::{DNS_PORT, GATEWAY, HOST};

use super::name_table::NameTable;
use sandboxd_model::{EgressRules, Host};

/// The host and port that a Run is connecting to.
#[derive(Clone)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    pub kind: Kind,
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
    /// Translates the address that the Run connected to, which may be synthetic, into the real destination.
    pub fn from_address(address: SocketAddr, names: &NameTable) -> Self {
        let (host, kind) = match address.ip() {
            IpAddr::V4(GATEWAY) if address.port() == DNS_PORT => {
                (Host::Address(address.ip()), Kind::NameServer)
            }
            IpAddr::V4(HOST) => (Host::Address(Ipv4Addr::LOCALHOST.into()), Kind::HostPort),
            IpAddr::V4(v4) => {
                (names.name_at(v4).map_or(Host::Address(v4.into()), Host::Name), Kind::External)
            }
            v6 => (Host::Address(v6), Kind::External),
        };
        Self { host, port: address.port(), kind }
    }

    pub fn is_permitted_by(&self, rules: &EgressRules) -> bool {
        match self.kind {
            Kind::External => rules.permits(&self.host, self.port),
            Kind::HostPort => rules.host_ports.contains(&self.port),
            Kind::NameServer => true,
        }
    }
}
