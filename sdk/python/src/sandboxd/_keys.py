"""Helpers for an agent harness: idempotency keys for its tool calls, and step names for the audit log."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current_step: ContextVar[str] = ContextVar("sandboxd_step", default="")


def stable_key(run_id: str, step: str | int, tool_call_id: str) -> str:
    """Returns an idempotency key that depends only on the arguments.

    A harness that has crashed can derive the same key again and pass it as `key`. It then gets the result of
    the first execution, and the command does not run twice.
    """
    # Do not change this encoding, because daemons have stored keys that were derived with it.
    parts = json.dumps([run_id, str(step), tool_call_id], separators=(",", ":"))
    return "step-" + hashlib.sha256(parts.encode()).hexdigest()


@contextmanager
def step(name: str | int) -> Iterator[None]:
    """Labels the requests that are made in the `with` block with a step name, which the audit log records."""
    text = str(name)
    if not (text.isascii() and text.isprintable()):
        raise ValueError(f"the step {text!r} cannot be sent in a header; use printable ASCII")
    token = current_step.set(text)
    try:
        yield
    finally:
        current_step.reset(token)
