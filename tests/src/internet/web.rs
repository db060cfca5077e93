//! The HTTP server of the mock internet, which `servers.rs` runs on the HTTP and HTTPS ports. Many of its
//! endpoints echo the request's credential in some form, so that tests can check that the broker masks it.

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::{Shared, TOKEN};

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub async fn serve(
    shared: Arc<Shared>,
    local_address: SocketAddr,
    peer: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let service = hyper::service::service_fn(|request| respond(shared.clone(), local_address, request));
    let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    server.http1().half_close(true);
    let _ = server.serve_connection_with_upgrades(TokioIo::new(peer), service).await;
}

fn full_body(content: impl Into<Bytes>) -> Body {
    Full::new(content.into()).boxed_unsync()
}

fn streamed_body(pieces: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
}

/// Records a request and answers it. The last segment of the path selects the endpoint.
async fn respond(
    shared: Arc<Shared>,
    local_address: SocketAddr,
    mut request: Request<Incoming>,
) -> http::Result<Response<Body>> {
    let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
    let authorization = header("authorization");
    let basic = authorization
        .strip_prefix("Basic ")
        .map(|text| String::from_utf8(BASE64_STANDARD.decode(text).unwrap()).unwrap());
    let (version, path) = (request.version(), request.uri().path().to_owned());
    let description = format!(
        "{} {} {:?} {}",
        request.method(),
        request.uri(),
        request.headers(),
        basic.as_deref().unwrap_or("")
    );
    shared.record(local_address, &description);
    let is_authorized = authorization == format!("Bearer {TOKEN}")
        || basic.is_some_and(|pair| pair.ends_with(&format!(":{TOKEN}")));
    let (response, files) = (Response::builder(), shared.dir.path().join("files"));

    match path.rsplit('/').next().unwrap() {
        "echo" => response
            .header("x-echo", &authorization)
            .extension(hyper::ext::ReasonPhrase::try_from(format!("OK {authorization}")).unwrap())
            .body(full_body(description)),
        "base64" => response.body(full_body(BASE64_STANDARD.encode(authorization))),
        "compressed" => {
            response.header("content-encoding", "gzip").body(full_body(gzip(authorization.as_bytes())))
        }
        "trickle" => {
            response.body(streamed_body(stream::iter(authorization.into_bytes()).then(async |byte| {
                tokio::time::sleep(Duration::from_millis(if byte == b'/' { 500 } else { 5 })).await;
                vec![byte].into()
            })))
        }
        // Echoes the first 255 bytes of the header that the query names.
        "cut" => {
            let value = request.headers().get(request.uri().query().unwrap());
            response.body(full_body(Vec::from_iter(
                value.iter().flat_map(|value| value.as_bytes()).copied().take(255),
            )))
        }
        // Echoes the Authorization header, and then the credential without its scheme. Each is cut to 64
        // characters.
        "short" => {
            let credential = authorization.split_once(' ').unwrap().1;
            response.body(full_body(format!("{authorization:.64}\n{credential:.64}")))
        }
        // Sends a 206 response with the query as its Content-Range. With no query, that header is missing.
        "partial" => match request.uri().query() {
            Some(query) => response.header("content-range", query.replace('+', " ")),
            None => response,
        }
        .status(206)
        .body(full_body("0123456789")),
        // Serves a byte range of the Authorization header, or of the numbers 0000 to 1999 if there is none.
        "ranged" => {
            let numbers = || (0..2000).map(|number| format!("{number:04}")).collect();
            let content: String = if authorization.is_empty() { numbers() } else { authorization };
            let (range, size) = (header("range"), content.len());
            let Some(span) = range.strip_prefix("bytes=") else { return response.body(full_body(content)) };
            let (first, last) = match span.split_once('-').unwrap() {
                ("", length) => (size.saturating_sub(length.parse().unwrap()), size - 1),
                (first, last) => (first.parse().unwrap(), last.parse().unwrap_or(size).min(size - 1)),
            };
            let response =
                response.status(206).header("content-range", format!("bytes {first}-{last}/{size}"));
            response.body(full_body(content[first..=last].to_owned()))
        }
        // Sends the query as the body, and ends it with a newline one second later.
        "pause" => {
            let query = Bytes::from(request.uri().query().unwrap().to_owned());
            let last = async { (tokio::time::sleep(Duration::from_secs(1)).await, Bytes::from("\n")).1 };
            response.body(streamed_body(stream::iter([query]).chain(stream::once(last))))
        }
        // Echoes the request's body, and never ends the response.
        "repeat" => {
            let response = response.header("content-type", &request.headers()["content-type"]);
            let body = request.into_body().collect().await.unwrap().to_bytes();
            response.body(streamed_body(stream::iter([body]).chain(stream::pending())))
        }
        "redirect" => response.status(302).header("location", "https://open.test/echo").body(full_body("")),
        "welcome" | "refs" | "git-upload-pack" | "stream" | "upload" | "download" | "socket"
            if !is_authorized =>
        {
            response
                .status(401)
                .header("www-authenticate", "Basic realm=\"mock\"")
                .body(full_body("who are you"))
        }
        "welcome" => response.body(full_body(format!("welcome {version:?}"))),
        // Sends "first" at once, and "last" after a request for `release`.
        "stream" => {
            let last = async move { (shared.release.notified().await, Bytes::from("last")).1 };
            response.body(streamed_body(stream::iter(["first".into()]).chain(stream::once(last))))
        }
        "release" => response.body((shared.release.notify_one(), full_body("")).1),
        "upload" => {
            let lengths =
                request.into_body().into_data_stream().map(|data| data.map_or(0, |data| data.len()));
            response.body(full_body(lengths.fold(0, async |sum, length| sum + length).await.to_string()))
        }
        "download" => {
            let mebibytes = request.uri().query().unwrap().parse().unwrap();
            response.body(streamed_body(stream::repeat(Bytes::from(vec![b'r'; 1 << 20])).take(mebibytes)))
        }
        // Upgrades to a WebSocket, sends the Authorization header as a text frame, and then echoes its input.
        "socket" => {
            let upgraded = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
                to.write_all(&[&[0x81, authorization.len() as u8], authorization.as_bytes()].concat())
                    .await
                    .and(tokio::io::copy(&mut from, &mut to).await)
            });
            response
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", "websocket")
                .body(full_body(""))
        }
        // This endpoint and the next serve `files/repo` over git's smart HTTP protocol.
        "refs" => {
            let refs = pipe_through(
                Command::new("git")
                    .args(["upload-pack", "--stateless-rpc", "--advertise-refs"])
                    .arg(files.join("repo")),
                b"",
            );
            let body = [&b"001e# service=git-upload-pack\n0000"[..], &refs].concat();
            response
                .header("content-type", "application/x-git-upload-pack-advertisement")
                .body(full_body(body))
        }
        "git-upload-pack" => {
            let wants = request.into_body().collect().await.unwrap().to_bytes();
            response.body(full_body(pipe_through(
                Command::new("git").args(["upload-pack", "--stateless-rpc"]).arg(files.join("repo")),
                &wants,
            )))
        }
        _ => match path
            .strip_prefix("/files/")
            .map(|name| std::fs::read(files.join(name.trim_end_matches('/'))))
        {
            Some(Ok(content)) => response.header("content-type", "text/html").body(full_body(content)),
            Some(Err(_)) => response.status(404).body(full_body("")),
            None => response.body(full_body("hello")),
        },
    }
}

fn gzip(data: &[u8]) -> Vec<u8> {
    pipe_through(&mut Command::new("gzip"), data)
}

/// Runs `command` with `input` as its stdin, and returns its stdout.
fn pipe_through(command: &mut Command, input: &[u8]) -> Vec<u8> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap().stdout
}
