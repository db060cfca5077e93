"""Runs code on a Run's Jupyter kernels for `AsyncRun.run_code`, and manages those kernels."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from sandboxd import errors, v1
from sandboxd._aio.call import DEFAULT_MAX_OUTPUT
from sandboxd._aio.connection import Connection
from sandboxd._arguments import RunPath, optional, to_run_path, to_size, to_text
from sandboxd._execution import CodeError, CodeResult, Execution
from sandboxd._options import CodeOptions
from sandboxd._requests import to_code_request, to_context_id
from sandboxd._results import OutputCollector

T = TypeVar("T")


class AsyncCodeContexts:
    """The contexts of a Run, available as `Run.code_contexts`.

    A context is one Jupyter kernel, with its own variables. A method takes a context or its id.
    """

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._connection, self._run_id = connection, run_id

    async def create(self, *, language: str | None = None, workdir: RunPath | None = None) -> v1.CodeContext:
        """Starts a kernel, which `run_code(code, context=...)` can use. The default language is Python."""
        request = v1.CreateCodeContextRequest(
            run_id=self._run_id,
            language=optional(to_text, "language", language) or "",
            workdir=optional(to_run_path, "workdir", workdir) or "",
        )
        method = self._connection.stubs.code.CreateCodeContext
        return (await self._connection.send_once(method, request)).context

    async def list(self) -> list[v1.CodeContext]:
        """Lists the contexts, oldest first. A default context appears once code has run in it."""
        request = v1.ListCodeContextsRequest(run_id=self._run_id)
        return [
            *(await self._connection.send(self._connection.stubs.code.ListCodeContexts, request)).contexts
        ]

    async def restart(self, context: v1.CodeContext | str) -> None:
        """Replaces a context's kernel with a new one, which has no variables."""
        request = v1.RestartCodeContextRequest(
            run_id=self._run_id, context_id=to_context_id("context", context)
        )
        await self._connection.send_once(self._connection.stubs.code.RestartCodeContext, request)

    async def delete(self, context: v1.CodeContext | str) -> None:
        """Kills a context's kernel, and the processes that it started."""
        request = v1.DeleteCodeContextRequest(
            run_id=self._run_id, context_id=to_context_id("context", context)
        )
        await self._connection.send_once(self._connection.stubs.code.DeleteCodeContext, request)


async def run_code(connection: Connection, run_id: str, code: str, options: CodeOptions) -> Execution:
    """Sends the code once, because it has no idempotency key. Closing the stream interrupts the code."""
    request = to_code_request(run_id, code, options)
    limit = optional(to_size, "max_output", options.get("max_output"))
    collector = _Collector(DEFAULT_MAX_OUTPUT if limit is None else limit, options)
    stream = await connection.open_stream(connection.stubs.code.RunCode, request)
    try:
        while (response := await connection.read_stream(stream)) is not None:
            if response.HasField("finished"):
                return collector.finish(response.finished)
            await collector.add(response)
    finally:
        stream.cancel()
    raise errors.ConnectionLost("the daemon did not say how the code ended")


class _Collector:
    """Passes each event to its callback, and keeps up to `limit` bytes each of stdout, stderr and results."""

    def __init__(self, limit: int, options: CodeOptions) -> None:
        self._options = options
        self._stdout, self._stderr = OutputCollector(limit), OutputCollector(limit)
        self._results: list[CodeResult] = []
        self._room_for_results, self._has_dropped_result = limit, False
        self._error: CodeError | None = None

    async def add(self, response: v1.RunCodeResponse) -> None:
        match response.WhichOneof("event"):
            case "stdout":
                self._stdout.add(response.stdout.encode())
                await _notify(self._options.get("on_stdout"), response.stdout)
            case "stderr":
                self._stderr.add(response.stderr.encode())
                await _notify(self._options.get("on_stderr"), response.stderr)
            case "result":
                result = CodeResult(dict(response.result.formats), response.result.is_main)
                if (size := response.ByteSize()) <= self._room_for_results:
                    self._room_for_results -= size
                    self._results.append(result)
                else:
                    self._has_dropped_result = True
                await _notify(self._options.get("on_result"), result)
            case "error":
                self._error = CodeError(response.error.name, response.error.value, response.error.traceback)

    def finish(self, finished: v1.CodeFinished) -> Execution:
        stdout, stderr = self._stdout.finish(), self._stderr.finish()
        return Execution(
            stdout=stdout.text,
            stderr=stderr.text,
            results=self._results,
            error=self._error,
            timed_out=finished.timed_out,
            state_lost=finished.state_lost,
            hint=finished.hint,
            execution_count=finished.execution_count,
            truncated=self._has_dropped_result or bool(stdout.missing_bytes or stderr.missing_bytes),
        )


async def _notify(callback: Callable[[T], object] | None, value: T) -> None:
    if callback and inspect.isawaitable(pending := callback(value)):
        await pending
