//! Reads the server's event streams: the one that answers a request, and the server's own stream, which the
//! revisions with sessions have. In those revisions, a stream that ends is resumed from its last event.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use sse_stream::{Sse, SseByteStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use super::client::{root_cause, too_long};
use super::protocol::Failure;
use super::relay::Relay;
use sandboxd_model::limits::MCP_MESSAGE_BYTES;
use sandboxd_model::lock;
use sandboxd_parsers::jsonrpc::Id;

const DEFAULT_RETRY: Duration = Duration::from_secs(1);
/// This keeps a server from making the helper reconnect in a tight loop.
const MIN_RETRY: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How many attempts in a row may fail to resume the stream of a request.
const MAX_FAILED_RESUMES: u32 = 3;
/// How long a stream is still read after its answer. If it ends by then, its connection can be used again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

type Events = Pin<Box<dyn Stream<Item = Result<Sse, Failure>> + Send>>;

/// Where a stream is to be resumed, and when.
#[derive(Default)]
struct Cursor {
    last_event_id: Option<HeaderValue>,
    retry: Option<Duration>,
}

impl Cursor {
    /// Waits for as long as the server has asked, and longer after each of `failures`.
    async fn pause(&self, failures: u32) {
        let retry = self.retry.unwrap_or(DEFAULT_RETRY).max(MIN_RETRY);
        sleep(retry.saturating_mul(1 << failures.min(10)).min(MAX_BACKOFF).max(retry)).await;
    }
}

pub fn is_event_stream(response: &Response<Incoming>) -> bool {
    let media_type =
        response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("text/event-stream"))
}

impl Relay {
    /// Reads the stream of a request until that request has been answered.
    pub async fn follow_request(
        self: &Arc<Self>,
        id: &Id,
        can_resume: bool,
        response: Response<Incoming>,
    ) -> Result<(), Failure> {
        let (mut events, mut cursor) = (parse(response), Cursor::default());
        loop {
            if self.read_event(&mut events, &mut cursor).await? {
                match lock(&self.open).contains_key(id) {
                    true => continue,
                    false => break,
                }
            }
            let resumed =
                if can_resume && cursor.last_event_id.is_some() { self.resume(&cursor).await } else { None };
            events =
                resumed.ok_or_else(|| Failure::Lost("the server's stream ended without an answer".into()))?;
        }
        let relay = self.clone();
        let drain = async move { while let Ok(true) = relay.read_event(&mut events, &mut cursor).await {} };
        tokio::spawn(timeout(DRAIN_TIMEOUT, drain));
        Ok(())
    }

    /// Keeps the server's own stream open, unless the server offers none. `opening` is dropped once the first
    /// attempt has a response.
    pub async fn listen(self: Arc<Self>, mut opening: Option<DropGuard>) {
        let (mut cursor, mut failures) = (Cursor::default(), 0);
        loop {
            let opened = self.open_stream(&cursor).await;
            opening.take();
            match opened {
                Ok(response) if response.status().is_success() && is_event_stream(&response) => {
                    let mut events = parse(response);
                    while let Ok(true) = self.read_event(&mut events, &mut cursor).await {}
                    failures = 0;
                }
                // A login may follow, and the server may still be holding the previous stream.
                Ok(response) if !matches!(response.status().as_u16(), 401 | 408 | 409 | 429 | 500..) => {
                    // The server may only have forgotten the event.
                    if cursor.last_event_id.take().is_none() {
                        return;
                    }
                }
                _ => failures += 1,
            }
            cursor.pause(failures).await;
        }
    }

    async fn resume(&self, cursor: &Cursor) -> Option<Events> {
        for failures in 0..MAX_FAILED_RESUMES {
            cursor.pause(failures).await;
            match self.open_stream(cursor).await {
                Ok(response) if response.status().is_success() && is_event_stream(&response) => {
                    return Some(parse(response));
                }
                Ok(response) if matches!(response.status().as_u16(), 400 | 404 | 405) => break,
                _ => {}
            }
        }
        None
    }

    async fn open_stream(&self, cursor: &Cursor) -> Result<Response<Incoming>, Failure> {
        let mut headers = self.session_headers();
        if let Some(id) = &cursor.last_event_id {
            headers.insert("last-event-id", id.clone());
        }
        Ok(self.endpoint.send(Method::GET, &headers, &Bytes::new()).await?.0)
    }

    /// Reads one event, and passes its message on. Returns false at the end of the stream.
    async fn read_event(&self, events: &mut Events, cursor: &mut Cursor) -> Result<bool, Failure> {
        let Some(Sse { event, data, id, retry }) = events.next().await.transpose()? else { return Ok(false) };
        if let Some(id) = id {
            cursor.last_event_id = HeaderValue::try_from(id).ok().filter(|id| !id.is_empty());
        }
        cursor.retry = retry.map(Duration::from_millis).or(cursor.retry);
        if let Some(data) = data.filter(|_| matches!(event.as_deref(), None | Some("" | "message"))) {
            self.receive(&data).await;
        }
        Ok(true)
    }
}

/// Parses a response as an event stream, in which no event may be longer than a message. A broken connection
/// ends the stream, and the unfinished event is dropped.
fn parse(response: Response<Incoming>) -> Events {
    let unparsed = Arc::new(AtomicUsize::new(0));
    let counter = unparsed.clone();
    let chunks = response.into_body().into_data_stream().scan((), move |(), chunk| {
        ready(chunk.ok().map(|chunk| match counter.fetch_add(chunk.len(), Relaxed) <= MCP_MESSAGE_BYTES {
            true => Ok(chunk),
            false => Err(too_long(MCP_MESSAGE_BYTES)),
        }))
    });
    Box::pin(SseByteStream::new(chunks).map(move |event| {
        unparsed.store(0, Relaxed);
        match event {
            Ok(event) if event.data.as_ref().is_some_and(|data| data.len() > MCP_MESSAGE_BYTES) => {
                Err(too_long(MCP_MESSAGE_BYTES))
            }
            event => event.map_err(|error| Failure::Lost(root_cause(&error))),
        }
    }))
}
