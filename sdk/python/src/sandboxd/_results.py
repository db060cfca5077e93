"""The types that describe a command's output and how the command ended."""

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from sandboxd import errors, v1

Stream = Literal["stdout", "stderr"]


class Ending(enum.StrEnum):
    """How a command ended."""

    EXITED = "exited"
    SIGNALED = "signaled"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    CANCELED = "canceled"
    FAILED_TO_START = "failed_to_start"
    LOST = "lost"
    """The outcome is unknown. An ending that this version of the SDK does not know is also reported as this.
    """


ENDINGS = {v1.Ending.Value(f"ENDING_{ending.name}"): ending for ending in Ending}


@dataclass(frozen=True)
class Chunk:
    """A piece of stdout or stderr. It may end in the middle of a line or of a character."""

    stream: Stream
    offset: int
    """The position of `data` in its stream, in bytes."""
    data: bytes


class Output(bytes):
    """The bytes of stdout or stderr. This is a subclass of `bytes` that also knows whether any are missing.

    The value is `head + tail`. If `missing_bytes` is not zero, that many bytes are missing between the two.
    """

    __match_args__ = ("head", "missing_bytes", "tail")
    _head_length: int
    _missing_bytes: int

    def __new__(cls, head: bytes, missing_bytes: int = 0, tail: bytes = b"") -> Self:
        output = super().__new__(cls, head + tail)
        output._head_length, output._missing_bytes = len(head), missing_bytes
        return output

    @property
    def head(self) -> bytes:
        """The bytes before the gap, or the whole stream if nothing is missing."""
        return self[: self._head_length]

    @property
    def missing_bytes(self) -> int:
        """The number of bytes that are missing between `head` and `tail`."""
        return self._missing_bytes

    @property
    def tail(self) -> bytes:
        """The bytes after the gap. It is empty if nothing is missing."""
        return self[self._head_length :]

    @property
    def data(self) -> bytes:
        """The same value as a plain `bytes` object."""
        return bytes(self)

    @property
    def text(self) -> str:
        """The stream decoded as UTF-8. If bytes are missing, a line in their place says how many."""
        gap = f"\n[{self.missing_bytes} bytes are left out]\n" if self.missing_bytes else ""
        return (self.head + gap.encode() + self.tail).decode(errors="replace")


class OutputCollector:
    """Collects a stream into an `Output`. If it is longer than `limit`, only its head and tail are kept."""

    def __init__(self, limit: int) -> None:
        self._head_limit, self._tail_limit = limit // 2, limit - limit // 2
        self._head, self._tail, self._missing = bytearray(), bytearray(), 0

    def add(self, data: bytes) -> None:
        room = 0 if self._missing else self._head_limit - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_limit) > 0:
            del self._tail[:excess]
            self._missing += excess

    def skip(self, count: int) -> None:
        """Records a gap of `count` bytes. The tail so far is dropped, because an `Output` has one gap."""
        if count:
            self._missing += len(self._tail) + count
            self._tail.clear()

    def finish(self) -> Output:
        if self._missing:
            return Output(bytes(self._head), self._missing, bytes(self._tail))
        return Output(bytes(self._head + self._tail))


@dataclass(frozen=True)
class Result:
    """How a command ended, and what it wrote."""

    call: v1.Call
    """The daemon's full record of the call. Its `result` includes the usage and the denied connections."""
    raw_stdout: Output = field(repr=False)
    """Stdout as bytes. If the stream was cut, this is its head followed directly by its tail."""
    raw_stderr: Output = field(repr=False)
    """Stderr as bytes, cut in the same way as `raw_stdout`."""
    replayed: bool
    """Whether an earlier request with your own `key` started the command."""

    @cached_property
    def stdout(self) -> str:
        """Stdout decoded as UTF-8. If bytes are missing, a line in their place says how many."""
        return self.raw_stdout.text

    @cached_property
    def stderr(self) -> str:
        """Stderr decoded as UTF-8. If bytes are missing, a line in their place says how many."""
        return self.raw_stderr.text

    @property
    def truncated(self) -> bool:
        """Whether any part of stdout or stderr is missing."""
        result = self.call.result
        lost_with_run = result.truncated and not (result.stdout_bytes or result.stderr_bytes)
        return lost_with_run or bool(self.raw_stdout.missing_bytes or self.raw_stderr.missing_bytes)

    @property
    def ending(self) -> Ending:
        """How the command ended."""
        return ENDINGS.get(self.call.result.ending, Ending.LOST)

    @property
    def exit_code(self) -> int | None:
        """The command's exit code, or None if it ended in another way, such as by a signal or a timeout."""
        return self.call.result.exit_code if self.ending is Ending.EXITED else None

    @property
    def ok(self) -> bool:
        """Whether the command exited with 0."""
        return self.exit_code == 0

    @property
    def message(self) -> str:
        """One sentence to show to a model, which says what happened and what the model can do next."""
        return self.call.result.message

    @property
    def remark(self) -> str:
        """The same text as `message` if it says more than the exit code does, and otherwise empty."""
        result = self.call.result
        is_plain_failure = self.ending is Ending.EXITED and not result.denials
        is_ordinary_exit = not result.hint and (self.ok or is_plain_failure)
        return "" if is_ordinary_exit else self.message

    @property
    def status(self) -> int:
        """The status with which `sandboxd exec` would exit. Unlike `exit_code`, every ending has one."""
        result = self.call.result
        match self.ending:
            case Ending.EXITED:
                return result.exit_code
            case Ending.SIGNALED | Ending.CANCELED:
                return 128 + (result.signal or 9)
            case Ending.OUT_OF_MEMORY:
                return 137
            case Ending.TIMED_OUT:
                return 124
            case Ending.FAILED_TO_START:
                return 127 if result.start_failure == v1.START_FAILURE_NOT_FOUND else 126
            case Ending.LOST:
                return 125

    def check(self) -> Self:
        """Returns this result if the command exited with 0, and otherwise raises `CallFailed`."""
        if self.ok:
            return self
        # Stderr is escaped, so that a Run cannot send control codes to the terminal that shows the traceback.
        stderr_note = f" Its stderr ends: {self.stderr[-500:]!r}" if self.stderr else ""
        error = errors.CallFailed(self.message + stderr_note)
        error.result = self
        raise error
