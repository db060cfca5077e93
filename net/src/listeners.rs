//! Asks the kernel which TCP ports have a listener, without connecting to any. The daemon uses this to decide
//! which host ports to offer inside a Run.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::netlink::{Message, Socket};

// From linux/sock_diag.h, linux/inet_diag.h and net/tcp_states.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u32 = 10;
const SOCKET_ID_BYTES: usize = 48;
const PORT_OFFSET: usize = 4;
const ADDRESS_OFFSET: usize = 8;

/// Returns the ports that accept connections to 127.0.0.1 or ::1.
pub fn loopback_listeners() -> io::Result<BTreeSet<u16>> {
    let (socket, mut ports) = (Socket::open(Some(rustix::net::netlink::SOCK_DIAG))?, BTreeSet::new());
    for family in [libc::AF_INET, libc::AF_INET6] {
        let states = (1u32 << TCP_LISTEN).to_ne_bytes();
        let family_header =
            [&[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..], &states, &[0; SOCKET_ID_BYTES]].concat();
        let request = Message::new(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, &family_header);
        socket.dump(request, |listener| ports.extend(loopback_port(family, listener)))?;
    }
    Ok(ports)
}

/// Returns the port in an `inet_diag_msg`, if that listener can be reached at a loopback address.
fn loopback_port(family: libc::c_int, listener: &[u8]) -> Option<u16> {
    let octets = listener.get(ADDRESS_OFFSET..)?;
    let address = match family {
        libc::AF_INET => IpAddr::from(*octets.first_chunk::<4>()?),
        _ => IpAddr::from(*octets.first_chunk::<16>()?).to_canonical(),
    };
    let is_reachable =
        address.is_unspecified() || address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST;
    is_reachable.then(|| u16::from_be_bytes([listener[PORT_OFFSET], listener[PORT_OFFSET + 1]]))
}
