//! The credential broker, which adds secrets to a Run's HTTPS requests so that the Run never sees them.
//!
//! `connection.rs` hands over each TLS connection to a host that a secret is bound to. The daemon then acts
//! as the TLS server for the Run and as the client of the real server. Each connection from the Run gets one
//! connection to the server, with the same HTTP version.
//!
//! This file sets up those connections, using `tls`, `client_stream` and `server_stream`. `exchange` forwards
//! each request. `substitution` and `credential` put the secrets from the Run's `Vault` into requests. `mask`
//! and `patterns` hide them in responses, for `masked_body` and `websocket`. `range`, `request_body` and
//! `grpc_framing` each handle one feature of HTTP. `loopback` covers a server behind a host port.

mod client_stream;
mod credential;
mod exchange;
mod grpc_framing;
pub mod loopback;
mod mask;
mod masked_body;
mod patterns;
mod range;
mod request_body;
mod server_stream;
mod substitution;
mod tls;
mod websocket;

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::rt::Executor;
use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use self::client_stream::ClientStream;
use self::exchange::{Forwarder, Sender};
pub use self::mask::Mask;
pub use self::tls::Tls;
use super::destination::Destination;
use super::{ConnectionError, Gateway, Refusal};
use sandboxd_model::{DenialReason, clip};

const HTTP_2: &[u8] = b"h2";
const HTTP_1: &[u8] = b"http/1.1";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);

// These limits bound the memory that one connection can use in the daemon.
const MAX_STREAMS: u32 = 100;
const BUFFER_BYTES: usize = 64 << 10;
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 2 << 20;

/// Returns whether the broker should take over a TLS connection. `protocols` is the client's ALPN list. On a
/// port other than 443, a client that offers only non-HTTP protocols is relayed as it is, and gets no secret.
pub fn should_intercept(gateway: &Gateway, to: &Destination, protocols: &[Vec<u8>]) -> bool {
    gateway.vault.has_secret_for(&to.host, to.port)
        && (to.port == 443 || protocols.is_empty() || protocols.iter().any(|name| is_http(name)))
}

fn is_http(protocol: &[u8]) -> bool {
    [HTTP_2, HTTP_1].contains(&protocol)
}

/// A TLS connection to a server whose certificate has been verified.
pub struct Upstream {
    gateway: Arc<Gateway>,
    to: Destination,
    stream: TlsStream<BufReader<TcpStream>>,
}

/// Performs the TLS handshake with the real server, and offers it the HTTP versions in `protocols`.
pub async fn connect_upstream(
    gateway: &Arc<Gateway>,
    to: &Destination,
    server: TcpStream,
    mut protocols: Vec<Vec<u8>>,
) -> Result<Upstream, Refusal> {
    protocols.retain(|name| is_http(name));
    // Without a buffer, rustls would make at least one system call for each TLS record.
    let server = BufReader::with_capacity(BUFFER_BYTES, server);
    let handshake = timeout(HANDSHAKE_TIMEOUT, gateway.shared.tls.connect(&to.host, protocols, server)).await;
    let stream = handshake.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
        let why = format!("it has a secret, and TLS with it failed: {}", clip(&error.to_string(), 200));
        Refusal::new(DenialReason::Unreachable, why)
    })?;
    Ok(Upstream { gateway: gateway.clone(), to: to.clone(), stream })
}

impl Upstream {
    /// Accepts the client's TLS handshake, and forwards its requests until the connection ends. `received`
    /// has the bytes that were already read from `client`.
    pub async fn serve(self, client: TcpStream, received: Vec<u8>) -> Result<(), ConnectionError> {
        let Self { gateway, to, stream } = self;
        let protocol = stream.get_ref().1.alpn_protocol().map(Vec::from);
        let is_http_2 = protocol.as_deref() == Some(HTTP_2);
        let client = ClientStream::new(gateway.clone(), to.clone(), client, received);
        let client = TokioIo::new(gateway.shared.tls.accept(&to.host, protocol, client).await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                let why = "it has a secret, and the client refused the broker's TLS; it must trust the file in SSL_CERT_FILE";
                ConnectionError::Denied(Refusal::new(DenialReason::SecretRefused, why))
            }
            _ => ConnectionError::Broken,
        })?);
        let server = TokioIo::new(server_stream::ignore_missing_close_notify(stream));
        forward_requests(gateway, to, client, server, is_http_2).await
    }
}

