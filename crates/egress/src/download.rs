//! Downloads a URL on behalf of a build, for its `ADD` instruction. The daemon is the HTTP client here, and
//! each connection passes the same rules, address checks, caps and audit as a connection from a Run.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::header::{ACCEPT, AUTHORIZATION, HOST, LOCATION, USER_AGENT};
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use super::outbound::{Outbound, is_loopback};
use super::{Egress, EgressAuditor, Refusal};
use sandboxd_model::{DenialReason, EgressRules, Error, Host, Reason, Result, clip};

const MAX_REDIRECTS: usize = 10;
/// How long a server may send nothing before the download fails.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// One download, with all its redirects.
struct Download(Outbound);

/// A server's response, together with the task that drives its connection.
struct Exchange {
    host: Host,
    port: u16,
    response: Response<Incoming>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Egress {
    /// Returns the content of an `http` or `https` URL. It follows redirects, and fails unless the last
    /// status is 2xx.
    pub async fn download(
        self: &Arc<Self>,
        url: &str,
        rules: EgressRules,
        auditor: Arc<dyn EgressAuditor>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let download = Download(Outbound::new(self, rules, auditor));
        let mut url = Url::parse(url).map_err(|error| failed(format!("the URL is not valid: {error}")))?;
        for _ in 0..=MAX_REDIRECTS {
            let exchange = download.get(&url).await?;
            let (host, status) = (&exchange.host, exchange.response.status());
            let location = exchange.response.headers().get(LOCATION).filter(|_| status.is_redirection());
            let next = location.and_then(|location| url.join(str::from_utf8(location.as_bytes()).ok()?).ok());
            url = match next {
                Some(next) if url.scheme() == "https" && next.scheme() != "https" => {
                    return Err(failed(format!("{host} redirected the download to an address without TLS")));
                }
                Some(next) => next,
                None if status.is_success() => return Ok(download.into_content(exchange)),
                None => return Err(failed(format!("{host} answered {status}"))),
            };
        }
        Err(failed(format!("the download was redirected more than {MAX_REDIRECTS} times")))
    }
}

impl Download {
    async fn get(&self, url: &Url) -> Result<Exchange> {
        let host = url.host_str().and_then(Host::from_authority);
        let destination = host.zip(url.port_or_known_default());
        let Some((host, port)) = destination.filter(|_| ["http", "https"].contains(&url.scheme())) else {
            return Err(failed("only an http or https URL with a host can be downloaded".into()));
        };
        let request = request_for(url).map_err(|error| failed(format!("the URL is not valid: {error}")))?;
        let exchange = async {
            let server = self.dial(&host, port).await?;
            self.0.meter.charge(url.as_str().len() as u64)?;
            let answer = async {
                if url.scheme() == "http" {
                    return send(server, request).await;
                }
                let server = self.0.shared.tls.connect(&host, Vec::new(), BufReader::new(server)).await;
                send(server.map_err(broken)?, request).await
            };
            timeout(READ_TIMEOUT, answer).await.map_err(broken)?
        };
        let (response, _connection) = exchange.await.map_err(|refusal| self.deny(&host, port, refusal))?;
        Ok(Exchange { host, port, response, _connection })
    }

    async fn dial(&self, host: &Host, port: u16) -> Result<TcpStream, Refusal> {
        let rules = &self.0.rules;
        // A Run reaches the host's loopback only through a host port, whatever its allowlist says.
        let is_host_port = is_loopback(host);
        if is_host_port && !rules.host_ports.contains(&port) {
            let why = format!("it is a port of the host; --host-port {port} would permit it");
            return Err(Refusal::new(DenialReason::InternalAddress, why));
        } else if !is_host_port && !rules.permits(host, port) {
            return Err(Refusal::new(DenialReason::NotAllowed, "it is not on the build's allowlist"));
        }
        self.0.dial(host, port, |_| Ok(())).await
    }

    fn into_content(self, exchange: Exchange) -> BoxStream<'static, Result<Bytes>> {
        let next = async |(download, mut exchange): (Self, Exchange)| match download
            .read(exchange.response.body_mut())
            .await
        {
            Ok(data) => Ok(data.map(|data| (data, (download, exchange)))),
            Err(refusal) => Err(download.deny(&exchange.host, exchange.port, refusal)),
        };
        stream::try_unfold((self, exchange), next).boxed()
    }

    /// Reads the next piece of a body, and charges it to the caps and the budgets.
    async fn read(&self, body: &mut Incoming) -> Result<Option<Bytes>, Refusal> {
        let Some(frame) = timeout(READ_TIMEOUT, body.frame()).await.map_err(broken)? else { return Ok(None) };
        let data = frame.map_err(broken)?.into_data().unwrap_or_default();
        self.0.meter.charge(data.len() as u64).map(|()| Some(data))
    }

    /// Audits a denial, and returns it as the download's error.
    fn deny(&self, host: &Host, port: u16, refusal: Refusal) -> Error {
        failed(format!("sandboxd {}", self.0.deny(host, port, refusal).with_advice()))
    }
}

fn request_for(url: &Url) -> http::Result<Request<Empty<Bytes>>> {
    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(USER_AGENT, concat!("sandboxd/", env!("CARGO_PKG_VERSION")))
        .header(ACCEPT, "*/*");
    if !url.username().is_empty() || url.password().is_some() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
        request = request.header(AUTHORIZATION, format!("Basic {login}"));
    }
    request.body(Empty::new())
}

async fn send(
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Empty<Bytes>>,
) -> Result<(Response<Incoming>, AbortOnDropHandle<hyper::Result<()>>), Refusal> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(server));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok((sender.send_request(request).await.map_err(broken)?, connection))
}

fn broken(error: impl Display) -> Refusal {
    Refusal::new(DenialReason::Unreachable, format!("the download failed: {}", clip(&error.to_string(), 200)))
}

fn failed(problem: String) -> Error {
    Error::new(Reason::BuildStepFailed, problem)
}
