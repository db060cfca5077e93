//! Takes each HTTP request through the checks, and passes it to the handler of its revision of MCP.
//!
//! Only a message's body goes on to a server, so no server sees a token or any other header.

use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_HEADERS, AUTHORIZATION, CACHE_CONTROL, CONNECTION,
    X_CONTENT_TYPE_OPTIONS,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use hyper::body::Incoming;
use sandboxd_http_server::{Connection, Handler};
use sandboxd_parsers::jsonrpc::Id;
use serde_json::json;
use tokio::time::timeout_at;

use crate::address::METADATA_PATH;
use crate::issuer::{Grant, TokenError};
use crate::refusal::{Refusal, Result};
use crate::resource::Resource;
use crate::response::{EVENT_STREAM, JSON, Reply};
use crate::sessions::Owner;
use crate::subjects::Slots;
use crate::{Gateway, body, handshake, headers, response, scopes, stateless};

const METHODS: &str = "GET, POST, DELETE";
const EXPOSED_HEADERS: &str = "Mcp-Session-Id, Retry-After, WWW-Authenticate";

impl Handler for Gateway {
    async fn respond(&self, connection: &Arc<Connection>, request: Request<Incoming>) -> Response {
        let ((request, body), mut id) = (request.into_parts(), None);
        let (origin, outcome) = match self.settings.address.check(&request) {
            Ok(origin) => (origin, self.route(connection, &request, body, &mut id).await),
            Err(refusal) => (None, Err(refusal)),
        };
        let mut response = outcome.unwrap_or_else(|refusal| refusal.into_response(id.as_ref()));
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if let Some(origin) = origin {
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED_HEADERS));
        }
        if !connection.is_admitted() {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl Gateway {
    /// `id` is set to the id of the JSON-RPC request as soon as that is known, so that a refusal can have it.
    async fn route(
        &self,
        connection: &Connection,
        request: &Parts,
        body: Incoming,
        id: &mut Option<Id>,
    ) -> Result<Response> {
        let metadata_path = request.uri.path().strip_prefix(METADATA_PATH);
        let resource = Resource::from_path(metadata_path.unwrap_or(request.uri.path())).ok_or_else(|| {
            Refusal::new(StatusCode::NOT_FOUND, "the gateway serves /mcp/NAME and /sandbox")
        })?;
        if request.method == Method::OPTIONS {
            return Ok(preflight(&request.headers));
        } else if metadata_path.is_some() {
            return self.metadata(&request.method, &resource);
        }

        let grant = self.authenticate(&request.headers, &resource).await?;
        let slots = self.subjects.slots_of(&grant.subject);
        slots.admit(connection)?;
        let owner = Owner { subject: grant.subject.clone(), resource };
        let send = self.send(request, body, &grant, &owner, &slots, id);
        // The message reaches the server only in the last step of `send`, so the client may repeat it.
        let expired = |_| self.unauthorized(&owner.resource, Some(sandboxd_jwt::Refusal::Expired));
        timeout_at(grant.expires, send).await.map_err(expired)??.into_response(grant.expires).await
    }

    /// Checks an authenticated request, and passes it on.
    async fn send(
        &self,
        Parts { method, headers, .. }: &Parts,
        body: Incoming,
        grant: &Grant,
        owner: &Owner,
        slots: &Slots,
        id: &mut Option<Id>,
    ) -> Result<Reply> {
        let full_scope = owner.resource.full_scope();
        if [Method::GET, Method::DELETE].contains(method) {
            self.authorize(grant, &owner.resource, &format!("{full_scope}:{}", scopes::CONNECT))?;
            if method == Method::DELETE {
                return handshake::end_session(&self.sessions, owner, headers);
            }
            headers::check_accepts(headers, EVENT_STREAM)?;
            return handshake::open_stream(&self.sessions, owner, headers, slots);
        } else if method != Method::POST {
            return Err(Refusal::method_not_allowed(METHODS, "send each message in a POST request"));
        }

        [JSON, EVENT_STREAM]
            .into_iter()
            .try_for_each(|media_type| headers::check_accepts(headers, media_type))?;
        let (message, _body_permit) =
            body::read_message(headers, body, self.settings.max_body_bytes, &slots.body_bytes, id).await?;
        self.authorize(grant, &owner.resource, &scopes::needed_for(&message, &full_scope)?)?;
        if stateless::is_stateless(headers, &message)? {
            stateless::send(&self.sessions, owner, headers, message, slots).await
        } else {
            handshake::send(&self.sessions, owner, headers, message, slots).await
        }
    }

    async fn authenticate(&self, headers: &HeaderMap, resource: &Resource) -> Result<Grant> {
        let credentials = headers::single(headers, AUTHORIZATION.as_str())?.and_then(|it| it.split_once(' '));
        let Some((_, token)) = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
            return Err(self.unauthorized(resource, None));
        };
        let verified =
            self.settings.issuer.verify(token.trim(), &self.settings.address.url_of(resource)).await;
        verified.map_err(|error| match error {
            TokenError::Refused(why) => self.unauthorized(resource, Some(why)),
            TokenError::NoKeys => {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway cannot read its issuer's keys")
            }
        })
    }

    fn authorize(&self, grant: &Grant, resource: &Resource, needed: &str) -> Result<()> {
        let Some(scopes) = scopes::to_request(needed, &grant.scopes, &resource.full_scope()) else {
            return Ok(());
        };
        tracing::info!(subject = grant.subject, scope = needed, "a token lacks a scope");
        let refusal = Refusal::new(StatusCode::FORBIDDEN, format!("the token lacks the scope {needed}"));
        Err(refusal.with_challenge(self.challenge(resource, Some("insufficient_scope"), &scopes)))
    }

    fn unauthorized(&self, resource: &Resource, why: Option<sandboxd_jwt::Refusal>) -> Refusal {
        let url = self.settings.address.url_of(resource);
        let mut message = match &why {
            Some(why) => format!("the token was refused for {url}: {why}"),
            None => "send a token as `Authorization: Bearer TOKEN`".into(),
        };
        if self.settings.issuer.authorization_server().is_none() {
            message += &format!("; the gateway's user gets one with `sandboxd mcp token {url}`");
        }
        let challenge = self.challenge(resource, why.map(|_| "invalid_token"), &self.initial_scope(resource));
        Refusal::new(StatusCode::UNAUTHORIZED, message).with_challenge(challenge)
    }

    fn challenge(&self, resource: &Resource, error: Option<&str>, scopes: &str) -> String {
        let error = error.map(|error| format!("error=\"{error}\", ")).unwrap_or_default();
        let metadata = self.settings.address.metadata_url_of(resource);
        format!("Bearer {error}scope=\"{scopes}\", resource_metadata=\"{metadata}\"")
    }

    fn initial_scope(&self, resource: &Resource) -> String {
        let full_scope = resource.full_scope();
        if self.settings.requests_full_scope {
            full_scope
        } else {
            format!("{full_scope}:{}", scopes::CONNECT)
        }
    }

    /// Returns the metadata of RFC 9728. Every valid name has some, so strangers cannot list the entries.
    fn metadata(&self, method: &Method, resource: &Resource) -> Result<Response> {
        if method != Method::GET {
            return Err(Refusal::method_not_allowed("GET", "the metadata can only be read"));
        }
        let mut metadata = json!({
            "resource": self.settings.address.url_of(resource),
            "scopes_supported": [self.initial_scope(resource)],
            "bearer_methods_supported": ["header"],
        });
        if let Some(url) = self.settings.issuer.authorization_server() {
            metadata["authorization_servers"] = json!([url]);
        }
        Ok(response::json(StatusCode::OK, metadata.to_string().into()))
    }
}

/// Answers a browser that asks whether a page may send a request. The page's origin has been checked.
fn preflight(request: &HeaderMap) -> Response {
    let mut response = response::empty(StatusCode::NO_CONTENT);
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(METHODS));
    if let Some(names) = request.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}
