//! The server's side of the Connect protocol with JSON messages, in which E2B's SDKs make their RPCs.
//!
//! A unary RPC is a plain JSON request and response. In a stream, each message is in an envelope: one byte of
//! flags, four bytes of length, and the JSON. A response stream ends with an envelope that has the outcome.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, Result};
use crate::messages::{self, Budget, Reservation};
use crate::sandbox::Sandbox;

const MAX_MESSAGE_MIB: usize = 16;
const UNARY_TYPE: &str = "application/json";
const STREAM_TYPE: &str = "application/connect+json";
const END_OF_STREAM_FLAG: u8 = 2;
/// The longest that a response stream is silent, unless the client asks for less.
const KEEPALIVE_SECONDS: u64 = 50;

/// A stream of JSON messages. Its first error ends it.
pub type Messages<T = Value> = BoxStream<'static, Result<T>>;

/// What the headers of an RPC say.
#[derive(Clone)]
pub struct Rpc {
    pub sandbox: Sandbox,
    /// The user to act as. It is empty for the sandbox's default user.
    pub user: String,
    pub timeout: Option<Duration>,
    keepalive: Duration,
    content_type: String,
}

impl<S: Sync> FromRequestParts<S> for Rpc {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let sandbox = Sandbox::from_request_parts(parts, state).await?;
        let headers = &parts.headers;
        let keepalive = positive_number(headers, "keepalive-ping-interval")?.unwrap_or(u64::MAX);
        Ok(Self {
            sandbox,
            user: basic_user(headers)?,
            timeout: positive_number(headers, "connect-timeout-ms")?.map(Duration::from_millis),
            keepalive: Duration::from_secs(keepalive.min(KEEPALIVE_SECONDS)),
            content_type: media_type(headers),
        })
    }
}

impl Rpc {
    fn deadline(&self) -> Option<Instant> {
        self.timeout.and_then(|timeout| Instant::now().checked_add(timeout))
    }

    fn require_content_type(&self, expected: &str) -> Result<()> {
        if self.content_type == expected {
            return Ok(());
        }
        Err(Error::unsupported(format!("the content type {:?} here; send {expected}", self.content_type)))
    }
}

/// Serves an RPC that has one request and one response.
pub fn unary<Request, Reply, Pending>(
    handler: impl Fn(Rpc, Request) -> Pending + Clone + Send + Sync + 'static,
) -> MethodRouter
where
    Request: DeserializeOwned + Send,
    Reply: Serialize + Send,
    Pending: Future<Output = Result<Reply>> + Send,
{
    post(move |rpc: Rpc, body: Body| async move {
        let deadline = rpc.deadline();
        let reply = before(deadline, async {
            rpc.require_content_type(UNARY_TYPE)?;
            let (request, _reservation) = rpc.sandbox.budget.read_body(body, MAX_MESSAGE_MIB).await?;
            handler(rpc, request).await
        });
        reply.await.map(Json).map_err(|error| {
            let (status, body) = to_wire(error);
            (status, Json(body))
        })
    })
}

/// Serves an RPC that has one request and a stream of responses. `keepalive` is sent while there are none.
/// The stream may outlast the RPC's timeout by `grace`, so that a handler can report the timeout itself.
pub fn server_stream<Request, Pending>(
    handler: impl Fn(Rpc, Request) -> Pending + Clone + Send + Sync + 'static,
    keepalive: Value,
    grace: Duration,
) -> MethodRouter
where
    Request: DeserializeOwned + Send + 'static,
    Pending: Future<Output = Result<Messages>> + Send,
{
    post(move |rpc: Rpc, body: Body| async move {
        let (deadline, interval) = (rpc.deadline().and_then(|time| time.checked_add(grace)), rpc.keepalive);
        let opened = before(deadline, async {
            rpc.require_content_type(STREAM_TYPE)?;
            // The stream holds the message's reservation until the handler has returned.
            let mut requests = read_envelopes(rpc.sandbox.budget.clone(), body);
            let request = requests.try_next().await?;
            handler(rpc, request.ok_or_else(|| Error::invalid("the request has no message"))?).await
        });
        match opened.await {
            Ok(messages) => respond(with_keepalives(messages, interval, keepalive), deadline),
            Err(error) => respond(stream::once(ready(Err(error))).boxed(), None),
        }
    })
}

