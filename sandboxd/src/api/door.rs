//! What every request passes before any of its body is read, and every response on its way out.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use sandboxd_proto::STEP_HEADER;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_types::StatusExt;
use tower::ServiceExt;

use super::connections::Peer;
use super::status::explain_oversized_message;
use crate::gate::{Arrival, Credentials, Gate};

/// For load balancers. It tells nothing of any caller.
const OPEN_SERVICE: &str = "/grpc.health.";

pub async fn enter(
    gate: Arc<Gate>,
    routes: Routes,
    mut request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let peer = request.extensions_mut().remove::<Peer>();
    peer.iter().for_each(|peer| _ = peer.standing.requests.fetch_add(1, Relaxed));
    if request.uri().path().starts_with(OPEN_SERVICE) {
        return routes.oneshot(request).await;
    }
    let visit = match gate.receive(arrival(&request, peer.as_ref())) {
        Ok(visit) => visit,
        Err(error) => return Ok(Status::from(error).into_http()),
    };
    peer.iter().for_each(|peer| peer.standing.is_identified.store(true, Relaxed));
    request.extensions_mut().insert(visit.clone());

    let response = explain_oversized_message(routes.oneshot(request).await?);
    if let Some(info) =
        Status::from_header_map(response.headers()).and_then(|status| status.get_details_error_info())
    {
        gate.record_refusal(&visit, info.reason, info.metadata);
    }
    Ok(response)
}

fn arrival(request: &Request<Body>, peer: Option<&Peer>) -> Arrival {
    let header = |name| {
        request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    };
    let mut credentials = peer.map_or(Credentials::Local(None), |peer| peer.credentials.clone());
    if let Credentials::Remote { token, .. } = &mut credentials {
        // One of any other scheme is a token that will be refused.
        *token = header("authorization").map(|text| match text.split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim().into(),
            _ => String::new(),
        });
    }
    Arrival {
        credentials,
        action: snake_case(request.uri().path().rsplit('/').next().unwrap_or_default()),
        step: header(STEP_HEADER).unwrap_or_default(),
        traceparent: header("traceparent").unwrap_or_default(),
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
