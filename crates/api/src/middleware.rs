//! The middleware around every gRPC service. Except for a health check, it has the gate identify the caller
//! before any of the request's body is read, and attaches the resulting context to the request. When the
//! response is ready, it records the metrics and the trace span.

mod expiry;

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Frame;
use prost::Message;
use prost_types::FileDescriptorSet;
use sandboxd_proto::{DESCRIPTORS, STEP_HEADER};
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_types::StatusExt;
use tower::ServiceExt;
use tracing::Instrument;

use self::expiry::{Direction, Expiry};
use super::connections::{MAX_REMOTE, Peer, RemoteConnection};
use super::status::{oversized_message_error, to_status};
use super::unread::Backlog;
use sandboxd_gate::{Credentials, Gate, KeyRouting, RequestMetadata, Routing};
use sandboxd_model::{Error, Reason, variant_name};
use sandboxd_monitoring::counters::COUNTERS;
use sandboxd_monitoring::traces::Span;

/// The path prefix of the health service. Load balancers use it without credentials, and it reveals nothing
/// about any caller.
const HEALTH_SERVICE_PREFIX: &str = "/grpc.health.";

/// The names of all RPCs. Only these are used as metric labels and span names, so a caller cannot create new
/// ones by inventing a path.
static METHODS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let mut names = HashSet::new();
    for file in FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file {
        for service in &file.service {
            let name = |method: &prost_types::MethodDescriptorProto| {
                format!("{}.{}/{}", file.package(), service.name(), method.name())
            };
            names.extend(service.method.iter().map(name));
        }
    }
    names
});

/// Returns the name that each RPC has as the `action` of an audit record.
pub fn rpc_actions() -> impl Iterator<Item = String> {
    // gRPC's reflection service passes through this middleware too, but is not in the descriptors.
    let methods = METHODS.iter().filter_map(|path| path.rsplit('/').next());
    methods.chain(["ServerReflectionInfo"]).map(snake_case)
}

/// Handles one request: identifies the caller, passes the request to its service, and observes the response.
pub async fn handle(
    gate: Arc<Gate>,
    routes: Routes,
    mut request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let peer = request.extensions_mut().remove::<Peer>();
    let remote_connection = peer.as_ref().and_then(|peer| peer.remote_connection.as_deref());
    remote_connection.into_iter().for_each(RemoteConnection::count_request);
    if request.uri().path().starts_with(HEALTH_SERVICE_PREFIX) {
        return routes.oneshot(request).await;
    }
    let (start, metadata) = (Instant::now(), request_metadata(&request, peer.as_ref()));
    let traceparent = metadata.traceparent.clone();
    let context = match gate.authenticate(metadata) {
        Ok(context) => context,
        Err(error) => return Ok(refuse(error)),
    };
    let open_request = remote_connection.map(RemoteConnection::open_request);
    if remote_connection.is_some_and(|remote_connection| !remote_connection.take_slot()) {
        return Ok(refuse(too_many_connections()));
    }
    request.extensions_mut().insert(context.clone());
    let method = METHODS.get(request.uri().path().trim_start_matches('/'));
    let mut span = method.and_then(|method| Span::begin(&traceparent, method));

    // The log uses the same id as the request's audit records. The fields are evaluated only if debug logging
    // is on.
    let log_span = tracing::debug_span!("request", id = context.audit_entry("").id);
    let rpc = method.map(String::as_str);
    tracing::debug!(parent: &log_span, rpc, caller = context.name, "received a request");
    let serve = async {
        if context.can_become_unauthorized() {
            let expiry = gate.clone().wait_until_unauthorized(context.clone()).boxed().shared();
            serve_until(expiry, routes, request).await
        } else {
            routes.oneshot(request).await
        }
    };
    let response = serve.instrument(log_span.clone()).await?;
    tracing::debug!(parent: &log_span, elapsed = ?start.elapsed(), "sending the response");
    let response = match oversized_message_error(&response) {
        Some(error) => {
            gate.record_refusal(&context, &error);
            to_status(error).into_http()
        }
        None => response,
    };
    if let Some((_, name)) = method.and_then(|method| method.split_once('/')) {
        COUNTERS.record_request(name, start.elapsed().as_secs_f64());
    }
    span.iter_mut().for_each(|span| span.set_audit_ids(context.audit_entry("")));
    observe_error(response.headers(), &mut span);
    let response = Backlog::for_caller(&context.name).track_response(response);
    // The body owns the span and the open-request guard, so both last as long as the response stream.
    let watch = move |frame: Frame<_>| {
        let _ = &open_request;
        frame.trailers_ref().into_iter().for_each(|trailers| observe_error(trailers, &mut span));
        frame
    };
    Ok(response.map(|body| Body::new(body.map_frame(watch))))
}

/// Serves the request, and ends it in both directions if `expiry` resolves first.
async fn serve_until(
    expiry: Expiry,
    routes: Routes,
    request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let request = request.map(|body| expiry::guard(body, Direction::Request, expiry.clone()));
    let response = tokio::select! {
        biased;
        error = expiry.clone() => return Ok(to_status(error).into_http()),
        response = routes.oneshot(request) => response?,
    };
    Ok(response.map(|body| expiry::guard(body, Direction::Response, expiry)))
}

/// Refuses a request before it reaches a service, and counts the refusal in the metrics.
fn refuse(error: Error) -> Response<Body> {
    tracing::debug!(reason = ?error.reason, "refused a request before reading it");
    COUNTERS.record_refusal(&variant_name(error.reason));
    to_status(error).into_http()
}

fn too_many_connections() -> Error {
    let problem =
        format!("the daemon has {MAX_REMOTE} remote connections already; close some, and try again");
    Error::new(Reason::QuotaExceeded, problem)
        .with("limit", "remote_connections")
        .retry_after(Duration::from_secs(1))
}

/// If `headers` carry an error, counts it in the metrics and marks the span as failed.
fn observe_error(headers: &HeaderMap, span: &mut Option<Span>) {
    if let Some(info) = Status::from_header_map(headers).and_then(|status| status.get_details_error_info()) {
        COUNTERS.record_refusal(&info.reason);
        span.iter_mut().for_each(|span| span.set_error(&info.reason));
    }
}

fn request_metadata(request: &Request<Body>, peer: Option<&Peer>) -> RequestMetadata {
    let header = |name| {
        request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    };
    let mut credentials = peer.map_or(Credentials::Local(None), |peer| peer.credentials.clone());
    if let Credentials::Remote { token, .. } = &mut credentials {
        // A scheme other than Bearer becomes an empty token, which the gate refuses.
        *token = header("authorization").map(|text| match text.split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim().into(),
            _ => String::new(),
        });
    }
    let key = match (header("sandboxd-away-from-home"), header("sandboxd-state-id")) {
        (Some(_), _) => KeyRouting::AwayFromHome,
        (None, Some(state_id)) => KeyRouting::ToHome { state_id },
        (None, None) => KeyRouting::Direct,
    };
    RequestMetadata {
        credentials,
        action: snake_case(request.uri().path().rsplit('/').next().unwrap_or_default()),
        step: header(STEP_HEADER).unwrap_or_default(),
        traceparent: header("traceparent").unwrap_or_default(),
        routing: Routing { key, group: header("sandboxd-group") },
    }
}

fn snake_case(method: &str) -> String {
    let mut name = String::new();
    for letter in method.chars().filter(char::is_ascii_alphabetic).take(64) {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}
