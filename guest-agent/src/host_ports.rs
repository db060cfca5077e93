//! Makes ports of the host's loopback available on the Run's loopback.
//!
//! The agent listens on each port that the daemon lists, and relays every connection to the address that
//! stands for the host. This grants no access by itself: the daemon intercepts the relayed connection, like
//! any other egress, and decides whether to allow it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use sandboxd_proto::agent::{Failure, FailureCode};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_local};

use crate::failure::{describe, failure};

/// The most connections that are relayed at once, because each uses the agent's memory and descriptors.
/// Further connections wait.
const MAX_CONNECTIONS: usize = 1024;
static CONNECTION_PERMITS: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);

/// The forwarded ports, by number.
#[derive(Default)]
pub struct HostPorts(RefCell<HashMap<u16, Port>>);

struct Port {
    /// One socket for IPv4, and one for IPv6 if the Run has IPv6. They stay bound while the port is closed.
    sockets: Vec<OwnedFd>,
    /// The tasks that accept connections. There are none while the port is closed.
    acceptors: JoinSet<()>,
}

impl HostPorts {
    /// Replaces the set of forwarded ports. The ports in `closed` refuse connections, because nothing listens
    /// on them on the host. If a new port is already in use in the Run, this fails and changes nothing.
    pub fn set(&self, ports: &[u32], closed: &[u32]) -> Result<(), Failure> {
        let taken = |number: u16, error| {
            failure(
                FailureCode::PortTaken,
                format!("port {number} of the Run's loopback: {}", describe(&error)),
            )
        };
        let mut forwarded = self.0.borrow_mut();
        let new = ports.iter().map(|port| *port as u16).filter(|port| !forwarded.contains_key(port));
        let bind = |number| Ok((number, Port::bind(number).map_err(|error| taken(number, error))?));
        let new: Vec<_> = new.map(bind).collect::<Result<_, Failure>>()?;
        forwarded.retain(|port, _| ports.contains(&u32::from(*port)));
        forwarded.extend(new);
        for (&number, port) in forwarded.iter_mut() {
            let changed = if closed.contains(&number.into()) { port.close() } else { port.open(number) };
            changed.map_err(|error| taken(number, error))?;
        }
        Ok(())
    }
}

impl Port {
    fn bind(number: u16) -> io::Result<Self> {
        let bind = |family, address: SocketAddr| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &address).map(|()| socket)
        };
        let v4 = bind(AddressFamily::INET, (Ipv4Addr::LOCALHOST, number).into())?;
        let v6 = bind(AddressFamily::INET6, (Ipv6Addr::LOCALHOST, number).into());
        Ok(Self { sockets: [v4].into_iter().chain(v6).collect(), acceptors: JoinSet::new() })
    }

    /// Starts listening, unless the port is already open.
    fn open(&mut self, number: u16) -> io::Result<()> {
        for socket in self.sockets.iter().skip(self.acceptors.len()) {
            // Connections from the last time that the port was open may still hold the address.
            sockopt::set_socket_reuseaddr(socket, true)?;
            net::listen(socket, 1024)?;
            self.acceptors.spawn_local(accept(TcpListener::from_std(socket.try_clone()?.into())?, number));
        }
        Ok(())
    }

    /// Stops listening, but keeps the port bound.
    fn close(&mut self) -> io::Result<()> {
        let listening = std::mem::take(&mut self.acceptors).len();
        for socket in &self.sockets {
            // With SO_REUSEADDR set, a server in the Run could bind the port while it is closed.
            sockopt::set_socket_reuseaddr(socket, false)?;
        }
        Ok(self.sockets[..listening].iter().try_for_each(|socket| net::shutdown(socket, Shutdown::Read))?)
    }
}

async fn accept(listener: TcpListener, port: u16) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let permit = CONNECTION_PERMITS.acquire().await;
        spawn_local(async move {
            let relay = async {
                let mut server = TcpStream::connect((sandboxd_net::HOST, port)).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            };
            if relay.await.is_err() {
                // Close with a TCP reset, so that the client cannot mistake a truncated stream for a complete
                // one.
                let _ = sockopt::set_socket_linger(&client, Some(Duration::ZERO));
            }
            drop(permit);
        });
    }
}
