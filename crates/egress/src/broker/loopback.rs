//! Brokers a connection to a host port that a secret is bound to. `connection.rs` calls this module.
//!
//! Such traffic never leaves the host, so it may be plain HTTP. But any local user can listen on a free port,
//! and a port number therefore does not identify a server. So an operator's secret is sent only if the
//! server's end of the connection belongs to root or to the secret's `server_user`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::client_stream::ClientStream;
use super::forward_requests;
use crate::destination::Destination;
use crate::{ConnectionError, Gateway, Refusal, relay};
use sandboxd_model::{DenialReason, Host};
use sandboxd_parsers::network::inspector::{Inspector, Verdict};

/// How long the server has to accept a connection. Until it does, the connection has no owner.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_POLL_INTERVAL: Duration = Duration::from_millis(5);
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_2_START: &[u8] = b"PRI ";

/// The two ends of the daemon's connection to a server on the host's loopback interface.
pub struct LoopbackServer {
    pub address: SocketAddr,
    daemon_address: SocketAddr,
    owner: OnceCell<u32>,
}

impl LoopbackServer {
    pub fn of(server: &TcpStream) -> std::io::Result<Self> {
        Ok(Self {
            address: server.peer_addr()?,
            daemon_address: server.local_addr()?,
            owner: OnceCell::new(),
        })
    }

    /// Refuses to send the secret `name` unless the server belongs to root or to `allowed_uid`.
    pub(crate) async fn check_owner(&self, name: &str, allowed_uid: u32) -> Result<(), Refusal> {
        let why = match self.owner.get_or_try_init(|| self.find_owner()).await {
            Ok(uid) if [0, allowed_uid].contains(uid) => return Ok(()),
            Ok(uid) => format!(
                "its server belongs to uid {uid}, which is neither root nor the server_user of {name}"
            ),
            Err(problem) => format!("the secret {name} needs a server with a known owner, and {problem}"),
        };
        Err(Refusal::new(DenialReason::SecretRefused, why))
    }

    pub(crate) async fn find_owner(&self) -> Result<u32, String> {
        let deadline = Instant::now() + ACCEPT_TIMEOUT;
        while Instant::now() < deadline {
            match sandboxd_net::connection_owner(self.address, self.daemon_address) {
                Ok(Some(uid)) => return Ok(uid),
                Ok(None) => sleep(ACCEPT_POLL_INTERVAL).await,
                Err(error) => return Err(format!("the kernel cannot list sockets: {error}")),
            }
        }
        Err("the server did not accept the connection".into())
    }
}

/// Serves a connection whose client may use either TLS or plain HTTP.
pub async fn serve(
    gateway: &Arc<Gateway>,
    mut to: Destination,
    client: TcpStream,
    server: TcpStream,
) -> Result<(), ConnectionError> {
    let mut received = Vec::new();
    while received.len() < HTTP_2_START.len() {
        receive_more(&client, &server, &mut received).await?;
    }
    if received[0] != TLS_HANDSHAKE {
        let is_http_2 = received.starts_with(HTTP_2_START);
        let client = TokioIo::new(ClientStream::new(gateway.clone(), to.clone(), client, received));
        return forward_requests(gateway.clone(), to, client, TokioIo::new(server), is_http_2).await;
    }
    let mut inspector = Inspector::new(to.port);
    loop {
        match inspector.inspect(&received) {
            Verdict::Wait => receive_more(&client, &server, &mut received).await?,
            Verdict::Tls { name, protocols } => {
                // Both certificates, the server's and the broker's, must be for what the client asked for.
                to.host = name.filter(Host::is_localhost).unwrap_or(to.host);
                let upstream = super::connect_upstream(gateway, &to, server, protocols).await?;
                return upstream.serve(client, received).await;
            }
            _ => {
                let why = "it has a secret, and the TLS ClientHello for it is malformed";
                return Err(Refusal::new(DenialReason::Malformed, why).into());
            }
        }
    }
}

/// Waits for more bytes from the client. It fails if either side closes first.
async fn receive_more(
    client: &TcpStream,
    server: &TcpStream,
    received: &mut Vec<u8>,
) -> Result<(), ConnectionError> {
    // An HTTP/2 server may send its settings first, so only the server's closing ends the wait.
    let server_closed = async {
        if server.peek(&mut [0]).await.is_ok_and(|length| length > 0) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        is_open = relay::receive(client, received) => is_open?.then_some(()).ok_or(ConnectionError::Broken),
        () = server_closed => Err(ConnectionError::Broken),
    }
}
