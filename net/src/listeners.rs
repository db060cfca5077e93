//! Asks the kernel which TCP ports have a listener, without connecting to any. The daemon uses this to decide
//! which host ports to offer inside a Run. It also asks who owns a connection, before the broker sends a
//! secret through a host port.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::netlink::{Message, Socket};

// From linux/sock_diag.h, linux/inet_diag.h and net/tcp_states.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u32 = 1;
const TCP_LISTEN: u32 = 10;
const SOCKET_ID_BYTES: usize = 48;
const PORT_OFFSET: usize = 4;
const PEER_PORT_OFFSET: usize = 6;
const ADDRESS_OFFSET: usize = 8;
const PEER_ADDRESS_OFFSET: usize = 24;
const UID_OFFSET: usize = 64;
const INODE_OFFSET: usize = 68;

/// Returns the ports that accept connections to 127.0.0.1 or ::1.
pub fn loopback_listeners() -> io::Result<BTreeSet<u16>> {
    let mut ports = BTreeSet::new();
    for_each_socket(TCP_LISTEN, [0, 0], |family, socket| {
        let is_reachable = |own: &SocketAddr| {
            own.ip().is_unspecified() || own.ip() == Ipv4Addr::LOCALHOST || own.ip() == Ipv6Addr::LOCALHOST
        };
        let own = address_at(family, socket, ADDRESS_OFFSET, PORT_OFFSET);
        ports.extend(own.filter(is_reachable).map(|own| own.port()));
    })?;
    Ok(ports)
}

/// Returns the uid of the process that accepted the connection from `client` to `server`, both of which are
/// on this host. Returns `None` if no process has accepted it yet, or if it is closed.
pub fn connection_owner(server: SocketAddr, client: SocketAddr) -> io::Result<Option<u32>> {
    let mut owner = None;
    for_each_socket(TCP_ESTABLISHED, [server.port(), client.port()], |family, socket| {
        let number = |offset: usize| Some(u32::from_ne_bytes(*socket.get(offset..)?.first_chunk()?));
        // A connection that waits to be accepted has no inode, and the kernel may report root as its owner.
        if address_at(family, socket, ADDRESS_OFFSET, PORT_OFFSET) == Some(server)
            && address_at(family, socket, PEER_ADDRESS_OFFSET, PEER_PORT_OFFSET) == Some(client)
            && number(INODE_OFFSET).is_some_and(|inode: u32| inode != 0)
        {
            owner = number(UID_OFFSET);
        }
    })?;
    Ok(owner)
}

/// Calls `visit` with the family and the `inet_diag_msg` of each TCP socket in `state`. `ports` selects the
/// socket's own port and its peer's, and 0 selects any.
fn for_each_socket(state: u32, ports: [u16; 2], mut visit: impl FnMut(libc::c_int, &[u8])) -> io::Result<()> {
    let socket = Socket::open(Some(rustix::net::netlink::SOCK_DIAG))?;
    let mut id = [0; SOCKET_ID_BYTES];
    id[..4].copy_from_slice(ports.map(u16::to_be_bytes).as_flattened());
    for family in [libc::AF_INET, libc::AF_INET6] {
        let states = (1u32 << state).to_ne_bytes();
        let family_header = [&[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..], &states, &id].concat();
        let request = Message::new(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, &family_header);
        socket.dump(request, |found| visit(family, found))?;
    }
    Ok(())
}

/// Reads the address and the port at these offsets of an `inet_diag_msg`.
fn address_at(family: libc::c_int, socket: &[u8], address: usize, port: usize) -> Option<SocketAddr> {
    let octets = socket.get(address..)?;
    let address = match family {
        libc::AF_INET => IpAddr::from(*octets.first_chunk::<4>()?),
        _ => IpAddr::from(*octets.first_chunk::<16>()?).to_canonical(),
    };
    Some((address, u16::from_be_bytes(*socket.get(port..)?.first_chunk()?)).into())
}
