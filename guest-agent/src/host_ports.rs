//! Makes ports of the host's loopback appear on the Run's. This grants nothing: each connection goes on to the
//! daemon, which decides.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use sandboxd_proto::agent::{Failure, FailureCode};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_local};

use crate::failure::{describe, failure};

/// They take the agent's memory and descriptors. Further ones wait.
const MAX_CONNECTIONS: usize = 1024;
static TURNS: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);

#[derive(Default)]
pub struct HostPorts(RefCell<HashMap<u16, JoinSet<()>>>);

impl HostPorts {
    /// Changes nothing if one of them is taken.
    pub fn set(&self, ports: &[u32]) -> Result<(), Failure> {
        let mut offered = self.0.borrow_mut();
        let new = ports.iter().map(|port| *port as u16).filter(|port| !offered.contains_key(port));
        let new: Vec<_> = new.map(|port| Ok((port, offer(port)?))).collect::<Result<_, Failure>>()?;
        offered.retain(|port, _| ports.contains(&u32::from(*port)));
        offered.extend(new);
        Ok(())
    }
}

fn offer(port: u16) -> Result<JoinSet<()>, Failure> {
    let listen = |socket: std::io::Result<TcpSocket>, address| {
        let socket = socket?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(1024)
    };
    let taken = |error| {
        failure(FailureCode::PortTaken, format!("port {port} of the Run's loopback: {}", describe(&error)))
    };
    let v4 = listen(TcpSocket::new_v4(), (Ipv4Addr::LOCALHOST, port).into()).map_err(taken)?;
    let v6 = listen(TcpSocket::new_v6(), (Ipv6Addr::LOCALHOST, port).into());
    let mut tasks = JoinSet::new();
    for listener in [v4].into_iter().chain(v6) {
        tasks.spawn_local(accept(listener, port));
    }
    Ok(tasks)
}

async fn accept(listener: TcpListener, port: u16) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let turn = TURNS.acquire().await;
        spawn_local(async move {
            let relay = async {
                let mut server = TcpStream::connect((sandboxd_net::HOST, port)).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            };
            if relay.await.is_err() {
                // A reset, so that a cut stream does not pass for a whole one.
                let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
            }
            drop(turn);
        });
    }
}
