//! What the handlers of the REST API share: reading a request, and cutting a listing into pages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use prost_types::Timestamp;
use sandboxd_model::clip;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::key::Key;

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_PAGE_SIZE: usize = 100;

/// The key of an authenticated request, and the names by which the client reaches the endpoint.
#[derive(Clone)]
pub struct RequestContext {
    pub key: Arc<Key>,
    /// The domain of the sandboxes' host names, with the port if there is one.
    pub domain: String,
    pub base_url: String,
}

impl<S: Sync> FromRequestParts<S> for RequestContext {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| Error::unauthenticated("the request has no API key"))
    }
}

/// A request's body. An absent body counts as an empty object.
pub struct JsonBody<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect();
        let too_slow =
            |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the request's body took over 10 s to arrive");
        let bytes = match tokio::time::timeout(BODY_TIMEOUT, body).await.map_err(too_slow)? {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => {
                return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, "the request's body is over 1 MiB"));
            }
            Err(error) => return Err(Error::invalid(format!("cannot read the request's body: {error}"))),
        };
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
            .map(Self)
            .map_err(|error| Error::invalid(format!("bad request body: {}", clip(&error.to_string(), 300))))
    }
}

/// A request's query parameters.
pub struct Params<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|error| Error::invalid(error.body_text()))
    }
}

/// The fields of a body that the handler does not know.
#[derive(Default, Deserialize)]
pub struct OtherFields(BTreeMap<String, Value>);

impl OtherFields {
    /// Fails if one of the fields asks for something. The SDKs send some fields that are empty or false.
    pub fn refuse(&self) -> Result<()> {
        let is_set = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        };
        match self.0.iter().find(|(_, value)| is_set(value)) {
            Some((name, _)) => Err(Error::unsupported(format!("the option `{}`", clip(name, 60)))),
            None => Ok(()),
        }
    }
}

/// The parameters that select one page of a listing.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<std::num::NonZeroUsize>,
    next_token: Option<String>,
    #[serde(default)]
    order: Order,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

impl Paging {
    /// Responds with one page of `items`, each of which comes with its time of creation and a unique name.
    /// The token is the position of the page's last item, so it stays valid when items come and go.
    pub fn respond(self, items: impl IntoIterator<Item = (Option<Timestamp>, String, Value)>) -> Response {
        let position = |time: Timestamp, name| format!("{:012}.{:09}.{name}", time.seconds, time.nanos);
        let items =
            items.into_iter().map(|(time, name, item)| (position(time.unwrap_or_default(), name), item));
        let mut items = Vec::from_iter(items);
        let compare = |a: &String, b: &String| if self.order == Order::Asc { a.cmp(b) } else { b.cmp(a) };
        items.sort_by(|a, b| compare(&a.0, &b.0));
        if let Some(token) = self.next_token.as_ref().filter(|token| !token.is_empty()) {
            items.retain(|(position, _)| compare(position, token).is_gt());
        }
        let limit = self.limit.map_or(DEFAULT_PAGE_SIZE, Into::into);
        let next = (items.len() > limit).then(|| [("x-next-token", items[limit - 1].0.clone())]);
        (next, Json(Vec::from_iter(items.into_iter().take(limit).map(|(_, item)| item)))).into_response()
    }
}

/// Converts one of E2B's timeouts. E2B allows 0, and a Run's shortest lifetime is one second.
pub fn ttl(seconds: u32) -> prost_types::Duration {
    prost_types::Duration { seconds: seconds.max(1).into(), nanos: 0 }
}

/// Formats a time as RFC 3339.
pub fn format_time(time: Option<Timestamp>) -> String {
    time.unwrap_or_default().to_string()
}

/// Returns a value that orders times.
pub fn time_order(time: Option<Timestamp>) -> (i64, i32) {
    time.map(|time| (time.seconds, time.nanos)).unwrap_or_default()
}
