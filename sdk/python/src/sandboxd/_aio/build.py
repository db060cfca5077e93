"""Sends a build to the daemon for `AsyncClient.build_image`, and follows its progress.

Like an upload, a build uses the blocking gRPC channel, so gRPC packs the context on a thread of its own while
the responses are being read.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from sandboxd import _build_context, errors, v1
from sandboxd._aio.connection import Connection
from sandboxd._aio.upload import to_async_error
from sandboxd._arguments import optional, to_bytes, to_local_path
from sandboxd._options import BuildOptions
from sandboxd._requests import to_build_start
from sandboxd._results import OutputCollector

# How much of a failed step's output is kept for its error.
MAX_STEP_OUTPUT = 1 << 20


async def build(
    connection: Connection, name: str, context: object, options: BuildOptions, *, dry_run: bool
) -> v1.Image:
    """Builds an image, and returns it. The image of a dry run is empty."""
    start = to_build_start(name, options)
    start.dry_run = dry_run
    start.dockerfile, archive = await asyncio.to_thread(_read_inputs, context, options)
    follower = _Follower(options.get("progress"))
    try:
        await connection.try_once(lambda: follower.send(connection, start, () if dry_run else archive))
    except errors.BuildFailed as error:
        error.output = follower.output.finish().text
        raise
    if not (dry_run or follower.image.digest):
        raise errors.Error("the daemon ended the build with no image")
    return follower.image


def _read_inputs(context: object, options: BuildOptions) -> tuple[bytes, Iterable[bytes]]:
    """Returns the content of the Dockerfile, and the pieces of the context, which are read on demand."""
    text = optional(to_bytes, "dockerfile_text", options.get("dockerfile_text"))
    path = optional(_to_path, "dockerfile", options.get("dockerfile"))
    folder = optional(_to_path, "context", context)
    if folder and not folder.is_dir():
        raise NotADirectoryError(f"context: {folder} is not a folder")
    if text is not None and path:
        raise ValueError("pass either dockerfile or dockerfile_text, and not both")
    if text is None:
        if not (path := path or (folder and _build_context.find_dockerfile(folder))):
            raise ValueError("pass a context, dockerfile or dockerfile_text")
        text = _build_context.read_file(path)
    return text, _build_context.pack(folder, _build_context.read_rules(folder, path)) if folder else ()


def _to_path(name: str, value: object) -> Path:
    if not (path := to_local_path(name, value)):
        raise ValueError(f"{name}: the path is empty")
    return Path(path).absolute()


class _Follower:
    """Reads the responses of one build, and passes them to the caller's callback."""

    def __init__(self, progress: Callable[[v1.BuildImageResponse], object] | None) -> None:
        self._progress = progress
        self._read_error: Exception | None = None
        self.output = OutputCollector(MAX_STEP_OUTPUT)
        """The output of the current step."""
        self.image = v1.Image()

    async def send(
        self, connection: Connection, start: v1.BuildImageRequest.Start, archive: Iterable[bytes]
    ) -> None:
        method = v1.ImageServiceStub(connection.upload_channel).BuildImage
        call: Any = method(self._requests(start, archive), metadata=connection.endpoint.headers())
        # A step can be silent for an hour, which is too long to occupy a thread of the loop's shared pool.
        reader, loop = ThreadPoolExecutor(1), asyncio.get_running_loop()
        try:
            while (response := await loop.run_in_executor(reader, next, call, None)) is not None:
                await self._receive(response)
        except grpc.RpcError:
            raise self._read_error or to_async_error(call) from None
        finally:
            call.cancel()
            reader.shutdown(wait=False)

    def _requests(
        self, start: v1.BuildImageRequest.Start, archive: Iterable[bytes]
    ) -> Iterator[v1.BuildImageRequest]:
        yield v1.BuildImageRequest(start=start)
        try:
            for data in archive:
                yield v1.BuildImageRequest(data=data)
        except Exception as error:
            # The daemon refuses a build whose upload ends without `finish`.
            self._read_error = error
        else:
            yield v1.BuildImageRequest(finish=v1.Finish())

    async def _receive(self, response: v1.BuildImageResponse) -> None:
        if response.HasField("image"):
            self.image = response.image
            return
        if response.HasField("step"):
            self.output = OutputCollector(MAX_STEP_OUTPUT)
        self.output.add(response.output)
        if self._progress and inspect.isawaitable(pending := self._progress(response)):
            await pending
