"""`AsyncWatch`, which delivers the changes in a folder of a Run. `AsyncFiles.watch` creates it."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Self

import grpc

from sandboxd import errors, v1
from sandboxd._aio.connection import CLOSED_MESSAGE, Connection
from sandboxd._aio.tasks import Resource
from sandboxd._arguments import Seconds, optional, to_seconds


class AsyncWatch(Resource):
    """The changes in a folder. Iterate over the watch to get them as `v1.FileEvent`s.

    Iteration ends when the folder is removed or moved, or when the watch is closed, as it is at the end of
    its `with` block. An outage raises `ConnectionLost`, because the changes during it are unknown.
    """

    def __init__(
        self,
        connection: Connection,
        stream: grpc.aio.UnaryStreamCall[v1.WatchDirectoryRequest, v1.WatchDirectoryResponse],
    ) -> None:
        self._connection, self._stream = connection, stream
        self._events: deque[v1.FileEvent] = deque()
        # A read has a task of its own, because canceling it at a timeout would close the stream.
        self._read_task: asyncio.Task[None] | None = None
        self._error: errors.Error | None = None
        self._has_ended = False

    @classmethod
    async def _start(cls, connection: Connection, request: v1.WatchDirectoryRequest) -> AsyncWatch:
        stream = await connection.open_stream(connection.stubs.files.WatchDirectory, request)
        # The first message has no events, and says that the watch has begun.
        await connection.read_stream(stream)
        return cls(connection, stream)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> v1.FileEvent:
        if (event := await self.get()) is None:
            raise StopAsyncIteration
        return event

    async def get(self, timeout: Seconds | None = None) -> v1.FileEvent | None:
        """Returns the next change, or None if the watch has ended.

        Raises `TimeoutError` if nothing changes within `timeout`. The watch then continues.
        """
        async with asyncio.timeout(optional(to_seconds, "timeout", timeout)):
            while not (self._events or self._has_ended):
                if self._error or self._connection.is_closing:
                    raise self._error or errors.Error(CLOSED_MESSAGE)
                if not self._read_task or self._read_task.done():
                    self._read_task = self._connection.spawn_background(self._read())
                await asyncio.wait([self._read_task])
        return self._events.popleft() if self._events else None

    async def close(self) -> None:
        """Stops watching. This also ends an iteration in another task or thread."""
        self._has_ended = True
        self._stream.cancel()

    async def _release(self) -> None:
        await self.close()

    async def _read(self) -> None:
        try:
            response = await self._connection.read_stream(self._stream)
        except errors.Error as error:
            self._error = error
        else:
            self._events.extend(response.events if response else ())
            self._has_ended |= response is None
