//! Listens for connections, and serves HTTP/1.1 on them, with or without TLS. `connection` has the limits.

mod connection;
pub mod secret_file;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::extract::Request;
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use self::connection::Anonymous;
pub use self::connection::{Connection, NoFreeSlot};

const MAX_HEADER_BYTES: usize = 64 << 10;
/// E2B's SDKs keep an idle connection for up to 300 s. Closing it sooner could fail a new request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(330);
const BACKLOG: u32 = 4096;
/// The pause after `accept` has failed, as it does while the process is out of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Answers the requests of every connection. It must call [`Connection::admit`] once it knows the caller.
pub trait Handler: Send + Sync + 'static {
    fn respond(
        &self,
        connection: &Arc<Connection>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Response> + Send;
}

pub struct Listener {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<TlsFiles>) -> Result<Self> {
        ensure!(
            tls.is_some() || address.ip().is_loopback(),
            "{address} is not a loopback address, so it needs TLS; pass --tls-certificate and --tls-key"
        );
        let tls = tls.map(load_tls).transpose()?;
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            // Accepted connections inherit these two. Keepalive ends a stream whose client has vanished.
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let listener = listen().with_context(|| format!("listen on {address}"))?;
        Ok(Self { listener, tls })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Makes the kernel end a connection whose client has accepted none of the waiting data for this long.
    pub fn set_stall_timeout(&self, timeout: Duration) -> io::Result<()> {
        socket2::SockRef::from(&self.listener).set_tcp_user_timeout(Some(timeout))
    }

    /// Serves requests until the process ends.
    pub async fn serve(self, handler: Arc<impl Handler>) {
        let anonymous = Anonymous::default();
        for number in 0.. {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let connection = Connection::new(number, &anonymous);
                    tokio::spawn(serve_connection(stream, self.tls.clone(), handler.clone(), connection));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }
}

#[allow(
    deprecated,
    reason = "the provider has no post-quantum key exchange, but it is the one that sandboxd builds"
)]
fn load_tls(TlsFiles { certificate, key }: TlsFiles) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(&certificate)
        .and_then(Iterator::collect)
        .with_context(|| format!("read the certificate {}", certificate.display()))?;
    let key =
        PrivateKeyDer::from_pem_file(&key).with_context(|| format!("read the key {}", key.display()))?;
    let config = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("use the certificate {}", certificate.display()))?;
    Ok(Arc::new(config).into())
}

async fn serve_connection(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    handler: Arc<impl Handler>,
    connection: Arc<Connection>,
) {
    let serve = async {
        match tls {
            Some(tls) => serve_http(tls.accept(stream).await?, handler, connection.clone()).await,
            None => serve_http(stream, handler, connection.clone()).await,
        }
    };
    tokio::select! {
        outcome = serve => outcome.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed")),
        () = connection.wait_for_eviction() => {}
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    handler: Arc<impl Handler>,
    connection: Arc<Connection>,
) -> Result<()> {
    let service = service_fn(move |request| {
        let (handler, connection) = (handler.clone(), connection.clone());
        async move { Ok::<_, Infallible>(handler.respond(&connection, request).await) }
    });
    Ok(http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_header_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await?)
}
