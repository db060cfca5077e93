"""Streams a local file to the daemon for `AsyncFiles`, and for the import of an image.

An upload is one `start` message, any number of `data` messages and one `finish` message. It uses the blocking
gRPC channel, so gRPC reads the file on a thread of its own.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import grpc

from sandboxd import v1
from sandboxd._aio.connection import Connection
from sandboxd._chunks import CHUNK_BYTES


async def upload(
    connection: Connection,
    method: grpc.StreamUnaryMultiCallable[Any, Any],
    request_type: Callable[..., object],
    start_message: object,
    source: IO[bytes],
) -> Any:
    """Sends `start_message` and then the content of `source`, and returns the response.

    It starts over if the connection breaks.
    """
    # The lock is needed because the thread of a failed attempt may still be reading `source`.
    source_lock = threading.Lock()

    def requests(read_errors: list[Exception]) -> Iterator[object]:
        yield start_message
        offset = 0
        while True:
            try:
                with source_lock:
                    source.seek(offset)
                    data = source.read(CHUNK_BYTES)
            except (OSError, ValueError) as error:
                # The daemon discards an upload that ends without `finish`.
                read_errors.append(error)
                return
            yield request_type(data=data) if data else request_type(finish=v1.Finish())
            if not data:
                return
            offset += len(data)

    async def attempt() -> Any:
        read_errors: list[Exception] = []
        call: Any = method.future(requests(read_errors), metadata=connection.endpoint.headers())
        done: concurrent.futures.Future[object] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()
        call.add_done_callback(done.set_result)
        try:
            await asyncio.wrap_future(done)
        finally:
            call.cancel()
        if read_errors:
            raise read_errors[0]
        if call.code() != grpc.StatusCode.OK:
            raise to_async_error(call)
        return call.result()

    return await connection.retry(attempt, starts_over=True)


def to_async_error(call: Any) -> grpc.aio.AioRpcError:
    """Returns the error of a failed call on the blocking channel, in the form that `Connection` converts."""
    trailers = grpc.aio.Metadata(*call.trailing_metadata() or ())
    return grpc.aio.AioRpcError(call.code(), grpc.aio.Metadata(), trailers, call.details(), None)
