//! Sets up a Run's network namespace. The namespace has no link to any real network. Apart from traffic that
//! stays in the Run or on its private networks, only TCP and DNS have a route, and that route leads to the
//! daemon's sockets.
//!
//! ```text
//! jail:     program ─▶ lo ──────────────────┐  one namespace
//!                                           ├─▶ prerouting: tproxy ─▶ the daemon's sockets
//! microVM:  program ─▶ eth0 ─▶ VMM ─▶ tap0 ─┘  the VMM's namespace
//! ```
//!
//! The daemon and a microVM's init call this crate. `routes` configures devices and routes, `divert` installs
//! the packet rules, `syn_log` receives the SYNs that those rules hold back, and `listeners` lists listening
//! ports. `private` links the members of a private network, and `subnet` has their addresses. All of them use
//! `netlink`. Each function acts on the network namespace of the calling thread.

mod divert;
mod listeners;
mod netlink;
mod private;
mod routes;
mod subnet;
mod syn_log;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use self::divert::{Ports, RELEASED_MARK, divert};
pub use self::listeners::{connection_owner, loopback_listeners};
pub use self::private::{MemberKind, Router, add_to_jail, add_to_vmm, replace_in_guest};
pub use self::routes::{configure_guest, configure_jail, configure_vmm, is_own_address, move_device_to};
pub use self::subnet::Subnet;
pub use self::syn_log::{logged_packets, subscribe_to_syns};

// 198.18.0.0/15 is reserved for benchmarks, so no real destination is in it.
/// The daemon's address, at which a Run finds its name server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The Run's own address.
pub const RUN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// The address that a Run connects to in order to reach the host's loopback interface.
pub const HOST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 3);
/// The first of the synthetic addresses, which stand for names that cannot have a real address in the Run.
pub const FIRST_NAME: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x6278, 0x6400, 0, 0, 0, 0, 1);
pub const RUN_V6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x6278, 0x6400, 0, 0, 0, 0, 2);
pub const DNS_PORT: u16 = 53;

/// The name of the tap device in a VMM's network namespace.
pub const TAP: &str = "tap0";
/// The MAC address of both the tap and the guest's device. They share it so that neither needs ARP.
pub const MAC: [u8; 6] = [0x02, 0x73, 0x62, 0x78, 0x64, 0x00];

/// Returns whether `address` is in 198.18.0.0/15, which has only the addresses that sandboxd makes up.
pub fn is_synthetic(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(v4) if matches!(v4.octets(), [198, 18 | 19, ..]))
}

/// Returns whether a Run's connection to `address` reaches the daemon as one to an outside server.
pub fn is_routed_out(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(v4) => matches!(v4.octets()[0], 0 | 240..),
        IpAddr::V6(v6) => {
            v6.is_unspecified() || v6.is_unicast_link_local() || [GATEWAY_V6, RUN_V6].contains(&v6)
        }
    };
    !(is_special || address.is_loopback() || address.is_multicast() || is_synthetic(address))
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
