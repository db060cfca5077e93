"""Converts a gRPC status to the matching exception from `sandboxd.errors`."""

import grpc
from google.rpc import error_details_pb2, status_pb2

from sandboxd import errors

BY_CODE: dict[grpc.StatusCode, type[errors.Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidArgument,
    grpc.StatusCode.OUT_OF_RANGE: errors.InvalidArgument,
    grpc.StatusCode.UNAUTHENTICATED: errors.Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: errors.PermissionDenied,
    grpc.StatusCode.NOT_FOUND: errors.NotFound,
    grpc.StatusCode.ALREADY_EXISTS: errors.AlreadyExists,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhausted,
    grpc.StatusCode.FAILED_PRECONDITION: errors.FailedPrecondition,
    grpc.StatusCode.UNAVAILABLE: errors.Unavailable,
}
BY_REASON: dict[str, type[errors.Error]] = {
    "KEY_REUSED": errors.KeyReused,
    "RUN_NOT_FOUND": errors.RunNotFound,
    "HOST_FULL": errors.HostFull,
    "RUN_ENDED": errors.RunEnded,
    "APPROVAL_REQUIRED": errors.ApprovalRequired,
    "LOGIN_REQUIRED": errors.LoginRequired,
    "SCOPE_REQUIRED": errors.ScopeRequired,
    "CONTENT_BLOCKED": errors.ContentBlocked,
    "BAD_DOCKERFILE": errors.BadDockerfile,
    "BUILD_STEP_FAILED": errors.BuildFailed,
    "FILE_NOT_FOUND": errors.FileNotFound,
    "FILE_EXISTS": errors.FileExists,
    "FILE_PERMISSION_DENIED": errors.FilePermissionDenied,
    "IS_A_DIRECTORY": errors.IsADirectory,
    "NOT_A_DIRECTORY": errors.NotADirectory,
}
# The classes that replace the general ones if an error names a line of a Dockerfile.
WITH_LINE: dict[type[errors.Error], type[errors.Error]] = {
    errors.InvalidArgument: errors.BadDockerfile,
    errors.NotFound: errors.BaseImageNotFound,
    errors.PermissionDenied: errors.BuildDenied,
}
# The response header in which a fleet's proxy lists its nodes. An error has it in its `metadata`.
NODES_HEADER = "sandboxd-nodes"
# The codes that gRPC reports for a closed connection or a reset stream.
CONNECTION_FAILURE_CODES = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
}


def to_error(failure: grpc.aio.AioRpcError) -> errors.Error:
    """Returns the exception for a failed request, with the details that the daemon attached to it."""
    trailers = failure.trailing_metadata() or grpc.aio.Metadata()
    packed = trailers.get("grpc-status-details-bin")
    info, request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    retry = error_details_pb2.RetryInfo()
    for detail in status_pb2.Status.FromString(packed).details if isinstance(packed, bytes) else []:
        for known in (info, request, retry):
            detail.Unpack(known)
    if not info.reason and failure.code() in CONNECTION_FAILURE_CODES:
        return errors.ConnectionLost(f"the connection to the daemon failed: {failure.details()}")
    if "interrupted" in info.metadata:
        # The credentials stopped being valid during the request. Treating that as a lost connection causes a
        # retry, which reads the token file again.
        return errors.ConnectionLost(failure.details())
    kind = BY_REASON.get(info.reason, BY_CODE.get(failure.code(), errors.Error))
    error = (WITH_LINE.get(kind, kind) if "line" in info.metadata else kind)(failure.details())
    error.reason, error.metadata = info.reason, dict(info.metadata)
    if isinstance(nodes := trailers.get(NODES_HEADER), str):
        error.metadata[NODES_HEADER] = nodes
    error.field = next((violation.field for violation in request.field_violations), "")
    if retry.HasField("retry_delay"):
        error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    return error