/// Forwards the client's requests to the server until either connection ends.
async fn forward_requests(
    gateway: Arc<Gateway>,
    to: Destination,
    client: impl hyper::rt::Read + hyper::rt::Write + Unpin + Send + 'static,
    server: impl hyper::rt::Read + hyper::rt::Write + Unpin + Send + 'static,
    is_http_2: bool,
) -> Result<(), ConnectionError> {
    let broken = |_| ConnectionError::Broken;
    if is_http_2 {
        let executor = CancelableExecutor(CancellationToken::new());
        let _cancel_on_drop = executor.0.clone().drop_guard();
        let mut client_builder = client::conn::http2::Builder::new(executor.clone());
        client_builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let (sender, upstream) =
            client_builder.max_send_buf_size(BUFFER_BYTES).handshake(server).await.map_err(broken)?;
        let forwarder = Arc::new(Forwarder::new(gateway, to, Sender::Http2(sender)));
        let mut server_builder = server::conn::http2::Builder::new(executor);
        server_builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_send_buf_size(BUFFER_BYTES)
            .auto_date_header(false);
        server_builder.max_header_list_size(BUFFER_BYTES as u32);
        let downstream =
            server_builder.serve_connection(client, service_fn(|request| forwarder.clone().forward(request)));
        return drive(downstream, upstream, |downstream| downstream.graceful_shutdown()).await;
    }

    let mut client_builder = client::conn::http1::Builder::new();
    let (sender, upstream) =
        client_builder.max_buf_size(4 * BUFFER_BYTES).handshake(server).await.map_err(broken)?;
    let forwarder = Arc::new(Forwarder::new(gateway, to, Sender::Http1(sender.into())));
    let mut server_builder = server::conn::http1::Builder::new();
    server_builder
        .max_buf_size(4 * BUFFER_BYTES)
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false);
    let downstream =
        server_builder.serve_connection(client, service_fn(|request| forwarder.clone().forward(request)));
    let shut_down = |downstream: Pin<&mut server::conn::http1::UpgradeableConnection<_, _>>| {
        if !forwarder.is_upgrading() {
            downstream.graceful_shutdown();
        }
    };
    drive(downstream.with_upgrades(), upstream.with_upgrades(), shut_down).await?;
    forwarder.relay_websocket().await
}

/// Drives both HTTP connections until the client's ends. If the server's ends first, `shut_down` closes the
/// client's gracefully, so that the client still gets the responses in progress.
async fn drive<Downstream: Future<Output = hyper::Result<()>>>(
    downstream: Downstream,
    upstream: impl Future,
    shut_down: impl FnOnce(Pin<&mut Downstream>),
) -> Result<(), ConnectionError> {
    let mut downstream = pin!(downstream);
    let outcome = tokio::select! {
        outcome = &mut downstream => outcome,
        _ = upstream => {
            shut_down(downstream.as_mut());
            downstream.await
        }
    };
    let not_http =
        "it has a secret, so TLS to it must carry HTTP; give the secret's host a port to free the others";
    outcome.map_err(|error| {
        if error.is_parse() {
            Refusal::new(DenialReason::Malformed, not_http).into()
        } else {
            ConnectionError::Broken
        }
    })
}

/// Runs the background tasks of an HTTP/2 connection until the token is canceled. The tasks hold the sockets,
/// so they must not outlive the connection.
#[derive(Clone)]
struct CancelableExecutor(CancellationToken);

impl<Task: Future<Output = ()> + Send + 'static> Executor<Task> for CancelableExecutor {
    fn execute(&self, task: Task) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}
