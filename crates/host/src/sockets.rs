//! Opens the sockets through which the daemon receives a Run's DNS queries and TCP connections.
//!
//! The sockets are in the Run's network namespace, where packet rules divert traffic to them. The `egress`
//! crate serves them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use sandboxd_net::{GATEWAY, GATEWAY_V6, Ports};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::runtime::Handle;

use super::netns;
use super::syn_socket::SynSocket;

const BACKLOG: i32 = 1024;

/// The daemon's sockets in one Run's network namespace.
pub struct EgressSockets {
    pub dns: UdpSocket,
    /// The TCP listeners: one for IPv4, and one for IPv6 if the host supports it.
    pub listeners: Vec<TcpListener>,
    pub syns: SynSocket,
}

impl EgressSockets {
    /// Opens the sockets in the network namespace of `process`, which is a pidfd. It always binds new ports,
    /// because the Run may have taken the ports that an earlier daemon used. `addresses` are the Run's on its
    /// private networks, whose traffic does not go to the daemon.
    pub async fn open(process: OwnedFd, addresses: Vec<Ipv4Addr>) -> Result<Self> {
        tokio::task::spawn_blocking(move || Self::open_with_setup(process.as_fd(), &addresses, || Ok(())))
            .await?
    }

    /// Like [`Self::open`], but first runs `set_up` in that namespace. This blocks.
    pub fn open_with_setup(
        process: BorrowedFd,
        addresses: &[Ipv4Addr],
        set_up: impl FnOnce() -> Result<()> + Send,
    ) -> Result<Self> {
        let runtime = Handle::current();
        let (dns, listeners, syns, netlink) =
            netns::within(process, || set_up().and_then(|()| bind_all(runtime, addresses)))?;
        // Closing a netfilter socket can block for milliseconds, which would delay the Run's start.
        tokio::task::spawn_blocking(move || drop(netlink));
        let listeners = listeners.into_iter().map(|socket| TcpListener::from_std(socket.into()));
        Ok(Self {
            dns: UdpSocket::from_std(dns.into())?,
            listeners: listeners.collect::<Result<_, _>>()?,
            syns,
        })
    }
}

/// Binds the sockets and diverts the Run's traffic to them. Also returns the netlink socket that set the
/// rules, so that the caller can close it on another thread.
fn bind_all(runtime: Handle, addresses: &[Ipv4Addr]) -> Result<(Socket, Vec<Socket>, SynSocket, OwnedFd)> {
    let failed = "listen in the Run's network";
    let (dns, dns_port) = bind(GATEWAY.into(), Type::DGRAM).context(failed)?;
    let (v4, tcp) = bind(GATEWAY.into(), Type::STREAM).context(failed)?;
    let (v6, tcp_v6) = match bind(GATEWAY_V6.into(), Type::STREAM) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
        bound => Some(bound.context(failed)?),
    }
    .unzip();
    // An earlier daemon may still hold its NFLOG group, so this one needs another number. The new TCP port
    // serves as that number.
    let syns = SynSocket::open(tcp, tcp_v6.is_some(), runtime)?;
    let netlink = sandboxd_net::divert(&Ports { dns: dns_port, tcp, tcp_v6, syn_log_group: tcp }, addresses)?;
    Ok((dns, [v4].into_iter().chain(v6).collect(), syns, netlink))
}

/// Binds a transparent socket to a free port. Such a socket can use addresses that no device has, and so can
/// answer on behalf of any server.
fn bind(address: IpAddr, kind: Type) -> io::Result<(Socket, u16)> {
    let address = SocketAddr::new(address, 0);
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv4() { socket.set_ip_transparent_v4(true) } else { socket.set_ip_transparent_v6(true) }?;
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    let port = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?.port();
    Ok((socket, port))
}
