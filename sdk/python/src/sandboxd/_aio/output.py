"""Reads a call's output for `AsyncCall`. Each byte is delivered once, even across reconnections."""

from __future__ import annotations

import asyncio
import weakref
from dataclasses import dataclass, field
from typing import Any, Self

import grpc

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection
from sandboxd._results import Chunk, Stream

STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")


@dataclass
class OutputProgress:
    """How much of a call's output has been returned to the caller. A call's readers share this record."""

    call: v1.Call
    # For each stream, the offset of the next byte to return.
    offsets: dict[Stream, int] = field(default_factory=lambda: dict.fromkeys(STREAMS, 0))
    # A chunk that has been received but not returned. It waits here while a gap before it is reported.
    pending_chunk: Chunk | None = None
    is_at_end: bool = False
    is_being_read: bool = False
    last_reader: weakref.ref[OutputReader] | None = None


class OutputReader:
    """An async iterator over a call's output, which reconnects when its stream breaks.

    While the reader's stream is open, the daemon slows the command down to the reader's pace. If the reader
    has a `name`, the command also waits a while for it to reconnect. Without `follow`, iteration stops at the
    end of the output so far.
    """

    def __init__(
        self, connection: Connection, progress: OutputProgress, name: str = "", follow: bool = True
    ) -> None:
        self._connection, self._progress, self._name, self._follow = connection, progress, name, follow
        self._events: grpc.aio.UnaryStreamCall[Any, Any] | None = None

    def __del__(self) -> None:
        # After the caller breaks out of a loop, nothing else closes the stream, and an open stream would
        # block the command.
        if self._events and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.cancel)

    def read_from(self, events: grpc.aio.UnaryStreamCall[Any, Any]) -> None:
        """Makes `events` the stream that this reader reads."""
        self._events, self._loop = events, asyncio.get_running_loop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        progress = self._progress
        if progress.is_being_read:
            raise RuntimeError("this call is being read already; `get_call` gives a reader of your own")
        # Close the stream of an earlier iteration. It would block the command, and would deliver again the
        # output that this reader takes.
        if (last := progress.last_reader and progress.last_reader()) and last is not self:
            last.close()
        progress.is_being_read, progress.last_reader = True, weakref.ref(self)
        try:
            while not (progress.pending_chunk or progress.is_at_end):
                await self._connection.retry(self._receive)
        finally:
            progress.is_being_read = False
        if chunk := progress.pending_chunk:
            self._skip_to(chunk.stream, chunk.offset)
            progress.pending_chunk, progress.offsets[chunk.stream] = None, chunk.offset + len(chunk.data)
            return chunk
        self._skip_to("stdout", progress.call.result.stdout_bytes)
        self._skip_to("stderr", progress.call.result.stderr_bytes)
        raise StopAsyncIteration

    def close(self) -> None:
        if self._events:
            self._events.cancel()
        self._events = None

    async def _receive(self) -> None:
        """Reads one event from the stream, and records it in the progress."""
        progress = self._progress
        events = self._events or self._attach()
        self.read_from(events)
        try:
            response: Any = await events.read()
        except BaseException:
            self.close()
            raise
        if response is grpc.aio.EOF:
            self._events = None
            if self._follow:
                raise errors.ConnectionLost("the daemon did not say how the call ended")
            progress.is_at_end = True
        elif response.HasField("output"):
            output = response.output
            progress.pending_chunk = Chunk(
                STREAMS[output.stream == v1.STREAM_STDERR], output.offset, output.data
            )
        elif response.HasField("ended"):
            progress.call, progress.is_at_end = response.ended, True
            self.close()

    def _attach(self) -> grpc.aio.UnaryStreamCall[Any, Any]:
        call, offsets = self._progress.call, self._progress.offsets
        request = v1.AttachCallRequest(
            run_id=call.run_id,
            call_id=call.id,
            stdout_offset=offsets["stdout"],
            stderr_offset=offsets["stderr"],
            no_follow=not self._follow,
            reader=self._name,
        )
        return self._connection.stubs.calls.AttachCall(request, metadata=self._connection.endpoint.headers())

    def _skip_to(self, stream: Stream, offset: int) -> None:
        """Raises `OutputLost` if bytes are missing before `offset`. The next iteration continues there."""
        missing = offset - self._progress.offsets[stream]
        if missing > 0:
            self._progress.offsets[stream] = offset
            error = errors.OutputLost(
                f"{missing} bytes of {stream} were not kept; iterate again for the rest"
            )
            error.stream, error.missing_bytes = stream, missing
            raise error
