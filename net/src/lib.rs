//! A Run's network: a dead end, in which only TCP and DNS have a route, and that route leads to the daemon.
//!
//! ```text
//! jail:     program ─▶ lo ──────────────────┐  one namespace
//!                                           ├─▶ prerouting: tproxy ─▶ the daemon's sockets
//! microVM:  program ─▶ eth0 ─▶ VMM ─▶ tap0 ─┘  the VMM's namespace
//! ```
//!
//! Each function acts on the network namespace of the calling thread.

mod divert;
mod listeners;
mod netlink;
mod routes;
mod syn_log;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use self::divert::{Ports, RELEASED_MARK, divert};
pub use self::listeners::loopback_listeners;
pub use self::routes::{is_own_address, send_device_to, wire_guest, wire_jail, wire_vmm};
pub use self::syn_log::{logged_packets, subscribe_to_syns};

// 198.18.0.0/15 is set aside for benchmarks, so no real destination is in it.
/// The name server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const RUN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// Stands for the host's loopback.
pub const HOST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 3);
/// Stands for the first name that the Run looks up. Later ones follow it.
pub const FIRST_NAME: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x6278, 0x6400, 0, 0, 0, 0, 1);
pub const RUN_V6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x6278, 0x6400, 0, 0, 0, 0, 2);
pub const DNS_PORT: u16 = 53;

pub const TAP: &str = "tap0";
/// Of the tap and of the guest's device alike, so that neither has to ask for the other's.
pub const MAC: [u8; 6] = [0x02, 0x73, 0x62, 0x78, 0x64, 0x00];

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
