//! The sockets with which the daemon sees each SYN of a Run, and then lets it through or refuses it.
//!
//! The packet rules drop a Run's SYN and send the daemon a copy. The `egress` crate decides what
//! becomes of it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::net::RecvFlags;
use sandboxd_net::{RELEASED_MARK, RUN, RUN_V6};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::sys;

pub struct SynSocket {
    /// It is `None` only while this is being dropped.
    log: Option<AsyncFd<OwnedFd>>,
    raw_v4: Socket,
    raw_v6: Option<Socket>,
    runtime: Handle,
}

impl SynSocket {
    /// Opens the sockets in the network namespace of the calling thread.
    pub fn open(log_group: u16, has_ipv6: bool, runtime: Handle) -> Result<Self> {
        let raw = |domain| {
            let protocol = Protocol::from(libc::IPPROTO_RAW);
            let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol));
            socket
                .and_then(|socket| socket.set_mark(RELEASED_MARK).map(|()| socket))
                .context("open a raw socket")
        };
        let (raw_v4, raw_v6) = (raw(Domain::IPV4)?, has_ipv6.then(|| raw(Domain::IPV6)).transpose()?);
        let log = sandboxd_net::subscribe_to_syns(log_group)?;
        let log = {
            let _entered = runtime.enter();
            sys::watch_readable(log)?
        };
        Ok(Self { log: Some(log), raw_v4, raw_v6, runtime })
    }

    /// Waits for SYNs, and returns their IP packets. The error `ENOBUFS` means that some were lost.
    pub async fn receive(&self) -> io::Result<Vec<Vec<u8>>> {
        let read = |log: &OwnedFd| {
            let mut datagram = [0; 2048];
            let (length, _) = rustix::net::recv(log, &mut datagram, RecvFlags::DONTWAIT)?;
            Ok(sandboxd_net::logged_packets(&datagram[..length]).map(Vec::from).collect())
        };
        self.log.as_ref().ok_or(io::ErrorKind::NotConnected)?.async_io(Interest::READABLE, read).await
    }

    /// Sends a SYN through the packet rules again. Its mark now takes it to the daemon's listener.
    pub fn release(&self, packet: &[u8], is_ipv4: bool) {
        self.send(packet, if is_ipv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }

    pub fn send_to_run(&self, packet: &[u8], is_ipv4: bool) {
        self.send(packet, if is_ipv4 { RUN.into() } else { RUN_V6.into() });
    }

    /// The kernel routes by `next_hop`, whatever addresses are in the packet. If the packet is lost, the Run's
    /// kernel sends its SYN again, so an error needs no handling.
    fn send(&self, packet: &[u8], next_hop: IpAddr) {
        if let Some(socket) = if next_hop.is_ipv4() { Some(&self.raw_v4) } else { self.raw_v6.as_ref() } {
            let _ = socket.send_to(packet, &SocketAddr::new(next_hop, 0).into());
        }
    }
}

impl Drop for SynSocket {
    /// Closing a netfilter socket can block for milliseconds, so another thread does it.
    fn drop(&mut self) {
        let log = self.log.take().map(AsyncFd::into_inner);
        self.runtime.spawn_blocking(move || drop(log));
    }
}
