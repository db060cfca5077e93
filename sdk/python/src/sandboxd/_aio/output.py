"""Reading a call's output, each byte once, over as many connections as it takes."""

from __future__ import annotations

import asyncio
import weakref
from dataclasses import dataclass, field
from typing import Any, Self

import grpc

from sandboxd import errors, v1
from sandboxd._aio.link import Link
from sandboxd._results import Chunk, Stream

STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")


@dataclass
class Progress:
    """What has been handed to the caller."""

    call: v1.Call
    offsets: dict[Stream, int] = field(default_factory=lambda: dict.fromkeys(STREAMS, 0))
    # What came after a gap, until that has been reported.
    held: Chunk | None = None
    is_at_end: bool = False
    is_being_read: bool = False
    last_reader: weakref.ref[Reader] | None = None


class Reader:
    """The call waits for it while it lives, and if it has a `name`, for a while after a break too."""

    def __init__(self, link: Link, progress: Progress, name: str = "", follow: bool = True) -> None:
        self._link, self._progress, self._name, self._follow = link, progress, name, follow
        self._events: grpc.aio.UnaryStreamCall[Any, Any] | None = None

    def __del__(self) -> None:
        # After a `break`, nothing else would end the stream, which would hold the call up.
        if self._events and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.cancel)

    def read_from(self, events: grpc.aio.UnaryStreamCall[Any, Any]) -> None:
        self._events, self._loop = events, asyncio.get_running_loop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        progress = self._progress
        if progress.is_being_read:
            raise RuntimeError("this call is being read already; `get_call` gives a reader of your own")
        # An earlier loop's stream would hold the call up, and repeat what this one takes.
        if (last := progress.last_reader and progress.last_reader()) and last is not self:
            last.close()
        progress.is_being_read, progress.last_reader = True, weakref.ref(self)
        try:
            while not (progress.held or progress.is_at_end):
                await self._link.retry(self._receive)
        finally:
            progress.is_being_read = False
        if chunk := progress.held:
            self._skip_to(chunk.stream, chunk.offset)
            progress.held, progress.offsets[chunk.stream] = None, chunk.offset + len(chunk.data)
            return chunk
        self._skip_to("stdout", progress.call.result.stdout_bytes)
        self._skip_to("stderr", progress.call.result.stderr_bytes)
        raise StopAsyncIteration

    def close(self) -> None:
        if self._events:
            self._events.cancel()
        self._events = None

    async def _receive(self) -> None:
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
            progress.held = Chunk(STREAMS[output.stream == v1.STREAM_STDERR], output.offset, output.data)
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
        return self._link.stubs.calls.AttachCall(request, metadata=self._link.endpoint.headers())

    def _skip_to(self, stream: Stream, offset: int) -> None:
        missing = offset - self._progress.offsets[stream]
        if missing > 0:
            self._progress.offsets[stream] = offset
            error = errors.OutputLost(
                f"{missing} bytes of {stream} were not kept; iterate again for the rest"
            )
            error.stream, error.missing_bytes = stream, missing
            raise error
