"""`ClientPool`, which passes the client of a finished sample on to the next sample."""

import asyncio

from sandboxd import AsyncClient


class ClientPool:
    """Saves each sample the time to connect.

    Samples that run at once do not share a client, because a proxy can limit the streams of one connection.
    A client belongs to one event loop, so clients are kept only between `open` and `close` on that loop.
    """

    def __init__(self) -> None:
        self._idle: dict[asyncio.AbstractEventLoop, list[AsyncClient]] = {}

    def open(self) -> None:
        self._idle.setdefault(asyncio.get_running_loop(), [])

    def take(self) -> AsyncClient:
        idle = self._idle.get(asyncio.get_running_loop())
        return idle.pop() if idle else AsyncClient()

    async def give_back(self, client: AsyncClient) -> None:
        """Keeps or closes a client whose Runs have all been destroyed."""
        if (idle := self._idle.get(asyncio.get_running_loop())) is None:
            await client.close()
        else:
            idle.append(client)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._idle.pop(asyncio.get_running_loop(), ())))
