//! Builds HTTP responses. A request's reply is plain JSON if the answer is the first thing that the server
//! sends for it, and is otherwise a stream of server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until};

use crate::headers::SESSION_ID;
use crate::refusal::{Refusal, Result};
use crate::session::Exchange;
use crate::streams::Event;

pub const JSON: &str = "application/json";
pub const EVENT_STREAM: &str = "text/event-stream";
/// A silent stream gets a comment this often, so that proxies keep it open and a dead client is noticed.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// A request that began with a valid token can wait this much longer for its answer. No client can renew the
/// token of an open request, so a call that began shortly before the expiry would otherwise lose its work.
const ANSWER_GRACE: Duration = Duration::from_secs(24 * 60 * 60);

/// What a request gets once it has passed every check.
pub enum Reply {
    /// The message needs no answer.
    Empty(StatusCode),
    /// The gateway has answered the request itself.
    Ready(Bytes),
    Awaited(Awaited),
}

/// The messages that the server will send for one HTTP request.
pub struct Awaited {
    exchange: Exchange,
    /// The id of the session that this request has started.
    new_session_id: Option<String>,
    _permit: OwnedSemaphorePermit,
}

impl Reply {
    pub fn awaited(exchange: Exchange, permit: OwnedSemaphorePermit, new_session_id: Option<String>) -> Self {
        Self::Awaited(Awaited { exchange, new_session_id, _permit: permit })
    }

    /// Waits for the first message, and returns the response. `expires` is the end of the token.
    pub async fn into_response(self, expires: Instant) -> Result<Response> {
        match self {
            Self::Empty(status) => Ok(empty(status)),
            Self::Ready(line) => Ok(json(StatusCode::OK, line)),
            Self::Awaited(awaited) => awaited.into_response(expires).await,
        }
    }
}

impl Awaited {
    async fn into_response(mut self, mut expires: Instant) -> Result<Response> {
        if !self.exchange.is_endless {
            expires += ANSWER_GRACE;
        }
        let first = if self.exchange.client_id.is_some() { self.next(expires).await } else { None };
        let session_id = self.new_session_id.take().filter(|_| !self.exchange.has_session_ended());
        let mut response = match first {
            Some(Event::Answer { line, status }) => json(status, line),
            Some(Event::Failed(refusal)) => return Err(refusal),
            first => self.into_stream(first, expires),
        };
        if let Some(id) = session_id.and_then(|id| HeaderValue::try_from(id).ok()) {
            response.headers_mut().insert(SESSION_ID, id);
        }
        Ok(response)
    }

    /// Returns the next event, or `None` if it is time to keep the connection alive.
    async fn next(&mut self, expires: Instant) -> Option<Event> {
        tokio::select! {
            biased;
            () = sleep_until(expires) => {
                self.exchange.cancels_on_drop = true;
                Some(Event::Failed(Refusal::outcome_unknown("the token has expired")))
            }
            event = self.exchange.next() => Some(event),
            () = sleep(KEEP_ALIVE_INTERVAL) => None,
        }
    }

    fn into_stream(self, first: Option<Event>, expires: Instant) -> Response {
        let (first, is_last) = self.encode(first);
        let rest = stream::unfold((!is_last).then_some(self), move |reply| async move {
            let mut reply = reply?;
            let event = reply.next(expires).await;
            let (parts, is_last) = reply.encode(event);
            Some((parts, (!is_last).then_some(reply)))
        });
        let parts = stream::iter([first]).chain(rest).flat_map(stream::iter).map(Ok::<_, Infallible>);
        let mut response = Response::new(Body::from_stream(parts));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        response
    }

    /// Returns the bytes of an event, and whether it ends the stream. A line has no line break but its last.
    fn encode(&self, event: Option<Event>) -> (Vec<Bytes>, bool) {
        let data =
            |line| vec![Bytes::from_static(b"event: message\ndata: "), line, Bytes::from_static(b"\n")];
        match (event, &self.exchange.client_id) {
            (None, _) => (vec![Bytes::from_static(b":\n\n")], false),
            (Some(Event::Message(line)), _) => (data(line), false),
            (Some(Event::Answer { line, .. }), _) => (data(line), true),
            (Some(Event::Failed(refusal)), Some(id)) => (data(refusal.to_line(Some(id))), true),
            (Some(Event::Failed(_) | Event::Closed), _) => (Vec::new(), true),
        }
    }
}

pub fn json(status: StatusCode, body: Bytes) -> Response {
    let mut response = Response::new(Body::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    response
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
