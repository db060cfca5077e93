//! One request through the broker, and its response.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::mask::{Mask, PAUSE};
use super::swap;
use crate::egress::connection::Destination;
use crate::egress::{Gateway, Refusal, Stop};
use crate::model::{DenialReason, lock};

type ResponseBody = UnsyncBoxBody<Bytes, hyper::Error>;

pub enum Sender {
    Http1(tokio::sync::Mutex<http1::SendRequest<Incoming>>),
    Http2(http2::SendRequest<Incoming>),
}

/// Those of one connection.
pub struct Exchanges {
    gateway: Arc<Gateway>,
    to: Destination,
    sender: Sender,
    is_switching: AtomicBool,
    /// The client's end, the server's, and the mask between them.
    websocket: Mutex<Option<(OnUpgrade, OnUpgrade, Mask)>>,
}

impl Exchanges {
    pub fn new(gateway: Arc<Gateway>, to: Destination, sender: Sender) -> Self {
        Self { gateway, to, sender, is_switching: AtomicBool::new(false), websocket: Mutex::default() }
    }

    /// An error breaks the connection or the stream, as the server broke the daemon's.
    pub async fn carry(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response<ResponseBody>> {
        let (mut head, body) = request.into_parts();
        let secrets = self.gateway.vault.bound_to(&self.to.host, self.to.port).await;
        let swapped = match swap::prepare(&mut head, &self.to.host, &secrets) {
            Ok(swapped) => swapped,
            Err(refusal) => return Ok(self.refuse(StatusCode::FORBIDDEN, refusal)),
        };
        let mask = Mask::new(secrets.iter().filter_map(|(_, value)| value.as_ref()), swapped.encoded);
        let client_end = head.extensions.remove::<OnUpgrade>().filter(|_| head.headers.contains_key(UPGRADE));
        self.is_switching.store(client_end.is_some(), Ordering::Relaxed);

        let (mut head, body) = self.send(Request::from_parts(head, body)).await?.into_parts();
        // The reason phrase is among these.
        let server_end = std::mem::take(&mut head.extensions).remove::<OnUpgrade>();
        mask.hide_in_headers(&mut head.headers);
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            *lock(&self.websocket) =
                client_end.zip(server_end).map(|(client, server)| (client, server, mask));
            return Ok(Response::from_parts(head, body.boxed_unsync()));
        }
        self.is_switching.store(false, Ordering::Relaxed);
        if body.is_end_stream() {
            return Ok(Response::from_parts(head, body.boxed_unsync()));
        } else if swapped.any && is_compressed(&head.headers) {
            let why = "it compressed its response though asked not to, and that could hide the secret from the mask";
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, Refusal::new(DenialReason::SecretRefused, why)));
        }
        Ok(Response::from_parts(head, masked(body, mask)))
    }

    /// Whether the server's side may end because it has become a WebSocket.
    pub fn is_switching(&self) -> bool {
        self.is_switching.load(Ordering::Relaxed)
    }

    /// If the last exchange opened one.
    pub async fn carry_websocket(&self) -> Result<(), Stop> {
        let Some((client, server, mut mask)) = lock(&self.websocket).take() else { return Ok(()) };
        let (client, server) = tokio::try_join!(client, server).map_err(|_| Stop::Broken)?;
        let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
        let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
        let inbound = async {
            let mut data = BytesMut::new();
            loop {
                data.clear();
                data.reserve(16 << 10);
                let released = match within_pause(&mask, from_server.read_buf(&mut data)).await {
                    None => mask.on_pause(),
                    Some(Ok(1..)) => mask.on_data(&data),
                    Some(_) => break,
                };
                to_client.write_all(&released).await?;
                to_client.flush().await?;
            }
            to_client.write_all(&mask.on_end()).await?;
            to_client.shutdown().await
        };
        // WebSocket has no half-close.
        tokio::select! {
            outcome = inbound => Ok(outcome?),
            outcome = tokio::io::copy(&mut from_client, &mut to_server) => Ok(outcome.map(drop)?),
        }
    }

    async fn send(&self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        match &self.sender {
            Sender::Http2(sender) => sender.clone().send_request(request).await,
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
        }
    }

    fn refuse(&self, status: StatusCode, refusal: Refusal) -> Response<ResponseBody> {
        let text = format!("sandboxd denied this request to {}: {}\n", self.to.host, refusal.why);
        self.gateway.deny(&self.to.host, Some(self.to.port), refusal);
        let mut response = Response::new(Full::from(text).map_err(|never| match never {}).boxed_unsync());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let mut codings = [CONTENT_ENCODING.as_str(), TRANSFER_ENCODING.as_str(), "grpc-encoding"]
        .into_iter()
        .flat_map(|name| headers.get_all(name));
    codings.any(|coding| {
        !["", "identity", "chunked"]
            .iter()
            .any(|plain| coding.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    })
}

/// Gives nothing if the server pauses while the mask holds something that it could let go.
async fn within_pause<T>(mask: &Mask, read: impl Future<Output = T>) -> Option<T> {
    if mask.awaits_pause() { timeout(PAUSE, read).await.ok() } else { Some(read.await) }
}

fn masked(body: Incoming, mask: Mask) -> ResponseBody {
    let step = |state: Option<(Incoming, Mask)>| async {
        let (mut body, mut mask) = state?;
        let released = match within_pause(&mask, body.frame()).await {
            None => mask.on_pause(),
            Some(None) => return Some((vec![Ok(Frame::data(mask.on_end()))], None)),
            // What is held may be the start of a secret, and is dropped.
            Some(Some(Err(error))) => return Some((vec![Err(error)], None)),
            Some(Some(Ok(frame))) => match frame.into_data().map_err(Frame::into_trailers) {
                Ok(data) => mask.on_data(&data),
                Err(trailers) => {
                    let mut trailers = trailers.unwrap_or_default();
                    mask.hide_in_headers(&mut trailers);
                    return Some((vec![Ok(Frame::data(mask.on_end())), Ok(Frame::trailers(trailers))], None));
                }
            },
        };
        Some((vec![Ok(Frame::data(released))], Some((body, mask))))
    };
    let is_worth_sending = |frame: &hyper::Result<Frame<Bytes>>| {
        !frame.as_ref().is_ok_and(|frame| frame.data_ref().is_some_and(Bytes::is_empty))
    };
    let frames = futures_util::StreamExt::flat_map(stream::unfold(Some((body, mask)), step), move |frames| {
        stream::iter(frames.into_iter().filter(is_worth_sending))
    });
    StreamBody::new(frames).boxed_unsync()
}
