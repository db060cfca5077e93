//! Converts the daemon's [`Error`] to a gRPC status with `google.rpc` error details.

use std::collections::HashMap;

use sandboxd_proto::ERROR_DOMAIN;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MESSAGE_BYTES};
use sandboxd_model::units::format_size;
use sandboxd_model::{Error, Reason, variant_name};

/// The longest error message. A status is sent in headers, with its text escaped, and clients accept only 8
/// KiB of headers.
const MAX_TEXT_BYTES: usize = 900;

/// Why an RPC's handler failed.
pub enum RpcError {
    Daemon(Error),
    /// The request's own stream broke.
    Transport(Status),
}

impl From<Error> for RpcError {
    fn from(error: Error) -> Self {
        Self::Daemon(error)
    }
}

impl From<Status> for RpcError {
    fn from(status: Status) -> Self {
        Self::Transport(status)
    }
}

impl From<RpcError> for Status {
    fn from(error: RpcError) -> Self {
        match error {
            RpcError::Daemon(error) => to_status(error),
            RpcError::Transport(status) => status,
        }
    }
}

pub fn to_status(error: Error) -> Status {
    if error.reason == Reason::Internal {
        tracing::error!(%error, "an operation failed");
    }
    let message = &error.message[..error.message.floor_char_boundary(MAX_TEXT_BYTES)];
    let metadata = error.metadata.iter().map(|(name, value)| {
        (name.to_string(), value[..value.floor_char_boundary(MAX_TEXT_BYTES / 3)].into())
    });
    let mut details = ErrorDetails::new();
    details.set_error_info(variant_name(error.reason), ERROR_DOMAIN, HashMap::from_iter(metadata));
    if let Some(field) = &error.field {
        details.add_bad_request_violation(field, message);
    }
    if error.retry_after.is_some() {
        details.set_retry_info(error.retry_after);
    }
    Status::with_error_details(code(error.reason), message, details)
}

fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidField | MessageTooLarge | UnknownUser | BadPath | BadArchive | InvalidArguments => {
            Code::InvalidArgument
        }
        UnknownCaller => Code::Unauthenticated,
        AboveProfileMax | RootForbidden | FilePermissionDenied => Code::PermissionDenied,
        AdminOnly | RunSealed | ServerNotAllowed | ToolWithheld => Code::PermissionDenied,
        ProfileNotAllowed | PromptWithheld | ContentBlocked => Code::PermissionDenied,
        ServerFailed | InstallFailed | StateLost => Code::FailedPrecondition,
        LoginRequired | ScopeRequired | LoginFailed => Code::FailedPrecondition,
        RunNotFound | CallNotFound | FileNotFound | SessionNotFound | ToolNotFound => Code::NotFound,
        FileExists | RunNameTaken => Code::AlreadyExists,
        HostFull | RunBusy | ServerBusy | DiskFull => Code::ResourceExhausted,
        BackendUnavailable | SecretUnavailable | PortTaken | RunEnded | CallEnded | StdinClosed
        | NoTerminal | PortClosed => Code::FailedPrecondition,
        IsADirectory | NotADirectory | NotARegularFile | DirectoryNotEmpty => Code::FailedPrecondition,
        KeyReused | RunAmbiguous => Code::InvalidArgument,
        KeyAwayFromHome => Code::FailedPrecondition,
        PolicyDenied | PolicyFailed | ApprovalDenied | MayNotApprove => Code::PermissionDenied,
        ApprovalRequired | ApprovalClosed | BadConfig => Code::FailedPrecondition,
        ApprovalNotFound => Code::NotFound,
        RateLimited | QuotaExceeded | BudgetSpent | StateDiskFull => Code::ResourceExhausted,
        ImageNotFound | SnapshotNotFound => Code::NotFound,
        SnapshotExists => Code::AlreadyExists,
        RunPaused | SnapshotUnusable => Code::FailedPrecondition,
        BadImage | BadDockerfile => Code::InvalidArgument,
        BuildNotAllowed => Code::PermissionDenied,
        BuildStepFailed => Code::FailedPrecondition,
        ImageInUse | ImageTooLarge => Code::FailedPrecondition,
        RegistryDenied => Code::PermissionDenied,
        RegistryUnavailable => Code::Unavailable,
        AuditBroken => Code::DataLoss,
        NetworkFull => Code::ResourceExhausted,
        AgentTooOld | KernelFailed => Code::FailedPrecondition,
        CodeContextNotFound => Code::NotFound,
        BadOffset => Code::OutOfRange,
        UploadIncomplete => Code::Aborted,
        Draining | RunUnresponsive | ServerDown | AuditUnavailable | HomeReinstalled => Code::Unavailable,
        Internal => Code::Internal,
    }
}

/// If `response` is tonic's error for an oversized message, returns the error to send instead. tonic rejects
/// such a message before any handler sees it, and its error has no reason and does not say what to do.
pub fn oversized_message_error(response: &http::Response<tonic::body::Body>) -> Option<Error> {
    let status = response.extensions().get::<Status>()?;
    if status.code() != Code::OutOfRange || !status.details().is_empty() {
        return None;
    }
    let [limit, for_tools] = [MESSAGE_BYTES, MCP_MESSAGE_BYTES].map(|bytes| format_size(bytes as u64));
    let message = format!(
        "a message is over the limit of {limit} ({for_tools} for a tool call); send large data in parts, by WriteFile or WriteStdin"
    );
    Some(Error::new(Reason::MessageTooLarge, message))
}
