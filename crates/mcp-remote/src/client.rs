//! The helper's HTTP client. It gets each connection from the daemon, which applies the egress rules. It
//! follows no redirect by itself.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, USER_AGENT};
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rmcp::transport::auth::{OAuthHttpClient, OAuthHttpClientFuture, OAuthHttpRequest};
use rustls::pki_types::{ServerName, TrustAnchor};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower::util::BoxCloneSyncService;

use super::daemon::Daemon;
use super::protocol::{Failure, Question, TrustedRoot};
use sandboxd_config::CRYPTO_PROVIDER;
use sandboxd_model::units::format_size;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Many load balancers close a connection after a minute, and a request that is sent just then would be lost.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(50);
const OAUTH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OAUTH_BYTES: usize = 1 << 20;

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Connection for Box<dyn Socket> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

type Connector = BoxCloneSyncService<Uri, TokioIo<Box<dyn Socket>>, Failure>;

#[derive(Clone)]
pub struct Client {
    pub daemon: Arc<Daemon>,
    pool: legacy::Client<Connector, Full<Bytes>>,
}

impl Client {
    pub fn new(daemon: &Arc<Daemon>) -> Self {
        let (dialer, tls) = (daemon.clone(), Arc::new(OnceCell::new()));
        let connector = tower::service_fn(move |uri| connect(dialer.clone(), tls.clone(), uri));
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .pool_timer(TokioTimer::new())
            .build(Connector::new(connector));
        Self { daemon: daemon.clone(), pool }
    }

    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Incoming>, Failure> {
        let agent = HeaderValue::from_static(concat!("sandboxd/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(agent);
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.pool.request(request.map(Full::new)).await.map_err(|error| {
            match error.source().and_then(|cause| cause.downcast_ref::<Failure>()) {
                Some(failure) => failure.clone(),
                None if error.is_connect() => Failure::NotRun(root_cause(&error)),
                None => broken(&error),
            }
        })
    }

    /// Sends a request of the OAuth flow, and reads the whole response.
    pub async fn fetch(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Failure> {
        let exchange = async {
            let (head, body) = self.send(request.map(Bytes::from)).await?.into_parts();
            Ok(Response::from_parts(head, read_body(body, MAX_OAUTH_BYTES).await?.into()))
        };
        let too_slow = |_| Failure::Lost(format!("it did not answer within {} s", OAUTH_TIMEOUT.as_secs()));
        timeout(OAUTH_TIMEOUT, exchange).await.map_err(too_slow)?
    }
}

/// rmcp follows the redirects of discovery itself, and only within one origin. A request that carries a
/// credential is never redirected.
impl OAuthHttpClient for Client {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move { Ok(self.fetch(request.request).await?) })
    }
}

pub async fn read_body(body: Incoming, limit: usize) -> Result<Bytes, Failure> {
    match Limited::new(body, limit).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_long(limit)),
        Err(error) => Err(broken(&*error)),
    }
}

pub fn too_long(limit: usize) -> Failure {
    Failure::Lost(format!("the server's answer is longer than {}", format_size(limit as u64)))
}

fn broken(error: &(dyn Error + 'static)) -> Failure {
    Failure::Lost(format!("the connection broke: {}", root_cause(error)))
}

/// Returns the text of the innermost error, because the outer ones only name the layers that it has passed.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

async fn connect(
    daemon: Arc<Daemon>,
    tls: Arc<OnceCell<TlsConnector>>,
    uri: Uri,
) -> Result<TokioIo<Box<dyn Socket>>, Failure> {
    let (has_tls, default_port) = match uri.scheme_str() {
        Some("https") => (true, 443),
        Some("http") => (false, 80),
        _ => return Err(Failure::NotRun("only an http or https URL can be requested".into())),
    };
    let host = uri.host().unwrap_or_default();
    let socket = daemon.open_connection(host, uri.port_u16().unwrap_or(default_port), has_tls).await?;
    if !has_tls {
        return Ok(TokioIo::new(Box::new(socket)));
    }
    let failed = |why: String| Failure::NotRun(format!("the TLS handshake with {host} failed: {why}"));
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
    let name = name.map_err(|error| failed(error.to_string()))?;
    let handshake = tls.get_or_try_init(|| tls_connector(&daemon)).await?.connect(name, socket);
    let socket = timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| failed("it timed out".into()))?;
    Ok(TokioIo::new(Box::new(socket.map_err(|error| failed(error.to_string()))?)))
}

async fn tls_connector(daemon: &Daemon) -> Result<TlsConnector, Failure> {
    let decode = |text: String| BASE64_STANDARD.decode(text).unwrap_or_default().into();
    let roots: Vec<TrustedRoot> = daemon.ask(Question::TrustedRoots).await?;
    let roots = roots.into_iter().map(|TrustedRoot(subject, key, constraints)| TrustAnchor {
        subject: decode(subject),
        subject_public_key_info: decode(key),
        name_constraints: constraints.map(decode),
    });
    let builder = ClientConfig::builder_with_provider(CRYPTO_PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| Failure::NotRun(error.to_string()))?;
    let config = builder.with_root_certificates(RootCertStore::from_iter(roots)).with_no_client_auth();
    Ok(Arc::new(config).into())
}
