"""Runs once in each new Python kernel. It adds the formats for tables and JSON, and captures the output of
child processes."""

from __future__ import annotations

import _thread
import codecs
import json
import os
import select
import sys
import threading
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import BaseFormatter

TABLE_TYPE = "application/vnd.dataresource+json"
# A table or a list with more items than this could not fit in a result, so converting it would waste memory.
MAX_ITEMS = 1 << 20

saved_variables: dict[str, str | None] = {}


def set_variables(env: dict[str, str]) -> None:
    saved_variables.update({name: os.environ.get(name) for name in env})
    os.environ.update(env)


def restore_variables() -> None:
    while saved_variables:
        name, value = saved_variables.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class TableFormatter(BaseFormatter):
    """Gives all of a DataFrame's rows. The format that pandas itself offers has only the first few."""

    def __call__(self, value: Any) -> object:
        pandas = sys.modules.get("pandas")
        if not pandas or not isinstance(value, pandas.DataFrame) or value.size > MAX_ITEMS:
            return None
        try:
            return json.loads(value.to_json(orient="table", double_precision=15, default_handler=str))
        except Exception:  # The format cannot hold every table, such as one with nested columns.
            return None


def as_json(value: Any) -> object:
    if hasattr(value, "_repr_json_"):
        return value._repr_json_()
    try:
        return json.loads(json.dumps(value, allow_nan=False)) if len(value) <= MAX_ITEMS else None
    except (TypeError, ValueError, RecursionError):
        return None


class Capture:
    """Copies what is written to a file descriptor into one of the kernel's streams.

    ipykernel does that only in a thread, so the last output of a child process can miss the end of its
    execution. This class also copies at that end, and before each of the kernel's own writes.
    """

    def __init__(self, descriptor: int, stream: Any) -> None:
        self.reader, writer = os.pipe()
        os.dup2(writer, descriptor)
        os.close(writer)
        os.set_blocking(self.reader, False)
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.lock, self.pid = threading.RLock(), os.getpid()
        self.write_to_stream = stream.write
        stream.write, stream.fileno = self.write, lambda: descriptor
        # ipykernel ties a `threading.Thread` to the execution that started it, and buffers its output
        # separately. That output could then appear after what the current execution printed later.
        _thread.start_new_thread(self.copy_forever, ())

    def write(self, text: str) -> object:
        self.copy()
        return self.write_to_stream(text)

    def copy(self) -> bool:
        """Copies what the pipe holds. Returns False once it has no writer."""
        # A forked child has no copying thread, and may have inherited the lock in a locked state.
        if os.getpid() != self.pid:
            return True
        with self.lock:
            try:
                data = os.read(self.reader, 1 << 20)
            except BlockingIOError:
                return True
            if data:
                self.write_to_stream(self.decoder.decode(data))
            return bool(data)

    def copy_forever(self) -> None:
        while self.copy():
            select.select([self.reader], [], [])


def install() -> None:
    shell = get_ipython()
    formatters = shell.display_formatter.formatters
    formatters[TABLE_TYPE] = TableFormatter(parent=shell.display_formatter)
    for kind in (dict, list):
        formatters["application/json"].for_type(kind, as_json)
    for capture in (Capture(1, sys.stdout), Capture(2, sys.stderr)):
        shell.events.register("post_execute", capture.copy)


install()
