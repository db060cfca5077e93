//! Delays a Run's TCP handshake until the daemon has reached the real server, so that `connect` in the Run
//! succeeds only if that server accepted the connection.
//!
//! ```text
//! SYN ─▶ Dialing ─┬─ denied or unreachable ─▶ a reset: the Run gets ECONNREFUSED
//!                 └─ connected ─▶ Released ─ the listener accepts ─▶ Accepted
//! ```
//!
//! Each connection's task in `connection.rs` owns one [`Handshake`]. The listener hands an accepted socket to
//! that task, and resets any socket for which no task is waiting.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use super::relay;
use sandboxd_host::syn_socket::SynSocket;
use sandboxd_model::lock;
use sandboxd_parsers::network::syn::Syn;

/// How long the connection to a server is kept for a client that may have given up during the dial.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a socket error, which keeps a lasting error from using a whole CPU.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The handshakes of one Run, keyed by the addresses of the client and the server.
pub struct Handshakes {
    socket: SynSocket,
    entries: Mutex<HashMap<(SocketAddr, SocketAddr), Entry>>,
}

struct Entry {
    sequence_number: u32,
    state: State,
}

enum State {
    Dialing,
    /// The SYN has been passed on to the listener. The channel takes the accepted socket to the waiting task.
    Released(oneshot::Sender<TcpStream>),
    /// The entry stays, so that a late retransmission is not taken for a new connection.
    Accepted,
}

/// A SYN that has not been answered yet. Dropping it removes its entry.
pub struct Handshake {
    handshakes: Arc<Handshakes>,
    syn: Syn,
}

impl Handshakes {
    pub fn new(socket: SynSocket) -> Arc<Self> {
        Arc::new(Self { socket, entries: Mutex::default() })
    }

    /// Calls `begin` once for each new connection. It never returns.
    pub async fn receive_syns(self: Arc<Self>, begin: impl Fn(Handshake)) {
        loop {
            let packets = match self.socket.receive().await {
                Ok(packets) => packets,
                // The socket's buffer overflowed, so some SYNs were lost. The Run's kernel sends them again.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Vec::new(),
                Err(error) => {
                    tracing::debug!("cannot receive a Run's SYNs: {error}");
                    tokio::time::sleep(RETRY_INTERVAL).await;
                    continue;
                }
            };
            packets.iter().filter_map(|packet| self.register(Syn::parse(packet)?)).for_each(&begin);
            tokio::task::consume_budget().await;
        }
    }

    /// Hands each accepted socket to the task that released its SYN. It never returns.
    pub async fn accept_clients(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((client, client_address)) = listener.accept().await else {
                // The daemon is out of descriptors until some connection ends.
                tokio::time::sleep(RETRY_INTERVAL).await;
                continue;
            };
            // The local address of a transparent socket is the one that the Run asked for.
            let Ok(server_address) = relay::prepare(&client).and_then(|()| client.local_addr()) else {
                continue;
            };
            if let Some(entry) = lock(&self.entries).get_mut(&(client_address, server_address))
                && matches!(entry.state, State::Released(_))
                && let State::Released(task) = std::mem::replace(&mut entry.state, State::Accepted)
            {
                let _ = task.send(client);
            }
        }
    }

    /// Adds an entry for a new connection. Returns `None` if the SYN is a retransmission.
    fn register(self: &Arc<Self>, syn: Syn) -> Option<Handshake> {
        let (mut entries, sequence_number) = (lock(&self.entries), syn.sequence_number());
        match entries.get(&(syn.client, syn.server)) {
            Some(entry) if entry.sequence_number == sequence_number => {
                if matches!(entry.state, State::Released(_)) {
                    self.socket.release(&syn.to_packet(), syn.client.is_ipv4());
                }
                None
            }
            _ => {
                entries.insert((syn.client, syn.server), Entry { sequence_number, state: State::Dialing });
                Some(Handshake { handshakes: self.clone(), syn })
            }
        }
    }
}

impl Handshake {
    /// Returns the address that the Run is connecting to.
    pub fn server_address(&self) -> SocketAddr {
        self.syn.server
    }

    /// Sends a reset, which makes the Run's `connect` fail with `ECONNREFUSED`.
    pub fn refuse(&self) {
        self.handshakes.socket.send_to_run(&self.syn.refusal(), self.syn.client.is_ipv4());
    }

    /// Lets the handshake finish. Returns the Run's connection, or `None` if the client has given up.
    pub async fn accept(&self) -> Option<TcpStream> {
        let (task, accepted) = oneshot::channel();
        lock(&self.handshakes.entries).get_mut(&self.key()).filter(|entry| self.owns(entry))?.state =
            State::Released(task);
        self.handshakes.socket.release(&self.syn.to_packet(), self.syn.client.is_ipv4());
        tokio::time::timeout(ACCEPT_TIMEOUT, accepted).await.ok()?.ok()
    }

    fn key(&self) -> (SocketAddr, SocketAddr) {
        (self.syn.client, self.syn.server)
    }

    /// Returns whether `entry` belongs to this handshake. A newer connection from the same port replaces it.
    fn owns(&self, entry: &Entry) -> bool {
        entry.sequence_number == self.syn.sequence_number()
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        let mut entries = lock(&self.handshakes.entries);
        if entries.get(&self.key()).is_some_and(|entry| self.owns(entry)) {
            entries.remove(&self.key());
        }
    }
}
