"""Writing to a call, each byte once."""

import asyncio

from sandboxd import v1
from sandboxd._aio.link import Link

PART_BYTES = 1 << 20


class Stdin:
    def __init__(self, link: Link, call: v1.Call, offset: int | None) -> None:
        """`offset` is how much has been written, if that is known."""
        self._link, self._call, self._offset = link, call, offset
        self._turn = asyncio.Lock()

    async def write(self, data: bytes, close: bool) -> None:
        async with self._turn:
            # Until this is done it is unknown: a write that fails or is canceled may have arrived in part.
            offset, self._offset = self._offset, None
            if offset is None:
                offset = await self._send(b"", None, close=False)
            for start in range(0, max(len(data), 1), PART_BYTES):
                part = data[start : start + PART_BYTES]
                await self._send(part, offset + start, close and start + PART_BYTES >= len(data))
            self._offset = offset + len(data)

    async def _send(self, data: bytes, offset: int | None, close: bool) -> int:
        request = v1.WriteStdinRequest(
            run_id=self._call.run_id, call_id=self._call.id, data=data, offset=offset, close=close
        )
        return (await self._link.send(self._link.stubs.calls.WriteStdin, request)).offset
