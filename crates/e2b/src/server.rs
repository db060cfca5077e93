//! Listens for connections, and serves HTTP/1.1 on them, with or without TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::connections::{Anonymous, Connection};
use crate::endpoint::Endpoint;
use crate::host::Domain;
use crate::key::Key;
use crate::routing;

const MAX_HEADER_BYTES: usize = 64 << 10;
/// The SDKs keep an idle connection for up to 300 s. Closing it sooner could fail a new request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(330);
const BACKLOG: u32 = 4096;
/// The pause after `accept` has failed, as it does while the process is out of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub struct Server {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    domain: Domain,
    has_own_domain: bool,
}

impl Server {
    pub fn bind(address: SocketAddr, domain: Option<&str>, tls: Option<TlsFiles>) -> Result<Self> {
        ensure!(
            tls.is_some() || address.ip().is_loopback(),
            "{address} is not a loopback address, so it needs TLS; pass --tls-certificate and --tls-key"
        );
        let (has_own_domain, domain) = (domain.is_some(), Domain::parse(domain.unwrap_or("localhost"))?);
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
        Ok(Self { listener, tls, domain, has_own_domain })
    }

    /// Returns the environment variables, other than the key, that point E2B's SDKs at this server.
    pub fn client_variables(&self) -> Result<Vec<(&'static str, String)>> {
        let address = self.listener.local_addr()?;
        if self.has_own_domain && self.tls.is_some() {
            let port = Some(address.port()).filter(|port| *port != 443);
            return Ok(vec![("E2B_DOMAIN", self.domain.with_port(port))]);
        }
        let url = format!("{}://{address}", if self.tls.is_some() { "https" } else { "http" });
        Ok(vec![("E2B_API_URL", url.clone()), ("E2B_SANDBOX_URL", url)])
    }

    /// Serves requests until the process ends.
    pub async fn serve(self, keys: Vec<Key>) {
        let endpoint = Arc::new(Endpoint::new(keys, self.domain, self.tls.is_some()));
        let anonymous = Anonymous::default();
        for number in 0.. {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let connection = Connection::new(number, &anonymous);
                    tokio::spawn(serve_connection(stream, self.tls.clone(), endpoint.clone(), connection));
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
    endpoint: Arc<Endpoint>,
    connection: Arc<Connection>,
) {
    let serve = async {
        match tls {
            Some(tls) => serve_http(tls.accept(stream).await?, endpoint, connection.clone()).await,
            None => serve_http(stream, endpoint, connection.clone()).await,
        }
    };
    tokio::select! {
        outcome = serve => outcome.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed")),
        () = connection.wait_for_eviction() => {}
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    endpoint: Arc<Endpoint>,
    connection: Arc<Connection>,
) -> Result<()> {
    let service = service_fn(move |request| {
        let (endpoint, connection) = (endpoint.clone(), connection.clone());
        async move { Ok::<_, Infallible>(routing::respond(&endpoint, &connection, request).await) }
    });
    Ok(http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_header_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await?)
}
