"""One class for each gRPC code that the daemon uses, and one for each reason that callers often handle."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandboxd._results import Result


class Error(Exception):
    """Every error of this package. How a command ended is a `Result`, and not one of these."""

    reason: str = ""
    """The daemon's stable name for it, such as "RUN_PAUSED". Empty if it does not come from the daemon."""
    field: str = ""
    """The field of the request that is at fault, if one is."""
    retry_after: float | None = None
    """Seconds, if waiting may help."""
    metadata: Mapping[str, str] = {}


class InvalidArgument(Error):
    """The request is wrong in itself."""


class KeyReused(InvalidArgument):
    """The idempotency key belongs to a different request."""


class Unauthenticated(Error):
    """The daemon takes neither the token nor the certificate."""


class PermissionDenied(Error):
    """The profile, the policy or a file's mode forbids it."""


class NotFound(Error):
    """There is no such thing, or it is another caller's."""


class RunNotFound(NotFound):
    """It was destroyed, or never existed."""


class AlreadyExists(Error):
    """The name is taken."""


class ResourceExhausted(Error):
    """A cap, a rate, a quota or a budget has been reached. See `retry_after`."""


class HostFull(ResourceExhausted):
    """There is no room for another Run now."""


class FailedPrecondition(Error):
    """It cannot be done as things stand."""


class RunEnded(FailedPrecondition):
    """The Run has expired, or is lost."""


class ApprovalRequired(FailedPrecondition):
    """The policy holds the request for a person. Send it again once it is approved."""

    @property
    def approval_id(self) -> str:
        return self.metadata["approval_id"]


class Unavailable(Error):
    """The daemon, or something that it needs, does not answer."""


class ConnectionLost(Unavailable, ConnectionError):
    """The daemon stayed out of reach. Whether it carried out the request is unknown."""


class FileNotFound(NotFound, FileNotFoundError):
    """In the Run."""


class FileExists(AlreadyExists, FileExistsError):
    """In the Run."""


class FilePermissionDenied(PermissionDenied, PermissionError):
    """In the Run."""


class IsADirectory(FailedPrecondition, IsADirectoryError):
    """In the Run."""


class NotADirectory(FailedPrecondition, NotADirectoryError):
    """In the Run."""


class TooLarge(Error):
    """A file or a folder is larger than the `max_bytes` that it was read with."""


class BadArchive(Error):
    """A downloaded folder cannot be unpacked safely."""


class OutputLost(Error):
    """Some output was not kept until this reader came for it. Iterate again to go on after the gap."""

    stream: str
    missing_bytes: int


class CallFailed(Error):
    """From `Result.check`."""

    result: "Result"
