"""Writing to a call, each byte once."""

import asyncio

from sandboxd import v1
from sandboxd._aio.link import Link

PART_BYTES = 1 << 20


class Stdin:
    def __init__(self, link: Link, call: v1.Call) -> None:
        self._link, self._call = link, call
        self._turn = asyncio.Lock()

    async def write(self, data: bytes, close: bool, offset: int | None = None) -> None:
        link, method = self._link, self._link.stubs.calls.WriteStdin
        async with self._turn:
            if offset is None:
                # Asked each time, because another client may have written since.
                offset = (await link.send(method, self._request())).offset
            for start in range(0, len(data), PART_BYTES):
                await link.send(method, self._request(data[start : start + PART_BYTES], offset + start))
            if close:
                # On a terminal this types Ctrl-D, which no offset counts.
                send = link.send_once if self._call.terminal else link.send
                await send(method, self._request(close=True))

    def _request(
        self, data: bytes = b"", offset: int | None = None, close: bool = False
    ) -> v1.WriteStdinRequest:
        call = self._call
        return v1.WriteStdinRequest(
            run_id=call.run_id, call_id=call.id, data=data, offset=offset, close=close
        )
