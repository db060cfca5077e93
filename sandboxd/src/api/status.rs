//! Converts the daemon's [`Error`] to a gRPC status with `google.rpc` error details.

use std::collections::HashMap;

use sandboxd_proto::ERROR_DOMAIN;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::model::limits::{MCP_MESSAGE_BYTES, MESSAGE_BYTES};
use crate::model::units::format_size;
use crate::model::{Error, Reason, variant_name};

/// The longest error message. A status is sent in headers, with its text escaped, and clients accept only 8
/// KiB of headers.
const MAX_TEXT_BYTES: usize = 900;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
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
        ProfileNotAllowed | PromptWithheld => Code::PermissionDenied,
        ServerFailed | InstallFailed | StateLost => Code::FailedPrecondition,
        RunNotFound | CallNotFound | FileNotFound | SessionNotFound | ToolNotFound => Code::NotFound,
        FileExists => Code::AlreadyExists,
        HostFull | RunBusy | ServerBusy | DiskFull => Code::ResourceExhausted,
        BackendUnavailable | SecretUnavailable | PortTaken | RunEnded | CallEnded | StdinClosed
        | NoTerminal | PortClosed => Code::FailedPrecondition,
        IsADirectory | NotADirectory | NotARegularFile | DirectoryNotEmpty => Code::FailedPrecondition,
        KeyReused => Code::InvalidArgument,
        KeyAwayFromHome => Code::FailedPrecondition,
        PolicyDenied | PolicyFailed | ApprovalDenied | MayNotApprove => Code::PermissionDenied,
        ApprovalRequired | ApprovalClosed | BadConfig => Code::FailedPrecondition,
        ApprovalNotFound => Code::NotFound,
        RateLimited | QuotaExceeded | BudgetSpent | StateDiskFull => Code::ResourceExhausted,
        ImageNotFound | SnapshotNotFound => Code::NotFound,
        SnapshotExists => Code::AlreadyExists,
        RunPaused | SnapshotUnusable => Code::FailedPrecondition,
        BadImage => Code::InvalidArgument,
        ImageInUse | ImageTooLarge => Code::FailedPrecondition,
        RegistryDenied => Code::PermissionDenied,
        RegistryUnavailable => Code::Unavailable,
        AuditBroken => Code::DataLoss,
        BadOffset => Code::OutOfRange,
        UploadIncomplete => Code::Aborted,
        Draining | RunUnresponsive | ServerDown | AuditUnavailable => Code::Unavailable,
        Internal => Code::Internal,
    }
}

/// Replaces tonic's error for an oversized message with one of ours. tonic rejects such a message before any
/// service sees it, and its error has no reason and does not say what to do.
pub fn explain_oversized_message(
    response: http::Response<tonic::body::Body>,
) -> http::Response<tonic::body::Body> {
    let is_oversized = |status: Status| status.code() == Code::OutOfRange && status.details().is_empty();
    if !Status::from_header_map(response.headers()).is_some_and(is_oversized) {
        return response;
    }
    let [limit, for_tools] = [MESSAGE_BYTES, MCP_MESSAGE_BYTES].map(|bytes| format_size(bytes as u64));
    let message = format!(
        "a message is over the limit of {limit} ({for_tools} for a tool call); send large data in parts, by WriteFile or WriteStdin"
    );
    Status::from(Error::new(Reason::MessageTooLarge, message)).into_http()
}
