"""The exceptions of the SDK.

There is one class for each gRPC code that the daemon uses, and a subclass for each reason that callers often
handle.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandboxd._results import Result


class Error(Exception):
    """The base class of the SDK's errors. A command that fails gives a `Result`, and does not raise."""

    reason: str = ""
    """The daemon's stable name for the error, such as "RUN_PAUSED". It is empty if the daemon gave none."""
    field: str = ""
    """The field of the request that caused the error, if there is one."""
    retry_after: float | None = None
    """How many seconds to wait before trying again, or None if waiting is not expected to help."""
    metadata: Mapping[str, str] = {}
    """Further details from the daemon, which depend on `reason`."""


class InvalidArgument(Error):
    """The request is invalid, whatever the state of the daemon."""


class KeyReused(InvalidArgument):
    """The idempotency key has already been used for a different request."""


class Unauthenticated(Error):
    """The daemon accepts neither the caller's token nor the caller's certificate."""


class PermissionDenied(Error):
    """The profile, the policy or a file's permissions forbid the request."""


class ContentBlocked(PermissionDenied):
    """A content filter has blocked the arguments of a tool call, or the server's answer."""


class NotFound(Error):
    """The object that the request names does not exist, or belongs to another caller."""


class RunNotFound(NotFound):
    """The Run has been destroyed, or never existed."""


class AlreadyExists(Error):
    """An object with that name already exists."""


class ResourceExhausted(Error):
    """A cap, a rate limit, a quota or a budget has been reached. See `retry_after`."""


class HostFull(ResourceExhausted):
    """The host has no capacity for another Run at the moment."""


class FailedPrecondition(Error):
    """The request cannot be carried out in the current state, for example because the Run is paused."""


class RunEnded(FailedPrecondition):
    """The Run has expired, or is lost."""


class ApprovalRequired(FailedPrecondition):
    """The policy requires a person to approve the request. Send it again once it has been approved."""

    @property
    def approval_id(self) -> str:
        """The id of the approval, as `sandboxd approvals ls` shows it."""
        return self.metadata["approval_id"]


class LoginRequired(FailedPrecondition):
    """A remote MCP server needs a login, which `sandboxd mcp login` makes."""


class ScopeRequired(LoginRequired):
    """A remote MCP server needs more scopes than the login has. Another login grants them."""


class BuildError(Error):
    """The base class of the errors that a Dockerfile causes."""

    @property
    def line(self) -> int | None:
        """The line of the Dockerfile that caused the error, or None if no single line did."""
        return int(self.metadata["line"]) if "line" in self.metadata else None


class BadDockerfile(BuildError, InvalidArgument):
    """The Dockerfile is malformed, or uses something that sandboxd does not support."""


class BaseImageNotFound(BuildError, NotFound):
    """An image that a Dockerfile names does not exist."""


class BuildDenied(BuildError, PermissionDenied):
    """The profile, the policy or a registry refuses a base image or a step."""


class BuildFailed(BuildError, FailedPrecondition):
    """A step of a build has failed."""

    output: str = ""
    """The step's stdout and stderr. If they exceed 1 MiB, a line in the middle says how much is left out."""


class Unavailable(Error):
    """The daemon, or a service that the daemon needs, is not available."""


class ConnectionLost(Unavailable, ConnectionError):
    """The daemon could not be reached. It is unknown whether the request was carried out."""


class FileNotFound(NotFound, FileNotFoundError):
    """The path does not exist in the Run."""


class FileExists(AlreadyExists, FileExistsError):
    """The path already exists in the Run."""


class FilePermissionDenied(PermissionDenied, PermissionError):
    """The user in the Run is not allowed to access the path."""


class IsADirectory(FailedPrecondition, IsADirectoryError):
    """The path in the Run is a directory, but the request needs a file."""


class NotADirectory(FailedPrecondition, NotADirectoryError):
    """The path in the Run, or one of its parents, is not a directory."""


class TooLarge(Error):
    """A file or a folder exceeds the `max_bytes` or `max_entries` with which it was read."""


class BadArchive(Error):
    """A downloaded folder cannot be unpacked safely."""


class OutputLost(Error):
    """Some output was discarded before it was read. Iterate again to continue after the gap."""

    stream: str
    """The stream that has the gap, which is stdout or stderr."""
    missing_bytes: int
    """The length of the gap."""


class CallFailed(Error):
    """The command did not exit with 0. `Result.check` raises this error."""

    result: "Result"
