//! Forwards each HTTP request of a brokered connection, and returns its response. It inserts secrets into the
//! request with `substitution.rs`, and hides them in the response with `mask.rs`.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use http::header::{CONTENT_ENCODING, CONTENT_TYPE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;

use super::grpc_framing::GrpcFraming;
use super::mask::{Mask, MaskCallback};
use super::masked_body::{MaskedBody, ResponseBody};
use super::request_body::{self, RequestBody};
use super::{range, substitution, websocket};
use crate::destination::Destination;
use crate::{ConnectionError, EgressEvent, Gateway, Refusal};
use sandboxd_model::{DenialReason, clip, lock};

type BoxError = Box<dyn Error + Send + Sync>;

/// The handle for sending requests on the connection to the server.
pub enum Sender {
    Http1(tokio::sync::Mutex<http1::SendRequest<RequestBody>>),
    Http2(http2::SendRequest<RequestBody>),
}

/// Forwards the requests of one brokered connection.
pub struct Forwarder {
    gateway: Arc<Gateway>,
    to: Destination,
    sender: Sender,
    /// Whether the current request asks for a WebSocket upgrade that the server has not declined.
    is_upgrading: AtomicBool,
    /// After an upgrade: the client's connection, the server's connection, and the mask for the server's
    /// data.
    websocket: Mutex<Option<(OnUpgrade, OnUpgrade, Mask)>>,
}

impl Forwarder {
    pub fn new(gateway: Arc<Gateway>, to: Destination, sender: Sender) -> Self {
        Self { gateway, to, sender, is_upgrading: AtomicBool::new(false), websocket: Mutex::default() }
    }

