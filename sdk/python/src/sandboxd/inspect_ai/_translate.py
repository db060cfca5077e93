"""Translates the SDK's results and errors to those that Inspect expects.

Inspect shows only a few exception types to the model. Any other exception ends the sample.
"""

import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from sandboxd import Ending, Result, errors, v1
from sandboxd._compose.retry import despite_rate_limit

T = TypeVar("T")

# The refusals that a model can cause. Each maps to the errno of the closest exception type that Inspect shows
# to a model; `OSError` selects its subclass from the errno.
ERRNOS = {
    "FILE_NOT_FOUND": errno.ENOENT,
    "NOT_A_DIRECTORY": errno.ENOENT,
    "BAD_PATH": errno.ENOENT,
    "IS_A_DIRECTORY": errno.EISDIR,
    "FILE_PERMISSION_DENIED": errno.EACCES,
    "NOT_A_REGULAR_FILE": errno.EPERM,
    "DISK_FULL": errno.EPERM,
    "POLICY_DENIED": errno.EPERM,
    "APPROVAL_REQUIRED": errno.EPERM,
    "APPROVAL_DENIED": errno.EPERM,
}
UNAVAILABLE_ERRORS = (errors.RunNotFound, errors.RunEnded, errors.Unavailable, errors.ResourceExhausted)


def to_exec_result(result: Result, user: str | None) -> ExecResult[str]:
    """Converts a result, or raises the exception that Inspect expects for the way the command ended."""
    failure = result.call.result.start_failure
    if result.ending is Ending.TIMED_OUT:
        raise SandboxTimeoutError(result.message, result.stdout + result.stderr, reason="command")
    if result.ending is Ending.LOST:
        raise SandboxUnavailableError(result.message)
    if failure == v1.START_FAILURE_NOT_EXECUTABLE:
        raise PermissionError(result.message)
    if user and failure in (v1.START_FAILURE_ROOT_FORBIDDEN, v1.START_FAILURE_UNKNOWN_USER):
        raise SandboxUserUnsupportedError(f"{user}: {result.message}")
    stderr = f"{result.stderr}sandboxd: {result.remark}\n" if result.remark else result.stderr
    return ExecResult(result.ok, result.status, result.stdout, stderr)


async def call_with_translated_errors(
    request: Callable[[], Awaitable[T]], user: str | None, file: str | None = None
) -> T:
    """Calls `request`, and translates its errors."""
    try:
        return await despite_rate_limit(request)
    except errors.Error as error:
        if translated := _translate_error(error, user, file):
            raise translated from error
        raise


def _translate_error(error: errors.Error, user: str | None, file: str | None) -> Exception | None:
    if isinstance(error, errors.TooLarge):
        return OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
    if error.reason in ("UNKNOWN_USER", "ROOT_FORBIDDEN"):
        return (SandboxUserUnsupportedError if user else SandboxUnavailableError)(str(error))
    if error.reason in ERRNOS:
        return OSError(ERRNOS[error.reason], str(error), file)
    if error.field == "location.path":
        return FileNotFoundError(errno.ENOENT, str(error), file)
    return SandboxUnavailableError(str(error)) if isinstance(error, UNAVAILABLE_ERRORS) else None
