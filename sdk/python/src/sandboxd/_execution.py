"""The types that describe what `Run.run_code` produced. Everything in them comes from the Run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class CodeResult:
    """A value that the code displayed, or the value of its last expression.

    A property is None if the kernel could not show the value in that format.
    """

    formats: Mapping[str, bytes] = field(repr=False)
    """The value's bytes by media type, such as "image/svg+xml"."""
    is_main: bool
    """Whether this is the value of the last expression."""

    @property
    def text(self) -> str | None:
        """The value as plain text."""
        return self._decode("text/plain")

    @property
    def html(self) -> str | None:
        """The value as HTML, which may contain scripts."""
        return self._decode("text/html")

    @property
    def png(self) -> bytes | None:
        """The content of a PNG file, such as a chart."""
        return self.formats.get("image/png")

    @property
    def table(self) -> list[dict[str, Any]] | None:
        """The rows of a pandas table, each as a dict from column names to values."""
        try:
            table = json.loads(self.formats["application/vnd.dataresource+json"])
        except (KeyError, ValueError, RecursionError):
            return None
        match table:
            case {"data": list(rows)} if all(isinstance(row, dict) for row in rows):
                return rows
        return None

    def __repr__(self) -> str:
        return f"CodeResult(text={self.text!r}, formats={sorted(self.formats)}, is_main={self.is_main})"

    def _decode(self, media_type: str) -> str | None:
        data = self.formats.get(media_type)
        return None if data is None else data.decode(errors="replace")


@dataclass(frozen=True)
class CodeError:
    """The exception that ended the code."""

    name: str
    """The exception's type, such as "ZeroDivisionError"."""
    value: str
    """The exception's message."""
    traceback: str


@dataclass(frozen=True)
class Execution:
    """What one piece of code printed and displayed, and how it ended."""

    stdout: str
    stderr: str
    results: list[CodeResult]
    error: CodeError | None
    timed_out: bool
    state_lost: bool
    """Whether the kernel has died or was killed. The context's next code starts without variables."""
    hint: str
    """What a model should know about the execution, such as a denied host. It may be empty."""
    execution_count: int
    """How many times the kernel has run code, including this time."""
    truncated: bool
    """Whether output or results were left out because of `max_output`."""

    @property
    def text(self) -> str | None:
        """The value of the last expression as plain text, or None if there is no such value."""
        return next((result.text for result in self.results if result.is_main), None)

    @property
    def ok(self) -> bool:
        """Whether the code ran to its end without an exception."""
        return not (self.error or self.timed_out or self.state_lost)
