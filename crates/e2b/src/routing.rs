//! Finds out what each request is for, authenticates it, and passes it to its handler.
//!
//! No credential is one that a browser would send by itself, such as a cookie. A page from a sandbox has a
//! host name of its own, and every request to that name goes to the same port, whatever its headers say.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_SECURITY_POLICY, HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use http::{HeaderValue, StatusCode, Uri};
use hyper::body::Incoming;
use sandboxd_proto::v1::ResumeRunRequest;
use tower::ServiceExt;
use tower_http::timeout::TimeoutBody;

use crate::client::Traffic;
use crate::connections::Connection;
use crate::control::RequestContext;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::key::{Key, TokenKind, find_key, sandbox_id_in};
use crate::proxy;
use crate::sandbox::Sandbox;
use crate::settings::PortSettings;
use crate::signature::SignedUrl;
use crate::templates::uploads::{self, UploadUrl};

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// A request fails if its body is silent for this long.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn respond(
    endpoint: &Endpoint,
    connection: &Arc<Connection>,
    request: Request<Incoming>,
) -> Response {
    let request = request.map(|body| {
        if body.is_end_stream() { Body::empty() } else { Body::new(TimeoutBody::new(BODY_TIMEOUT, body)) }
    });
    let mut response = route(endpoint, connection, request).await.into_response();
    if !connection.is_admitted() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn route(endpoint: &Endpoint, connection: &Arc<Connection>, request: Request) -> Result<Response> {
    let authority = header(&request, HOST.as_str()).and_then(|text| text.parse::<Authority>().ok());
    let authority = authority.ok_or_else(|| Error::invalid("the request has no valid Host header"))?;
    let unknown_host =
        || Error::new(StatusCode::MISDIRECTED_REQUEST, "this host name is not served; see --domain");
    let host = match endpoint.domain.classify(&authority).ok_or_else(unknown_host)? {
        Host::Endpoint => target_in_headers(&request)?,
        sandbox => sandbox,
    };
    let response = match host {
        Host::Sandbox { id, port: port @ (ENVD_PORT | INTERPRETER_PORT) } => {
            serve_sandbox_api(endpoint, connection, Some(id), port, request).await
        }
        Host::Sandbox { id, port } => serve_port(endpoint, connection, &id, port, request).await,
        Host::Endpoint if request.uri().path() == "/files" => {
            serve_sandbox_api(endpoint, connection, None, ENVD_PORT, request).await
        }
        Host::Endpoint => return serve_control_api(endpoint, connection, &authority, request).await,
    };
    response.map_err(Error::inside_sandbox)
}

/// With `E2B_SANDBOX_URL`, all requests have the same host, and their headers name the sandbox.
fn target_in_headers(request: &Request) -> Result<Host> {
    let token = header(request, ACCESS_TOKEN).or(header(request, TRAFFIC_TOKEN));
    let id = header(request, "e2b-sandbox-id").or(token.and_then(sandbox_id_in));
    let Some(id) = id else { return Ok(Host::Endpoint) };
    // Some versions of the code interpreter's SDK send no port.
    let is_interpreter =
        ["/execute", "/contexts"].iter().any(|start| request.uri().path().starts_with(start));
    let default_port = if is_interpreter { INTERPRETER_PORT } else { ENVD_PORT }.to_string();
    Host::sandbox(id, header(request, "e2b-sandbox-port").unwrap_or(&default_port))
        .ok_or_else(|| Error::invalid("the header E2b-Sandbox-Id or E2b-Sandbox-Port is malformed"))
}

async fn serve_control_api(
    endpoint: &Endpoint,
    connection: &Connection,
    authority: &Authority,
    mut request: Request,
) -> Result<Response> {
    refuse_web_pages(&request)?;
    if let Some(url) = UploadUrl::of(request.uri()) {
        let key = url.signer(&endpoint.keys)?;
        connection.admit(&key.slots.authenticated)?;
        return Ok(uploads::receive(key, url, request.into_body()).await.into_response());
    }
    let secret = header(&request, "x-api-key").unwrap_or_default();
    let key = endpoint.keys.iter().find(|key| key.has_secret(secret));
    let key = key.ok_or_else(|| {
        Error::unauthenticated("Invalid API key; set E2B_API_KEY to a key of this endpoint")
    })?;
    connection.admit(&key.slots.authenticated)?;
    let is_https = endpoint.has_tls || header(&request, "x-forwarded-proto") == Some("https");
    request.extensions_mut().insert(RequestContext {
        key: key.clone(),
        domain: endpoint.domain.with_port(authority.port_u16()),
        base_url: format!("{}://{authority}", if is_https { "https" } else { "http" }),
    });
    Ok(call(&endpoint.control, request).await)
}

/// Serves the two ports on which E2B has its own programs in a sandbox.
async fn serve_sandbox_api(
    endpoint: &Endpoint,
    connection: &Connection,
    id: Option<String>,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let signed_url = if port == ENVD_PORT { SignedUrl::of(&request)? } else { None };
    let (key, id) = if let Some(url) = signed_url {
        refuse_other_sandboxes(endpoint, &request, None)?;
        // This header could name another user than the one that was signed.
        request.headers_mut().remove(AUTHORIZATION);
        let signer = match id {
            Some(id) => {
                let is_for = url.matcher();
                endpoint.keys.iter().find(|key| is_for(key, &id)).map(|key| (key.clone(), id))
            }
            None => endpoint.search.find_signer(&url).await?,
        };
        signer.ok_or_else(|| Error::unauthenticated("invalid signature"))?
    } else {
        refuse_web_pages(&request)?;
        // The interpreter's SDKs manage contexts with only the traffic token.
        let is_for_contexts = port == INTERPRETER_PORT && request.uri().path().starts_with("/contexts");
        let kinds = [Some(TokenKind::Access), is_for_contexts.then_some(TokenKind::Traffic)];
        let owner = id.and_then(|id| {
            let key = kinds.into_iter().find_map(|kind| key_of_token(endpoint, &request, kind?, &id))?;
            Some((key.clone(), id))
        });
        owner.ok_or_else(|| {
            Error::unauthenticated("the request needs the sandbox's access token or a signature")
        })?
    };
    connection.admit(&key.slots.authenticated)?;
    // The SDKs' `is_running` must not resume a sandbox.
    let (sandbox, _) = find_and_resume(&key, &id, request.uri().path() != "/health").await?;
    request.extensions_mut().insert(sandbox);
    let mut response =
        call(if port == ENVD_PORT { &endpoint.envd } else { &endpoint.interpreter }, request).await;
    // A browser must not run a downloaded file as a page of the endpoint.
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

async fn serve_port(
    endpoint: &Endpoint,
    connection: &Arc<Connection>,
    id: &str,
    port: u16,
    request: Request,
) -> Result<Response> {
    refuse_other_sandboxes(endpoint, &request, Some(id))?;
    let kinds = [TokenKind::Traffic, TokenKind::Access];
    let holder = kinds.into_iter().find_map(|kind| key_of_token(endpoint, &request, kind, id));
    let (key, traffic) = match holder {
        Some(key) => (key.clone(), Traffic::WithToken),
        None => (owner_of_public_ports(endpoint, id).await?, Traffic::Public),
    };
    connection.admit(if traffic == Traffic::Public {
        &key.slots.public
    } else {
        &key.slots.authenticated
    })?;
    let relay = async {
        let (sandbox, ports) = find_and_resume(&key, id, true).await?;
        proxy::relay(&sandbox, port, traffic, ports.host, connection.clone(), request).await
    };
    let mut response = relay.await.map_err(Error::inside_sandbox).into_response();
    // A stranger must not hold a slot with an idle connection.
    if traffic == Traffic::Public && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

/// Returns the key that owns a sandbox, if the sandbox's ports are public.
async fn owner_of_public_ports(endpoint: &Endpoint, id: &str) -> Result<Arc<Key>> {
    let key = endpoint.search.find_owner(id).await?.ok_or_else(Error::no_sandbox)?;
    let (_, ports) = key.sandbox(id).await?;
    ports.public.then_some(key).ok_or_else(|| {
        Error::forbidden(format!(
            "the port is not public; send the sandbox's traffic access token in the header {TRAFFIC_TOKEN}, \
             or create the sandbox with allow_public_traffic, which before version 2.64 of the Python SDK \
             must be its only network option"
        ))
    })
}

/// Returns a sandbox's handle, after resuming the sandbox if it is set to resume by itself.
async fn find_and_resume(key: &Key, id: &str, may_resume: bool) -> Result<(Sandbox, PortSettings)> {
    let (sandbox, ports) = key.sandbox(id).await?;
    // E2B's pauses stop the deadline. Any other pause is an operator's, which a request must not undo.
    if may_resume && ports.auto_resume && sandbox.run().await?.remaining_ttl.is_some() {
        key.client.runs().resume_run(ResumeRunRequest { run_id: id.into() }).await?;
    }
    Ok((sandbox, ports))
}

fn key_of_token<'a>(
    endpoint: &'a Endpoint,
    request: &Request,
    kind: TokenKind,
    id: &str,
) -> Option<&'a Arc<Key>> {
    let name = match kind {
        TokenKind::Access => ACCESS_TOKEN,
        TokenKind::Traffic => TRAFFIC_TOKEN,
    };
    find_key(&endpoint.keys, header(request, name)?, |key| key.token(kind, id))
}

fn refuse_web_pages(request: &Request) -> Result<()> {
    if request.headers().contains_key(ORIGIN) {
        return Err(Error::forbidden(
            "a web page may not use this API, and the request has an Origin header",
        ));
    }
    Ok(())
}

/// Refuses a request from a page of any sandbox except `own_id`.
fn refuse_other_sandboxes(endpoint: &Endpoint, request: &Request, own_id: Option<&str>) -> Result<()> {
    let Some(origin) = request.headers().get(ORIGIN) else { return Ok(()) };
    // Any page can hide its origin as `null`, for example in a sandboxed frame.
    let origin = Uri::try_from(origin.as_bytes()).ok().filter(|origin| origin.scheme().is_some());
    let origin = origin.ok_or_else(|| Error::forbidden("the request's Origin header names no host"))?;
    match origin.authority().and_then(|authority| endpoint.domain.classify(authority)) {
        Some(Host::Sandbox { id, .. }) if Some(id.as_str()) != own_id => {
            Err(Error::forbidden("a page from a sandbox may use only the ports of that sandbox"))
        }
        _ => Ok(()),
    }
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

async fn call(router: &Router, request: Request) -> Response {
    router.clone().oneshot(request).await.into_response()
}
