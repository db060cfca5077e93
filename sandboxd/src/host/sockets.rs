//! The daemon's sockets in a Run's network namespace.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use sandboxd_net::{GATEWAY, GATEWAY_V6, Ports};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::runtime::Handle;

use super::netns;
use super::syn_socket::SynSocket;

const BACKLOG: i32 = 1024;

pub struct Sockets {
    pub dns: UdpSocket,
    pub listeners: Vec<TcpListener>,
    pub syns: SynSocket,
}

impl Sockets {
    /// In the namespace of `process`, a pidfd. On fresh ports, because the Run may have taken those of an earlier daemon.
    pub async fn open(process: OwnedFd) -> Result<Self> {
        tokio::task::spawn_blocking(move || Self::open_after(process.as_fd(), || Ok(()))).await?
    }

    /// The same, once `wire` has run in that namespace. It blocks.
    pub fn open_after(process: BorrowedFd, wire: fn() -> Result<()>) -> Result<Self> {
        let runtime = Handle::current();
        let (dns, listeners, syns, netlink) =
            netns::within(process, || wire().and_then(|()| bind_all(runtime)))?;
        tokio::task::spawn_blocking(move || drop(netlink));
        let listeners = listeners.into_iter().map(|socket| TcpListener::from_std(socket.into()));
        Ok(Self {
            dns: UdpSocket::from_std(dns.into())?,
            listeners: listeners.collect::<Result<_, _>>()?,
            syns,
        })
    }
}

fn bind_all(runtime: Handle) -> Result<(Socket, Vec<Socket>, SynSocket, OwnedFd)> {
    let failed = "listen in the Run's network";
    let (dns, dns_port) = bind(GATEWAY.into(), Type::DGRAM).context(failed)?;
    let (v4, tcp) = bind(GATEWAY.into(), Type::STREAM).context(failed)?;
    let (v6, tcp_v6) = match bind(GATEWAY_V6.into(), Type::STREAM) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
        bound => Some(bound.context(failed)?),
    }
    .unzip();
    // The port serves as a fresh group number, in case an earlier daemon's socket has not been closed yet.
    let syns = SynSocket::open(tcp, tcp_v6.is_some(), runtime)?;
    let netlink = sandboxd_net::divert(&Ports { dns: dns_port, tcp, tcp_v6, syn_log_group: tcp })?;
    Ok((dns, [v4].into_iter().chain(v6).collect(), syns, netlink))
}

/// A transparent socket may have an address that no device has, and so answer in the name of any server.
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
