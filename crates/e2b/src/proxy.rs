//! Relays an HTTP request, or a WebSocket, to a port on which a program in the sandbox listens.

use std::future::ready;
use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use http::header::{CONNECTION, EXPECT, HOST, PROXY_AUTHORIZATION, SET_COOKIE, TE, UPGRADE};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use sandboxd_proto::v1::{ForwardRequest, forward_request, forward_response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::client::Traffic;
use crate::connections::Connection;
use crate::error::{Error, Result};
use crate::key::KEY_PREFIX;
use crate::sandbox::Sandbox;

const CHUNK_BYTES: usize = 64 << 10;

/// `host` replaces the request's `Host` header. A WebSocket holds `connection` for as long as it is open.
pub async fn relay(
    sandbox: &Sandbox,
    port: u16,
    traffic: Traffic,
    host: Option<String>,
    connection: Arc<Connection>,
    mut request: Request,
) -> Result<Response> {
    if request.method() == Method::CONNECT {
        return Err(Error::unsupported("the method CONNECT"));
    }
    let client_upgrade = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
    prepare_request(&mut request, client_upgrade.is_some());
    if let Some(host) = host.and_then(|host| host.replace("${PORT}", &port.to_string()).parse().ok()) {
        request.headers_mut().insert(HOST, host);
    }

    let failed =
        |error| Error::new(StatusCode::BAD_GATEWAY, format!("port {port} gave no HTTP response: {error}"));
    let stream = TokioIo::new(connect(sandbox, port, traffic).await?);
    let (mut sender, driver) =
        http1::Builder::new().title_case_headers(true).handshake(stream).await.map_err(failed)?;
    tokio::spawn(driver.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(failed)?;

    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgrade {
        let unasked =
            || Error::new(StatusCode::BAD_GATEWAY, format!("port {port} switched protocols unasked"));
        let upgrades = (client_upgrade.ok_or_else(unasked)?, hyper::upgrade::on(&mut response));
        tokio::spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(upgrades.0, upgrades.1) {
                _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
            }
            drop(connection);
        });
    }
    *response.version_mut() = Version::HTTP_11;
    remove_hop_headers(response.headers_mut(), is_upgrade);
    confine_cookies(response.headers_mut());
    Ok(response.map(Body::new))
}

async fn connect(
    sandbox: &Sandbox,
    port: u16,
    traffic: Traffic,
) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
    use forward_request::{Open, Part};
    let (mut ports, slot) = sandbox.client.ports(traffic)?;
    let slot = Arc::new(slot);
    let (writer, written) = tokio::io::duplex(CHUNK_BYTES);
    let open = Part::Open(Open { run_id: sandbox.id.clone(), port: port.into() });
    let data =
        ReaderStream::with_capacity(written, CHUNK_BYTES).filter_map(|data| ready(data.ok().map(Part::Data)));
    let requests = stream::iter([open]).chain(data).map(|part| ForwardRequest { part: Some(part) });
    // Without the box, the compiler cannot prove that a future with a request stream is `Send`.
    let responses = ports.forward(holding(requests, slot.clone())).boxed().await?.into_inner();
    let received = holding(responses, slot)
        .map_err(io::Error::other)
        .try_take_while(|response| ready(Ok(matches!(response.part, Some(forward_response::Part::Data(_))))))
        .map_ok(|response| match response.part {
            Some(forward_response::Part::Data(data)) => data,
            _ => Default::default(),
        });
    Ok(tokio::io::join(StreamReader::new(received.boxed()), writer))
}

/// Returns a stream that keeps `slot` until it is dropped.
fn holding<S: Stream>(stream: S, slot: Arc<OwnedSemaphorePermit>) -> impl Stream<Item = S::Item> {
    stream.inspect(move |_| {
        let _held = &slot;
    })
}

fn prepare_request(request: &mut Request, is_upgrade: bool) {
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let headers = request.headers_mut();
    remove_hop_headers(headers, is_upgrade);
    // The program may use the names of our headers for credentials of its own, which it must still get.
    let is_ours = |name: &str, value: &HeaderValue| {
        let value = value.as_bytes().strip_prefix(b"Bearer ").unwrap_or(value.as_bytes());
        name.starts_with("e2b-") || value.starts_with(KEY_PREFIX.as_bytes())
    };
    let ours = headers.iter().filter(|(name, value)| is_ours(name.as_str(), value));
    for name in Vec::from_iter(ours.map(|(name, _)| name.clone())) {
        headers.remove(name);
    }
}

/// Removes the headers that apply to only one connection.
fn remove_hop_headers(headers: &mut HeaderMap, is_upgrade: bool) {
    for name in [CONNECTION, EXPECT, PROXY_AUTHORIZATION, TE] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
    if is_upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    } else {
        headers.remove(UPGRADE);
    }
}

/// Removes the `Domain` attribute, with which a sandbox could set a cookie for all the others.
fn confine_cookies(headers: &mut HeaderMap) {
    let cookies = Vec::from_iter(headers.get_all(SET_COOKIE).iter().cloned());
    headers.remove(SET_COOKIE);
    for cookie in cookies {
        let is_domain = |part: &[u8]| part.trim_ascii().to_ascii_lowercase().starts_with(b"domain");
        let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
        let kept =
            Vec::from_iter(parts.filter(|(index, part)| *index == 0 || !is_domain(part)).map(|it| it.1));
        if let Ok(cookie) = HeaderValue::from_bytes(&kept.join(&b';')) {
            headers.append(SET_COOKIE, cookie);
        }
    }
}
