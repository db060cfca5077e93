"""Pulls, imports and exports images for `AsyncClient`. Each starts again if the connection breaks."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection
from sandboxd._aio.upload import upload


async def pull(connection: Connection, request: v1.PullImageRequest) -> v1.Image:
    async def attempt() -> v1.Image:
        reports = connection.stubs.images.PullImage(request, metadata=connection.endpoint.headers())
        try:
            async for report in reports:
                if report.HasField("image"):
                    return report.image
        finally:
            reports.cancel()
        raise errors.Error("the daemon ended the pull with no image")

    return await connection.retry(attempt, starts_over=True)


async def import_archive(connection: Connection, path: Path, name: str) -> v1.Image:
    if path.exists() and not path.is_file():
        raise ValueError(f"path: {path} is not a regular file; pack it as a tar file first")
    method = v1.ImageServiceStub(connection.upload_channel).ImportImage
    start = v1.ImportImageRequest(start=v1.ImportImageRequest.Start(name=name))
    with path.open("rb", buffering=0) as archive:
        response: v1.ImportImageResponse = await upload(
            connection, method, v1.ImportImageRequest, start, archive
        )
    return response.image


async def export(connection: Connection, request: v1.ExportImageRequest, path: Path) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path: {path} is not a regular file")

    async def attempt() -> None:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".sandboxd-") as scratch:
            staged = Path(scratch, target.name)
            chunks = connection.stubs.images.ExportImage(request, metadata=connection.endpoint.headers())
            try:
                with staged.open("wb") as file:
                    async for chunk in chunks:
                        file.write(chunk.data)
                    file.flush()
                    await asyncio.to_thread(os.fsync, file.fileno())
            finally:
                chunks.cancel()
            if target.exists():
                shutil.copymode(target, staged)
            staged.replace(target)

    await connection.retry(attempt, starts_over=True)
