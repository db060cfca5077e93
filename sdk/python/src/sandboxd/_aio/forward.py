"""`AsyncForward`, which listens on a local port and relays each connection to a port in a Run."""

from __future__ import annotations

import asyncio
import socket
import struct
from contextlib import suppress
from typing import Self

import grpc

from sandboxd import _peer, errors, v1
from sandboxd._aio.connection import CLOSED_MESSAGE, Connection
from sandboxd._aio.tasks import Resource, log
from sandboxd._chunks import CHUNK_BYTES
from sandboxd._status import to_error


class AsyncForward(Resource):
    """A local port that is forwarded to a port in a Run. `Run.forward` creates it.

    By default, only the user who created it can connect. A restart of the daemon resets its open connections.
    Leaving its `with` block closes it.
    """

    port: int
    """The local port, on 127.0.0.1."""

    def __init__(self, connection: Connection, target: v1.ForwardRequest.Open, all_users: bool) -> None:
        self._connection, self._target = connection, target
        self._allowed_uids = None if all_users else _peer.own_uids()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def _listen(
        cls, connection: Connection, target: v1.ForwardRequest.Open, local_port: int, all_users: bool
    ) -> Self:
        forward = cls(connection, target, all_users)
        server = await asyncio.start_server(forward._accept, "127.0.0.1", local_port)
        # This check follows the last await, because the client may close while the listener is being opened.
        if connection.is_closing:
            server.close()
            raise errors.Error(CLOSED_MESSAGE)
        forward.port = server.sockets[0].getsockname()[1]
        # This task does nothing, but canceling it closes the listener. So the listener is closed with the
        # client as well as by `close`.
        forward._track(connection.spawn_background(_sleep_forever())).add_done_callback(
            lambda _: server.close()
        )
        return forward

    async def close(self) -> None:
        """Stops listening, and ends the open connections."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _release(self) -> None:
        await self.close()

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (
            self._allowed_uids is None
            or (uid := _peer.peer_uid(writer.get_extra_info("socket"))) in self._allowed_uids
        ):
            self._track(self._connection.spawn_background(self._relay(reader, writer)))
            return
        who = "whose user is unknown, as when it is closed at once" if uid is None else f"from uid {uid}"
        log.warning("port %d refused a connection %s; all_users=True serves every user", self.port, who)
        _reset(writer)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Relays one local connection in both directions, until either side ends it."""
        stream = self._connection.stubs.ports.Forward(metadata=self._connection.endpoint.headers())
        sending = asyncio.create_task(self._send_to_run(reader, stream))
        try:
            with self._connection.watch_for_hang():
                async for response in stream:
                    if response.HasField("half_close"):
                        writer.write_eof()
                    else:
                        writer.write(response.data)
                        await writer.drain()
            writer.close()
            await writer.wait_closed()
        except grpc.aio.AioRpcError as failure:
            log.warning("cannot forward to port %d: %s", self._target.port, to_error(failure))
        except errors.ConnectionLost as error:
            log.warning("cannot forward to port %d: %s", self._target.port, error)
        except OSError:
            pass  # The local peer has disconnected.
        finally:
            sending.cancel()
            stream.cancel()
            _reset(writer)

    async def _send_to_run(
        self,
        reader: asyncio.StreamReader,
        stream: grpc.aio.StreamStreamCall[v1.ForwardRequest, v1.ForwardResponse],
    ) -> None:
        try:
            # These errors can be ignored here, because `_relay` reports how the stream ended.
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                await stream.write(v1.ForwardRequest(open=self._target))
                while data := await reader.read(CHUNK_BYTES):
                    await stream.write(v1.ForwardRequest(data=data))
                await stream.done_writing()
        except OSError:
            stream.cancel()


def _reset(writer: asyncio.StreamWriter) -> None:
    """Closes the connection with a TCP reset. After a normal close, truncated data would look complete."""
    if not writer.is_closing():
        writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )
        writer.transport.abort()


async def _sleep_forever() -> None:
    await asyncio.Event().wait()
