"""`AsyncCall`, the handle of one command in a Run.

`AsyncRun` creates it. It reads output through `OutputReader`, and writes stdin through `StdinWriter`.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import TypeVar

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection
from sandboxd._aio.output import STREAMS, OutputProgress, OutputReader
from sandboxd._aio.stdin import StdinWriter
from sandboxd._aio.tasks import Resource, run_shielded
from sandboxd._arguments import Size, optional, to_bytes, to_flag, to_int32, to_size
from sandboxd._chunks import CHUNK_BYTES
from sandboxd._options import CallOptions, Command
from sandboxd._requests import has_no_timeout, to_command
from sandboxd._results import Chunk, Output, OutputCollector, Result

DEFAULT_MAX_OUTPUT = 10 << 20

T = TypeVar("T")


class AsyncCall(Resource):
    """One command in a Run. Iterate over the call to get its output as `Chunk`s.

    Leaving the call's `with` block cancels the command, unless the command is known to have ended.

    A command that was started by `Run.stream` is slowed down if you read its output slowly, and is canceled
    by an interrupt (Ctrl-C, or the cancellation of the task). A detached command, which comes from
    `Run.start` or `Run.get_call`, is slowed down only during an iteration or a `wait`, and survives an
    interrupt.
    """

    def __init__(self, connection: Connection, call: v1.Call) -> None:
        self.id = call.id
        """The id of the call, which `Run.get_call` accepts."""
        self.pid = call.pid or None
        """The id of the command's first process as the Run sees it, or None if the command did not start."""
        self.labels = dict(call.labels)
        """The labels that the call was started with."""
        self.replayed = False
        """Whether an earlier request with your own `key` started the command."""
        self._connection, self._progress = connection, OutputProgress(call)
        self._stdin = StdinWriter(connection, call)
        # The reader of the StreamExec stream that started the call. A detached call has none.
        self._stream_reader: OutputReader | None = None
        # The background task that sends the part of `stdin` that did not fit in the first request.
        self._stdin_task: asyncio.Task[None] | None = None
        self._stdin_error: Exception | None = None
        # `_is_released` means that this handle must not cancel the command, or has already done so.
        self._is_released = self._has_own_key = False
        self._reader_name = ""

    @classmethod
    async def _start(
        cls,
        connection: Connection,
        run_id: str,
        command: Command,
        options: CallOptions,
        *,
        detach: bool,
        needs_pid: bool = True,
    ) -> AsyncCall:
        """Starts the command, and sends in the background any stdin that does not fit in one request."""
        message = to_command(command, options)
        stdin = optional(to_bytes, "stdin", options.get("stdin")) or b""
        message.stdin, rest = stdin[:CHUNK_BYTES], stdin[CHUNK_BYTES:]
        close_stdin = not (message.open_stdin or message.HasField("terminal"))
        message.open_stdin = message.open_stdin or bool(rest)
        start_request = v1.StartCallRequest(run_id=run_id, command=message if detach else None)
        stream_request = v1.StreamExecRequest(
            run_id=run_id,
            command=None if detach else message,
            reader=uuid.uuid4().hex,
            wait_for_start=needs_pid,
            no_default_timeout=has_no_timeout(options),
        )
        retry_until = connection.set_key(start_request if detach else stream_request, options.get("key"))

        async def start_detached() -> tuple[AsyncCall, bool]:
            response = await connection.stubs.calls.StartCall(
                start_request, metadata=connection.endpoint.headers()
            )
            return cls(connection, response.call), response.replayed

        async def start_streamed() -> tuple[AsyncCall, bool]:
            events = connection.stubs.calls.StreamExec(stream_request, metadata=connection.endpoint.headers())
            first = await events.read()
            if not isinstance(first, v1.StreamExecResponse):
                raise errors.ConnectionLost("the daemon did not say that the call had started")
            call = cls(connection, first.started)
            call._stream_reader = OutputReader(connection, call._progress, stream_request.reader)
            call._stream_reader.read_from(events)
            call._reader_name = stream_request.reader
            return call, first.replayed

        async def undo(started: tuple[AsyncCall, bool]) -> None:
            await started[0]._release()

        start = start_detached if detach else start_streamed
        call, replayed = await connection.retry_or_undo(start, retry_until, undo)
        call.replayed = replayed and options.get("key") is not None
        call._has_own_key, offset = options.get("key") is not None, len(message.stdin)
        if call._has_own_key:
            call._stdin.start_at(offset)
        if rest:
            if call.replayed:
                offset = await call._cancel_if_interrupted(call._stdin.compare(stdin, close_stdin))
            call._stdin_task = connection.spawn_background(
                call._send_remaining_stdin(stdin, offset, close_stdin)
            )
            # Let the new task take the stdin lock now, so that its bytes come before those of any `write`.
            await call._cancel_if_interrupted(asyncio.sleep(0))
        return call

    @property
    def info(self) -> v1.Call:
        """The daemon's latest description of the call. Its `result` is set once the end has been seen."""
        return self._progress.call

    def __aiter__(self) -> AsyncIterator[Chunk]:
        """Continues from where the last iteration stopped. Raises `OutputLost` at a gap in the output."""
        return self if self._stream_reader else OutputReader(self._connection, self._progress)

    async def __anext__(self) -> Chunk:
        return await self._cancel_if_interrupted(
            anext(self._stream_reader or OutputReader(self._connection, self._progress))
        )

    async def wait(self, *, max_output: Size = DEFAULT_MAX_OUTPUT) -> Result:
        """Waits for the command to end, and returns its result.

        The result holds the output that you have not iterated over. A stream that is longer than `max_output`
        is cut to its head and its tail.
        """
        stdout, stderr = await _collect(aiter(self), to_size("max_output", max_output))
        if self._has_own_key:
            # The result is valid only if the command received the same stdin as this request supplied.
            if self._stdin_task:
                await asyncio.wait([self._stdin_task])
            await self._stdin.check_complete()
        if self._stdin_error:
            raise self._stdin_error
        return Result(self._progress.call, stdout, stderr, self.replayed)

    async def output_so_far(self, *, max_output: Size = DEFAULT_MAX_OUTPUT) -> tuple[Output, Output]:
        """Returns stdout and stderr from their beginning, without waiting for more output.

        Only what the Run has kept is returned. A stream that is longer than `max_output` is cut to its head
        and its tail.
        """
        call = v1.Call(id=self.id, run_id=self.info.run_id)
        return await _collect(
            OutputReader(self._connection, OutputProgress(call), follow=False),
            to_size("max_output", max_output),
        )

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Writes to the command's stdin, and then closes stdin if `close` is set.

        The call must have been started with `open_stdin` or with a terminal. This method returns once the
        bytes are in the command's pipe.
        """
        await self._cancel_if_interrupted(self._stdin.write(to_bytes("data", data), to_flag("close", close)))

    async def signal(self, number: int) -> None:
        """Sends a signal to the command's process group."""
        request = v1.SignalCallRequest(
            run_id=self.info.run_id, call_id=self.id, signal=to_int32("number", number)
        )
        await self._connection.send_once(self._connection.stubs.calls.SignalCall, request)

    async def resize(self, rows: int, columns: int) -> None:
        """Changes the size of the command's terminal."""
        size = v1.TerminalSize(rows=to_int32("rows", rows), columns=to_int32("columns", columns))
        request = v1.ResizeTerminalRequest(run_id=self.info.run_id, call_id=self.id, size=size)
        await self._connection.send(self._connection.stubs.calls.ResizeTerminal, request)

    async def cancel(self) -> None:
        """Kills the command. Returns once all its processes are gone, including those in the background."""
        request = v1.CancelCallRequest(run_id=self.info.run_id, call_id=self.id)
        await self._connection.send(self._connection.stubs.calls.CancelCall, request)

    async def _release(self) -> None:
        was_released, self._is_released = self._is_released, True
        if self._stdin_task:
            self._stdin_task.cancel()
        if self._stream_reader:
            self._stream_reader.close()
        if not (was_released or self.info.HasField("result")):
            with suppress(errors.RunNotFound):
                await self.cancel()

    async def _cancel_if_interrupted(self, work: Awaitable[T]) -> T:
        """Awaits `work`. If the task is canceled meanwhile, a command that is not detached is canceled."""
        try:
            return await work
        except asyncio.CancelledError:
            if self._stream_reader:
                await run_shielded(self._release(), unwinding=True)
            raise
        except errors.KeyReused as error:
            self._stdin_error = error
            await self._disown()
            raise

    async def _disown(self) -> None:
        """Lets go of a call that belongs to another request, without canceling it or blocking its output."""
        self._is_released = True
        if self._stream_reader:
            self._stream_reader.close()
            # The daemon would make the command wait for this named reader to reconnect. To end that wait,
            # reconnect once under the same name, without following the output.
            call = v1.Call(id=self.id, run_id=self.info.run_id)
            reader = OutputReader(self._connection, OutputProgress(call), self._reader_name, follow=False)
            with suppress(errors.Error):
                await anext(reader, None)
            reader.close()

    async def _send_remaining_stdin(self, stdin: bytes, offset: int, close: bool) -> None:
        """Sends `stdin` from `offset` on. A failure is saved for `wait` to raise."""
        try:
            try:
                await self._stdin.write(stdin[offset:], close, offset)
            except errors.Error as error:
                if not (self._has_own_key and error.reason == "BAD_OFFSET"):
                    raise
                # The daemon has restarted since it compared the earlier bytes, so compare them again.
                offset = await self._stdin.compare(stdin, close)
                await self._stdin.write(stdin[offset:], close, offset)
        except errors.KeyReused as error:
            self._stdin_error, self._is_released = error, True
        except (Exception, asyncio.CancelledError) as error:
            is_harmless = isinstance(error, errors.Error) and error.reason in ("CALL_ENDED", "STDIN_CLOSED")
            is_harmless |= self.replayed and isinstance(error, errors.NotFound)
            if is_harmless or self._is_released or self.info.HasField("result"):
                return
            # Cancel the command, which would otherwise wait forever for the rest of its stdin.
            self._stdin_error = error if isinstance(error, Exception) else None
            await run_shielded(self.cancel(), unwinding=True)


async def _collect(chunks: AsyncIterator[Chunk], limit: int) -> tuple[Output, Output]:
    """Reads all chunks, and returns up to `limit` bytes each of stdout and stderr."""
    collectors: dict[str, OutputCollector] = {stream: OutputCollector(limit) for stream in STREAMS}
    while True:
        try:
            async for chunk in chunks:
                collectors[chunk.stream].add(chunk.data)
            return collectors["stdout"].finish(), collectors["stderr"].finish()
        except errors.OutputLost as gap:
            collectors[gap.stream].skip(gap.missing_bytes)
