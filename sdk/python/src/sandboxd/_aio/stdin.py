"""Writes a call's stdin for `AsyncCall`. Each byte is delivered once, even if a request is retried.

If the caller chose the call's idempotency key, the daemon compares the stdin of a repeated request with the
stdin of the first request.
"""

import asyncio
import uuid
from contextlib import suppress

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection
from sandboxd._chunks import CHUNK_BYTES


class StdinWriter:
    """Writes to one call's stdin. Each write states its offset, which makes it safe to repeat."""

    def __init__(self, connection: Connection, call: v1.Call) -> None:
        self._connection, self._call = connection, call
        self._lock = asyncio.Lock()
        self._writer_name = uuid.uuid4().hex
        # The offsets of the first write and of the next write. They are set only if the caller chose the key.
        self._first_offset: int | None = None
        self._next_offset: int | None = None

    def start_at(self, start: int) -> None:
        """Makes writes begin at `start`, as the first request's did, however far that request has got."""
        self._first_offset = self._next_offset = start

    async def write(self, data: bytes, close: bool, offset: int | None = None) -> None:
        """Writes `data` at `offset`, which defaults to the end of what has been written."""
        connection, method = self._connection, self._connection.stubs.calls.WriteStdin
        async with self._lock:
            # Clear the next offset, so that it stays unknown if this write fails partway.
            offset, self._next_offset = self._next_offset if offset is None else offset, None
            if offset is None:
                offset = await self._fetch_offset()
            for start in range(0, len(data), CHUNK_BYTES):
                await connection.send(
                    method, self._request(data[start : start + CHUNK_BYTES], offset + start)
                )
            if close:
                # Closing a terminal types Ctrl-D, which has no offset and so is not safe to repeat.
                send = connection.send_once if self._call.terminal else connection.send
                await send(method, self._request(offset=offset + len(data), close=True))
            if self._first_offset is not None:
                self._next_offset = offset + len(data)

    async def compare(self, stdin: bytes, is_complete: bool) -> int:
        """Raises `KeyReused` if `stdin` differs from what the call has been sent. Nothing is delivered.

        `is_complete` says that no more bytes follow `stdin`. Returns the offset from which to write, so that
        the command gets the bytes that it still lacks.
        """
        start = self._first_offset or 0
        while True:
            try:
                recorded = await self._send_comparison()
                # If the earlier stdin was closed, compare one more byte, to detect that this stdin is longer.
                end = min(len(stdin), recorded.recorded_bytes + recorded.recorded_close)
                offsets = range(start, end, CHUNK_BYTES)
                for offset in offsets:
                    await self._send_comparison(stdin[offset : min(offset + CHUNK_BYTES, end)], offset)
                if is_complete and len(stdin) < recorded.recorded_bytes:
                    await self._send_comparison(offset=len(stdin), close=True)
                # Write the last chunk again, because the earlier writer may have died before the command had
                # received all of it.
                return offsets[-1] if offsets else start
            except errors.NotFound:
                # The daemon has no record of stdin for this key, and the Run is gone.
                return start
            except errors.Error as error:
                # BAD_OFFSET means that the daemon has restarted and lost its position, so start again.
                if error.reason != "BAD_OFFSET":
                    raise

    async def check_complete(self) -> None:
        """Raises `KeyReused` if this writer has sent less than the ended call had received."""
        if self._next_offset is not None and self._next_offset != self._first_offset:
            with suppress(errors.NotFound):
                await self._send_comparison(offset=self._next_offset, close=True)

    async def _fetch_offset(self) -> int:
        """Asks the daemon where the next write belongs, because another client may have written meanwhile."""
        request = self._request()
        if self._first_offset is None:
            # If the call has a key, the daemon tells a writer that it knows where that writer stopped, and
            # takes a write from there for a repeat. It tells a new writer where stdin ends.
            request.writer = uuid.uuid4().hex
        return (await self._connection.send(self._connection.stubs.calls.WriteStdin, request)).offset

    async def _send_comparison(
        self, data: bytes = b"", offset: int | None = None, close: bool = False
    ) -> v1.WriteStdinResponse:
        request = self._request(data, offset, close)
        request.compare_only = True
        return await self._connection.send(self._connection.stubs.calls.WriteStdin, request)

    def _request(
        self, data: bytes = b"", offset: int | None = None, close: bool = False
    ) -> v1.WriteStdinRequest:
        call = self._call
        return v1.WriteStdinRequest(
            run_id=call.run_id,
            call_id=call.id,
            data=data,
            offset=offset,
            close=close,
            writer=self._writer_name,
        )