    /// Forwards one request. It returns an error if the exchange with the server failed, and hyper then
    /// aborts the client's connection or stream too.
    pub async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<ResponseBody>, BoxError> {
        let (mut head, body) = request.into_parts();
        let slot = match self.gateway.meter.admit_request() {
            Ok(slot) => Arc::new(slot),
            Err(refusal) => return Ok(self.refuse(StatusCode::TOO_MANY_REQUESTS, refusal)),
        };
        // The request holds the slot too, because it may stay queued for the server after its client gives
        // up.
        head.extensions.insert(slot.clone());
        let secrets = self.gateway.vault.values_for(&self.to.secret_host(), self.to.port).await;
        let substitutions = match substitution::prepare(&mut head, &self.to.host, &secrets) {
            Ok(substitutions) => substitutions,
            Err(refusal) => return Ok(self.refuse(StatusCode::FORBIDDEN, refusal)),
        };
        for name in &substitutions.names {
            if let Some((server, uid)) =
                self.to.loopback_server.as_ref().zip(self.gateway.vault.server_uid(name))
                && let Err(refusal) = server.check_owner(name, uid).await
            {
                return Ok(self.refuse(StatusCode::FORBIDDEN, refusal));
            }
            let event = EgressEvent::Secret { name, destination: self.to.host.with_port(self.to.port) };
            if let Err(error) = self.gateway.auditor.authorize(event).await {
                return Ok(self.refuse(StatusCode::SERVICE_UNAVAILABLE, error.into()));
            }
        }
        let may_echo = !substitutions.names.is_empty();
        substitutions
            .misplaced
            .iter()
            .for_each(|(name, header)| self.report_misplaced(name, header.as_str()));
        let values = secrets.iter().filter_map(|(secret, value)| Some((&secret.name[..], value.as_ref()?)));
        let mut mask = Mask::new(values, &substitutions.basic, self.mask_callback());
        let range = range::widen(&mut head.headers, mask.window() as u64);
        let client_end = head.extensions.remove::<OnUpgrade>().filter(|_| head.headers.contains_key(UPGRADE));
        self.is_upgrading.store(client_end.is_some(), Ordering::Relaxed);

        let (mut head, body) =
            self.send(Request::from_parts(head, body)).await.map_err(to_client_error)?.into_parts();
        // All extensions are dropped, because they include the reason phrase, which could echo a secret.
        let server_end = std::mem::take(&mut head.extensions).remove::<OnUpgrade>();
        mask.hide_in_headers(&mut head.headers);
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            *lock(&self.websocket) =
                client_end.zip(server_end).map(|(client, server)| (client, server, mask));
            return Ok(Response::from_parts(head, body.boxed_unsync()));
        }
        self.is_upgrading.store(false, Ordering::Relaxed);
        let trim = range.and_then(|range| range.narrow(&mut head));
        if range.is_some() && trim.is_none() && head.status == StatusCode::PARTIAL_CONTENT {
            let why = "its partial response has no usable Content-Range, so it cannot be cut to the range asked for";
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, Refusal::new(DenialReason::SecretRefused, why)));
        } else if body.is_end_stream() {
            return Ok(Response::from_parts(head, body.boxed_unsync()));
        } else if may_echo && is_compressed(&head.headers) {
            let why = "it compressed its response though asked not to, and that could hide the secret from the mask";
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, Refusal::new(DenialReason::SecretRefused, why)));
        }
        let framing = GrpcFraming::for_response(&head.headers);
        Ok(Response::from_parts(head, MaskedBody { body, mask, framing, trim, _slot: slot }.boxed()))
    }

    /// Returns whether the HTTP connection to the server may be ending because it has become a WebSocket.
    pub fn is_upgrading(&self) -> bool {
        self.is_upgrading.load(Ordering::Relaxed)
    }

    /// Relays the WebSocket until it closes, if the last request opened one.
    pub async fn relay_websocket(&self) -> Result<(), ConnectionError> {
        let Some((client, server, mask)) = lock(&self.websocket).take() else { return Ok(()) };
        let (client, server) = tokio::try_join!(client, server).map_err(|_| ConnectionError::Broken)?;
        Ok(websocket::relay(client, server, mask).await?)
    }

    async fn send(&self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        let request = request_body::wait_for_continue(request);
        match &self.sender {
            Sender::Http2(sender) => sender.clone().send_request(request).await,
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
        }
    }

    fn report_misplaced(&self, name: &str, header: &str) {
        let header = clip(header, 64);
        let why = format!(
            "the secret {name} was not sent, because {header} is not one of its credential headers; if the server \
             reads it there, add that to the secret's headers, as with --secret-header {name}={header}"
        );
        self.gateway.deny(&self.to.host, Some(self.to.port), Refusal::new(DenialReason::SecretRefused, why));
    }

    fn mask_callback(&self) -> MaskCallback {
        let (gateway, to) = (self.gateway.clone(), self.to.clone());
        Box::new(move |name| {
            let why = format!(
                "its response had the value of the secret {name}, which was overwritten with `*`; if that was \
                 ordinary text, give the secret a random value"
            );
            gateway.deny(&to.host, Some(to.port), Refusal::new(DenialReason::SecretRefused, why));
        })
    }

    /// Records a denial, and builds the response that explains it to the client.
    fn refuse(&self, status: StatusCode, refusal: Refusal) -> Response<ResponseBody> {
        let text = format!("sandboxd denied this request to {}: {}\n", self.to.host, refusal.why);
        self.gateway.deny(&self.to.host, Some(self.to.port), refusal);
        let mut response = Response::new(Full::from(text).map_err(|never| match never {}).boxed_unsync());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response
    }
}

/// Converts an error from the server's connection into the error for the client. Servers routinely close
/// HTTP/2 connections with a graceful GOAWAY. A request that was never processed becomes `REFUSED_STREAM`,
/// which tells the client that it can retry.
fn to_client_error(error: hyper::Error) -> BoxError {
    let is_graceful_goaway =
        |cause: &h2::Error| cause.is_go_away() && cause.reason() == Some(h2::Reason::NO_ERROR);
    match error.is_canceled()
        || error.source().and_then(|cause| cause.downcast_ref()).is_some_and(is_graceful_goaway)
    {
        true => h2::Error::from(h2::Reason::REFUSED_STREAM).into(),
        false => error.into(),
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