/// Serves an RPC that has a stream of requests and one response.
pub fn client_stream<Request, Pending>(
    handler: impl Fn(Rpc, Messages<Request>) -> Pending + Clone + Send + Sync + 'static,
) -> MethodRouter
where
    Request: DeserializeOwned + Send + 'static,
    Pending: Future<Output = Result<Value>> + Send,
{
    post(move |rpc: Rpc, body: Body| async move {
        let deadline = rpc.deadline();
        let reply = before(deadline, async {
            rpc.require_content_type(STREAM_TYPE)?;
            let requests = read_envelopes(rpc.sandbox.budget.clone(), body);
            handler(rpc, requests).await
        });
        respond(stream::once(ready(reply.await)).boxed(), None)
    })
}

/// Adds `keepalive` to a stream whenever it has been silent for `interval`.
pub fn with_keepalives<T: Clone + Send + 'static>(
    messages: Messages<T>,
    interval: Duration,
    keepalive: T,
) -> Messages<T> {
    let next = move |(mut messages, keepalive): (Messages<T>, T)| async move {
        let message = tokio::time::timeout(interval, messages.next()).await;
        Some((message.unwrap_or_else(|_| Some(Ok(keepalive.clone())))?, (messages, keepalive)))
    };
    stream::unfold((messages, keepalive), next).boxed()
}

/// Returns the request's content type in lower case, without its parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    let value = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(deadline) = deadline else { return work.await };
    let late = |_| Error::new(StatusCode::GATEWAY_TIMEOUT, "the request reached its timeout");
    timeout_at(deadline, work).await.map_err(late)?
}

/// Each message keeps its share of `budget` until the next one is asked for.
fn read_envelopes<T: DeserializeOwned + Send + 'static>(budget: Budget, body: Body) -> Messages<T> {
    let start = (messages::reader(body), budget, Reservation::default());
    let next = stream::try_unfold(start, |(mut reader, budget, previous)| async move {
        drop(previous);
        let mut flags = [0];
        if reader.read(&mut flags).await.map_err(messages::unreadable)? == 0 {
            return Ok(None);
        } else if flags != [0] {
            return Err(Error::unsupported("compressed messages"));
        }
        let (message, reservation) = budget.read_with_length(&mut reader, MAX_MESSAGE_MIB).await?;
        Ok(Some((message, (reader, budget, reservation))))
    });
    next.boxed()
}

fn respond(messages: Messages, deadline: Option<Instant>) -> Response {
    let envelopes = stream::unfold(Some(messages), move |messages| async move {
        let mut messages = messages?;
        Some(match before(deadline, messages.try_next()).await {
            Ok(Some(message)) => (envelope(0, &message), Some(messages)),
            Ok(None) => (envelope(END_OF_STREAM_FLAG, &json!({})), None),
            Err(error) => (envelope(END_OF_STREAM_FLAG, &json!({"error": to_wire(error).1})), None),
        })
    });
    ([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(envelopes.map(Ok::<_, Infallible>))).into_response()
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let mut envelope = BytesMut::with_capacity(5 + text.len());
    envelope.put_u8(flags);
    envelope.put_u32(text.len() as u32);
    envelope.put_slice(text.as_bytes());
    envelope.freeze()
}

/// Returns Connect's form of an error, with the HTTP status that a unary RPC gives it.
fn to_wire(error: Error) -> (StatusCode, Value) {
    let Error { status, message, .. } = error.inside_sandbox();
    let (code, status) = match status.as_u16() {
        400 | 413 => ("invalid_argument", StatusCode::BAD_REQUEST),
        401 => ("unauthenticated", status),
        403 => ("permission_denied", status),
        404 => ("not_found", status),
        409 => ("already_exists", status),
        429 => ("resource_exhausted", status),
        501 => ("unimplemented", status),
        502 | 503 => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
        408 | 504 => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    };
    (status, json!({"code": code, "message": message}))
}

/// Reads a header that has a number. Zero counts as no value.
fn positive_number(headers: &HeaderMap, name: &str) -> Result<Option<u64>> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    let number = value.to_str().ok().and_then(|text| text.parse::<u64>().ok());
    let number = number.ok_or_else(|| Error::invalid(format!("the header {name} must be a whole number")))?;
    Ok(Some(number).filter(|number| *number > 0))
}

/// Returns the user that the SDKs name through Basic authentication, with no password.
fn basic_user(headers: &HeaderMap) -> Result<String> {
    let Some(encoded) = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "))
    else {
        return Ok(String::new());
    };
    let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let text = text.ok_or_else(|| Error::invalid("the user in the Authorization header is not in base64"))?;
    Ok(text.rsplit_once(':').map_or(text.as_str(), |(user, _password)| user).into())
}
