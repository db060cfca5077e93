//! The one error type of every operation.

use std::fmt::Display;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    /// The cause and, where there is one, the mend.
    pub message: String,
    /// The field of the request that is at fault.
    pub field: Option<String>,
    pub retry_after: Option<Duration>,
}

/// Clients match on these names, in SCREAMING_SNAKE_CASE, so none may ever change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    InvalidField,
    MessageTooLarge,
    UnknownCaller,
    AboveProfileMax,
    BackendUnavailable,
    HostFull,
    RunNotFound,
    RunEnded,
    RunBusy,
    RunUnresponsive,
    CallNotFound,
    CallEnded,
    StdinClosed,
    BadOffset,
    NoTerminal,
    UnknownUser,
    RootForbidden,
    FileNotFound,
    FilePermissionDenied,
    IsADirectory,
    NotADirectory,
    NotARegularFile,
    FileExists,
    DirectoryNotEmpty,
    DiskFull,
    BadPath,
    BadArchive,
    UploadIncomplete,
    PortClosed,
    PortTaken,
    SecretUnavailable,
    AdminOnly,
    RunSealed,
    ServerNotAllowed,
    ServerFailed,
    ServerBusy,
    SessionNotFound,
    ToolNotFound,
    ToolWithheld,
    InvalidArguments,
    InstallFailed,
    Internal,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), field: None, retry_after: None }
    }

    pub fn about(reason: Reason, field: &str, problem: impl Display) -> Self {
        Self { field: Some(field.into()), ..Self::new(reason, format!("{field}: {problem}")) }
    }

    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::about(Reason::InvalidField, field, problem)
    }

    pub fn retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay), ..self }
    }
}

/// A fault of the host, unless it wraps a typed error.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(Reason::Internal, format!("{error:#}")))
    }
}
