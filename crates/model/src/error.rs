//! The error type that every operation of the daemon returns. `api/src/status.rs` converts it to a gRPC
//! status.

use std::fmt::Display;
use std::io;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    /// Says what went wrong and, where possible, how to fix it.
    pub message: String,
    /// The field of the request that is at fault.
    pub field: Option<String>,
    pub retry_after: Option<Duration>,
    /// Details for programs and the audit log, such as which limit was exceeded. Clients match on the names
    /// of these details, as they do on `reason`.
    pub metadata: Vec<(&'static str, String)>,
}

/// The machine-readable cause of an error. Clients match on these names, in SCREAMING_SNAKE_CASE, so none may
/// ever change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    InvalidField,
    MessageTooLarge,
    UnknownCaller,
    AboveProfileMax,
    ProfileNotAllowed,
    BackendUnavailable,
    HostFull,
    Draining,
    RunNotFound,
    /// The ids of several Runs start with the prefix that a request gave.
    RunAmbiguous,
    RunNameTaken,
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
    ServerDown,
    StateLost,
    PromptWithheld,
    LoginRequired,
    ScopeRequired,
    LoginFailed,
    ContentBlocked,
    KeyReused,
    /// A fleet's proxy sent a request with an idempotency key to this node without routing it by that key.
    KeyAwayFromHome,
    /// A fleet's proxy routed a request by its key to this node, which no longer has the keys that it had.
    HomeReinstalled,
    PolicyDenied,
    PolicyFailed,
    ApprovalRequired,
    ApprovalDenied,
    ApprovalNotFound,
    ApprovalClosed,
    MayNotApprove,
    RateLimited,
    QuotaExceeded,
    BudgetSpent,
    StateDiskFull,
    AuditUnavailable,
    AuditBroken,
    BadConfig,
    ImageNotFound,
    ImageInUse,
    BadImage,
    ImageTooLarge,
    RegistryDenied,
    RegistryUnavailable,
    BuildNotAllowed,
    /// A Dockerfile is malformed or uses something unsupported. The metadata has its `line`.
    BadDockerfile,
    /// An instruction of a Dockerfile failed. The metadata has its `line`.
    BuildStepFailed,
    RunPaused,
    SnapshotNotFound,
    SnapshotExists,
    SnapshotUnusable,
    /// A private network has no free address, or its owner may have no more networks.
    NetworkFull,
    /// The Run's agent comes from an earlier release, which lacks what the request needs.
    AgentTooOld,
    CodeContextNotFound,
    /// A Jupyter kernel could not be started, or could not be reached.
    KernelFailed,
    Internal,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), field: None, retry_after: None, metadata: Vec::new() }
    }

    /// Creates an error about one field of the request. The message starts with the field's name.
    pub fn for_field(reason: Reason, field: &str, problem: impl Display) -> Self {
        Self { field: Some(field.into()), ..Self::new(reason, format!("{field}: {problem}")) }
    }

    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::for_field(Reason::InvalidField, field, problem)
    }

    pub fn retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay), ..self }
    }

    /// Adds an item to `metadata`.
    pub fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.metadata.push((name, value.into()));
        self
    }

    pub fn state_disk_full() -> Self {
        let problem = "the disk with the daemon's state is full, so it cannot keep a record; \
                       destroy a Run or tell the operator, and try again";
        Self::new(Reason::StateDiskFull, problem).retry_after(Duration::from_secs(5))
    }
}

/// Converts an untyped error. A full disk becomes `StateDiskFull`, a wrapped [`Error`] is unwrapped, and
/// anything else becomes `Internal`, which is a fault of the host.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_out_of_space) {
            return Self::state_disk_full();
        }
        error.downcast().unwrap_or_else(|error| Self::new(Reason::Internal, format!("{error:#}")))
    }
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
