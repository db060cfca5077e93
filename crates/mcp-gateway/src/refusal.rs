//! The gateway's own errors. Each is an HTTP status with a JSON-RPC error as its body.

use axum::response::Response;
use bytes::Bytes;
use http::header::{ALLOW, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, StatusCode};
use sandboxd_parsers::jsonrpc::{Id, code};
use serde_json::{Value, json};

use crate::response;

const OUTCOME_UNKNOWN: &str = ", so the request's outcome is unknown";
const RETRY_AFTER_SECONDS: &str = "5";

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Refusal {
    status: StatusCode,
    code: i32,
    message: String,
    data: Option<Box<Value>>,
    header: Option<Box<(HeaderName, String)>>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let code = if status.is_server_error() { code::INTERNAL_ERROR } else { code::INVALID_REQUEST };
        let refusal = Self { status, code, message: message.into(), data: None, header: None };
        match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                refusal.with_header(RETRY_AFTER, RETRY_AFTER_SECONDS.into())
            }
            _ => refusal,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn invalid_params(message: impl Into<String>) -> Self {
        Self::invalid(message).with_code(code::INVALID_PARAMS)
    }

    /// Reports a request that may have reached the server. The status is not one that makes a client retry.
    pub fn outcome_unknown(why: &str) -> Self {
        Self::new(StatusCode::OK, format!("{why}{OUTCOME_UNKNOWN}"))
            .with_code(code::INTERNAL_ERROR)
            .with_data(json!({"sandboxd/reason": "LOST"}))
    }

    pub fn method_not_allowed(allowed: &str, message: &str) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, message).with_header(ALLOW, allowed.into())
    }

    /// Returns what has happened, without what that means for a request.
    pub fn cause(&self) -> &str {
        self.message.trim_end_matches(OUTCOME_UNKNOWN)
    }

    pub fn with_code(self, code: i32) -> Self {
        Self { code, ..self }
    }

    pub fn with_data(self, data: Value) -> Self {
        Self { data: Some(data.into()), ..self }
    }

    pub fn with_challenge(self, challenge: String) -> Self {
        self.with_header(WWW_AUTHENTICATE, challenge)
    }

    fn with_header(self, name: HeaderName, value: String) -> Self {
        Self { header: Some((name, value).into()), ..self }
    }

    /// Returns the JSON-RPC error response, which has no id if the request's id is not known.
    pub fn to_line(&self, id: Option<&Id>) -> Bytes {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(data) = &self.data {
            error["data"] = Value::clone(data);
        }
        let id = id.map(|id| format!("\"id\":{id},")).unwrap_or_default();
        format!("{{\"jsonrpc\":\"2.0\",{id}\"error\":{error}}}\n").into()
    }

    pub fn into_response(self, id: Option<&Id>) -> Response {
        let mut response = response::json(self.status, self.to_line(id));
        if let Some((name, value)) = self.header.map(|header| *header)
            && let Ok(value) = HeaderValue::try_from(value)
        {
            response.headers_mut().insert(name, value);
        }
        response
    }
}
