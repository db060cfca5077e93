//! The error of every handler, and its translation from the daemon's errors to E2B's HTTP responses.

use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::RETRY_AFTER;
use serde_json::json;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::advice;
use crate::templates::REGISTRY;

const UNUSABLE_IMAGE: &str =
    "the image does not exist, does not suit this host, or is not one that the profile's `max.images` grants";
/// The words with which the daemon starts a list of the caller's images at the end of a message.
const IMAGE_LIST_START: &str = "; the images here that you can use are ";

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error response, whose body is `{"code": STATUS, "message": MESSAGE}`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
    /// The daemon's reason, such as `RUN_PAUSED`. It is empty for the endpoint's own errors.
    pub reason: String,
    /// Whether an image could not be used. The message then does not say which.
    pub is_about_image: bool,
    retry_after: Option<Duration>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            reason: String::new(),
            is_about_image: false,
            retry_after: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthenticated(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    /// Refuses a part of E2B's protocol that sandboxd cannot honour.
    pub fn unsupported(feature: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("sandboxd does not support {feature}"))
    }

    /// Reports a sandbox that has ended, never existed or belongs to another key. The three look the same.
    pub fn no_sandbox() -> Self {
        Self { reason: "RUN_NOT_FOUND".into(), ..Self::not_found("The sandbox was not found") }
    }

    /// Refuses an image that is missing, or that the key may not use. The two look the same.
    pub fn unusable_image() -> Self {
        Self { is_about_image: true, ..Self::invalid(UNUSABLE_IMAGE) }
    }

    /// Converts the error of an RPC that may have pulled an image. The daemon's message can then list images
    /// for two reasons that [`image_problem`] does not cover.
    pub fn after_pull(status: Status) -> Self {
        let metadata = status.get_details_error_info().map(|info| info.metadata).unwrap_or_default();
        // A build pulls for its FROM, which is on the first line.
        let is_from = metadata.get("line").is_none_or(|line| line == "1");
        let field = field_of(&status);
        let error = Self::from(status);
        match (error.reason.as_str(), field.as_str()) {
            ("POLICY_DENIED", _) => {
                let denial = error.message.split(IMAGE_LIST_START).next().unwrap_or_default();
                Self { message: denial.into(), ..error }
            }
            ("INVALID_FIELD", "") if is_from => Self { reason: error.reason, ..Self::unusable_image() },
            _ => error,
        }
    }

    /// Whether the sandbox is gone or paused.
    pub fn is_not_running(&self) -> bool {
        matches!(self.reason.as_str(), "RUN_NOT_FOUND" | "RUN_ENDED" | "RUN_PAUSED")
    }

    /// Adapts the error for a request to a sandbox's port. There, the SDKs take the status 502 to mean that
    /// the sandbox is not running, and 404 to mean a missing file or process.
    pub fn inside_sandbox(self) -> Self {
        // The SDKs also look for the words "was not found".
        let message = match self.reason.as_str() {
            _ if self.status == StatusCode::BAD_GATEWAY => return self,
            "RUN_NOT_FOUND" => self.message,
            "RUN_ENDED" | "RUN_PAUSED" => format!("The sandbox was not found running: {}", self.message),
            _ => return self,
        };
        Self { status: StatusCode::BAD_GATEWAY, message, ..self }
    }
}

impl From<Status> for Error {
    fn from(error: Status) -> Self {
        let reason = error.get_details_error_info().map(|info| info.reason).unwrap_or_default();
        let status = match (reason.as_str(), error.code()) {
            ("RUN_NOT_FOUND" | "RUN_AMBIGUOUS", _) => return Self::no_sandbox(),
            ("RUN_ENDED", _) | (_, Code::NotFound) => StatusCode::NOT_FOUND,
            ("RUN_PAUSED" | "IMAGE_IN_USE", _) | (_, Code::AlreadyExists) => StatusCode::CONFLICT,
            ("UNKNOWN_USER", _) => StatusCode::UNAUTHORIZED,
            ("DISK_FULL", _) => StatusCode::INSUFFICIENT_STORAGE,
            ("PORT_CLOSED", _) => StatusCode::BAD_GATEWAY,
            ("MESSAGE_TOO_LARGE", _) => StatusCode::PAYLOAD_TOO_LARGE,
            (_, Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange | Code::Aborted) => {
                StatusCode::BAD_REQUEST
            }
            (_, Code::PermissionDenied | Code::Unauthenticated) => StatusCode::FORBIDDEN,
            (_, Code::ResourceExhausted) => StatusCode::TOO_MANY_REQUESTS,
            (_, Code::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
            (_, Code::Unimplemented) => StatusCode::NOT_IMPLEMENTED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let about_image = image_problem(&reason, &field_of(&error));
        let message = match about_image {
            Some(problem) => problem.into(),
            None if reason.is_empty() => {
                format!("the request to the sandboxd daemon failed: {}", error.message())
            }
            None => advice::reword(&hide_stored_names(error.message())),
        };
        let retry_after = error.get_details_retry_info().and_then(|info| info.retry_delay);
        Self { status, message, reason, is_about_image: about_image.is_some(), retry_after }
    }
}

/// Words an error about an image. The daemon's own message lists the caller's images, which include those of
/// other keys, so none of it is passed on.
fn image_problem(reason: &str, field: &str) -> Option<&'static str> {
    match (reason, field) {
        ("REGISTRY_DENIED", _) => {
            Some("the registry refused the image; check its name and the daemon's login")
        }
        ("REGISTRY_UNAVAILABLE", _) => Some("the daemon cannot download the image from its registry"),
        ("IMAGE_NOT_FOUND", _) | ("INVALID_FIELD" | "ABOVE_PROFILE_MAX", "image") => Some(UNUSABLE_IMAGE),
        _ => None,
    }
}

/// Returns the request's field that an error is about, or an empty text.
fn field_of(status: &Status) -> String {
    let violations = status.get_details_bad_request().map(|details| details.field_violations);
    violations.into_iter().flatten().next().map(|violation| violation.field).unwrap_or_default()
}

/// Removes the names under which templates are stored, which mean nothing to a client.
fn hide_stored_names(message: &str) -> String {
    let hide = |word| if str::contains(word, REGISTRY) { "(a template)" } else { word };
    Vec::from_iter(message.split(' ').map(hide)).join(" ")
}

/// Reports a failure of the endpoint's own temporary files.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let body = Json(json!({"code": self.status.as_u16(), "message": self.message}));
        let retry_after = self.retry_after.map(|delay| [(RETRY_AFTER, (delay.as_secs() + 1).to_string())]);
        (self.status, retry_after, body).into_response()
    }
}
