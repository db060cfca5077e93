"""Names for the pieces of a harness's work."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current_step: ContextVar[str] = ContextVar("sandboxd_step", default="")


def stable_key(run_id: str, step: str | int, tool_call_id: str) -> str:
    """An idempotency key that a harness derives again after its own crash, to get the first result."""
    # Stored keys depend on these bytes.
    parts = json.dumps([run_id, str(step), tool_call_id], separators=(",", ":"))
    return "step-" + hashlib.sha256(parts.encode()).hexdigest()


@contextmanager
def step(name: str | int) -> Iterator[None]:
    """Names the step of the requests that are made within it, for the audit log."""
    text = str(name)
    if not (text.isascii() and text.isprintable()):
        raise ValueError(f"the step {text!r} cannot be sent in a header; use printable ASCII")
    outer = current_step.set(text)
    try:
        yield
    finally:
        current_step.reset(outer)
