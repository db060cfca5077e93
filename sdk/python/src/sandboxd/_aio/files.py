"""`AsyncFiles`, which reads, writes and copies the files of a Run.

A transfer whose connection breaks starts again from the beginning, so it never mixes two versions of a file.
"""

from __future__ import annotations

import asyncio
import io
import math
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any

import grpc

from sandboxd import _git_filter, _pack, _unpack, errors, v1
from sandboxd._aio.connection import Connection
from sandboxd._aio.tasks import log, returns_resource
from sandboxd._aio.upload import upload
from sandboxd._aio.watch import AsyncWatch
from sandboxd._arguments import (
    LocalPath,
    RunPath,
    Size,
    optional,
    to_bytes,
    to_flag,
    to_int32,
    to_integer,
    to_local_path,
    to_run_path,
    to_size,
    to_text,
    wrong_type,
)
from sandboxd._names import escape_path, unescape_path
from sandboxd._sparse import DownloadBudget, data_extents, write_with_holes

# Every read is limited, because the Run controls the sizes of its files, and a sparse file can be far larger
# than the Run's disk.
DEFAULT_MAX_READ = 100 << 20
DEFAULT_MAX_DOWNLOAD = 1 << 30
DEFAULT_MAX_ENTRIES = 100_000
MAX_LOGGED_NAMES = 20
SPECIAL_FILES = "pipes, sockets and devices"


class AsyncFiles:
    """The files of a Run, available as `Run.files`.

    Each method acts as `user`, which defaults to the Run's user. A path is absolute, or relative to the Run's
    working directory. `~` and a leading `~/` stand for the home of `user`. For a file that is named `~`, pass
    the str "./~", because a `Path` drops the "./". A name that is not UTF-8 can be given as `list_dir`
    returns it, or as `os.fsdecode` does.
    """

    def __init__(self, connection: Connection, run_id: str, root_permissions: bool = False) -> None:
        self._connection, self._run_id, self._root_permissions = connection, run_id, root_permissions

    def with_root_permissions(self) -> AsyncFiles:
        """Returns the same methods with root's permissions. What they create still belongs to `user`."""
        return AsyncFiles(self._connection, self._run_id, root_permissions=True)

    async def read(
        self, path: RunPath, *, max_bytes: Size = DEFAULT_MAX_READ, user: str | None = None
    ) -> bytes:
        """Returns the content of a file. Raises `TooLarge` if it has more than `max_bytes`."""
        content = io.BytesIO()
        await self._receive_file(self._location(path, user), content, to_size("max_bytes", max_bytes))
        return content.getvalue()

    async def read_text(
        self, path: RunPath, *, max_bytes: Size = DEFAULT_MAX_READ, user: str | None = None
    ) -> str:
        """Returns the content of a file, decoded as UTF-8. Raises `TooLarge` as `read` does."""
        return (await self.read(path, max_bytes=max_bytes, user=user)).decode()

    async def read_part(self, path: RunPath, offset: Size, length: Size, *, user: str | None = None) -> bytes:
        """Returns up to `length` bytes of a file, starting at `offset`."""
        offset, length = to_size("offset", offset), to_size("length", length)
        request, content = (
            v1.ReadFileRequest(location=self._location(path, user), offset=offset, limit_bytes=length),
            io.BytesIO(),
        )
        await self._receive(self._connection.stubs.files.ReadFile, request, content, length)
        return content.getvalue()

    async def write(
        self,
        path: RunPath,
        data: bytes | str,
        *,
        mode: int | None = None,
        attributes: Mapping[str, bytes | str] | None = None,
        user: str | None = None,
    ) -> None:
        """Creates a file or replaces its whole content. Missing parent folders are created.

        `attributes` are extended attributes, whose names start with "user.". `stat` returns them.
        """
        location, content = self._location(path, user), io.BytesIO(to_bytes("data", data))
        start = v1.WriteFileRequest.Start(
            location=location,
            mode=optional(to_int32, "mode", mode),
            attributes=optional(_to_attributes, "attributes", attributes),
        )
        await self._send_file(start, content)

    async def stat(
        self, path: RunPath, *, follow_symlink: bool = True, user: str | None = None
    ) -> v1.FileInfo:
        """Returns information about a file, such as its type, size and mode."""
        request = v1.StatFileRequest(
            location=self._location(path, user), follow_symlink=to_flag("follow_symlink", follow_symlink)
        )
        return (await self._connection.send(self._connection.stubs.files.StatFile, request)).info

    async def list_dir(
        self, path: RunPath = ".", *, max_entries: int = DEFAULT_MAX_ENTRIES, user: str | None = None
    ) -> list[v1.FileInfo]:
        """Lists a folder. Raises `TooLarge` if it has more than `max_entries` entries."""
        method, request = (
            self._connection.stubs.files.ListDirectory,
            v1.ListDirectoryRequest(location=self._location(path, user)),
        )
        limit = max_entries if max_entries == math.inf else to_integer("max_entries", max_entries)
        return await self._connection.list_all(method, request, lambda page: page.entries, limit)

    async def make_dir(self, path: RunPath, *, mode: int | None = None, user: str | None = None) -> None:
        """Creates a folder and any missing parents. It is not an error if the folder exists."""
        request = v1.MakeDirectoryRequest(
            location=self._location(path, user), mode=optional(to_int32, "mode", mode)
        )
        await self._connection.send(self._connection.stubs.files.MakeDirectory, request)

    async def remove(self, path: RunPath, *, recursive: bool = False, user: str | None = None) -> None:
        """Removes a file, or a whole folder if `recursive` is set. A missing path is not an error."""
        request = v1.RemoveFileRequest(
            location=self._location(path, user), recursive=to_flag("recursive", recursive)
        )
        with suppress(errors.FileNotFound):
            await self._connection.send(self._connection.stubs.files.RemoveFile, request)

    async def rename(self, path: RunPath, new_path: RunPath, *, user: str | None = None) -> v1.FileInfo:
        """Renames or moves a file, a symlink or a folder, and returns information about it.

        A file or an empty folder at `new_path` is replaced. Missing parent folders are created.
        """
        request = v1.RenameFileRequest(
            location=self._location(path, user), new_path=_to_api_path("new_path", new_path)
        )
        return (await self._connection.send_once(self._connection.stubs.files.RenameFile, request)).info

    @returns_resource
    async def watch(
        self, path: RunPath = ".", *, recursive: bool = False, user: str | None = None
    ) -> AsyncWatch:
        """Starts to watch a folder. The watch reports the changes that happen after this method has returned.

        `recursive` includes the folders beneath it, even those that are created later.
        """
        request = v1.WatchDirectoryRequest(
            location=self._location(path, user), recursive=to_flag("recursive", recursive)
        )
        return await AsyncWatch._start(self._connection, request)

    async def upload(
        self, local: LocalPath, path: RunPath, *, follow_symlink: bool = False, user: str | None = None
    ) -> list[str]:
        """Copies a local file, folder or symlink into the Run, keeping hard links, holes and times.

        A file is written to `path`. The contents of a folder are copied into the folder `path`. If `local` is
        a symlink, `path` becomes a symlink too, unless `follow_symlink` is set or `local` ends with "/.".

        The pipes, sockets and devices in a folder are left out. Their names are logged and returned.
        """
        local, location = to_local_path("local", local), self._location(path, user)
        # The text is tested, because a `Path` drops a trailing "/.".
        is_symlink = not to_flag("follow_symlink", follow_symlink) and os.path.islink(local)
        source, skipped = Path(local), []
        if not is_symlink and not source.is_dir():
            if source.is_fifo():
                raise ValueError(f"local: {source} is a pipe; read it, and pass its content to `write`")
            with source.open("rb", buffering=0) as file:
                status = source.stat()
                is_sparse = data_extents(file, status.st_size) is not None
                start = v1.WriteFileRequest.Start(location=location, mode=status.st_mode & 0o777)
                start.modify_time.seconds = math.floor(status.st_mtime)
                await self._send_file(start, file, is_sparse)
            return []
        with tempfile.TemporaryFile() as archive:
            if is_symlink:
                folder, slash, name = location.path.rpartition("/")
                if name in ("", ".", "..") or location.path == "~":
                    raise errors.IsADirectory(f"{location.path!r} is a folder; give the symlink's own path")
                location.path = folder + slash or "."
                _pack.pack_symlink(source, unescape_path(name), archive)
            else:
                skipped = await asyncio.to_thread(_pack.pack, source, archive)
            method = v1.FileServiceStub(self._connection.upload_channel).UploadArchive
            await upload(
                self._connection,
                method,
                v1.UploadArchiveRequest,
                v1.UploadArchiveRequest(start=location),
                archive,
            )
        _log_left_out(f"the upload of {local!r}", SPECIAL_FILES, skipped)
        return skipped

    async def download(
        self,
        path: RunPath,
        local: LocalPath,
        *,
        max_bytes: Size = DEFAULT_MAX_DOWNLOAD,
        follow_symlink: bool = False,
        user: str | None = None,
    ) -> list[str]:
        """Copies a file, a folder or a symlink from the Run to the path `local`, completely or not at all.

        If a folder is downloaded and `local` exists, `local` must be an empty folder. `TooLarge` is raised if
        the download needs more than `max_bytes`.

        If `path` is a symlink, `local` becomes a symlink too, unless `follow_symlink` is set or `path` ends
        with "/.". `PermissionDenied` is raised if that symlink might lead to this machine's own files.

        Two kinds of entry are left out for safety: symlinks that might lead out of the folder, and anything
        that git would execute. A git directory keeps only its data, such as commits and branches. Pipes,
        sockets and devices are left out too. The names of all these entries are logged and returned.
        """
        location, limit = self._location(path, user), to_size("max_bytes", max_bytes)
        target = Path(to_local_path("local", local)).absolute()
        target = target.parent.resolve() / target.name
        follow_symlink = to_flag("follow_symlink", follow_symlink) or location.path == "~"
        info = await self.stat(path, follow_symlink=follow_symlink, user=user)
        skipped_symlinks, special = [], v1.SkippedFiles()
        if info.type == v1.FILE_TYPE_DIRECTORY and target.exists() and any(target.iterdir()):
            raise FileExistsError(f"{target} is not empty; download a folder to a new name")
        with (
            _unpack.made_writable(target.parent),
            tempfile.TemporaryDirectory(dir=target.parent, prefix=".sandboxd-") as scratch,
        ):
            copy = Path(scratch, target.name)
            if info.type == v1.FILE_TYPE_DIRECTORY:
                with tempfile.TemporaryFile(dir=scratch) as archive:
                    special = await self._receive_archive(location, archive, limit)
                    copy.mkdir()
                    skipped_symlinks = await asyncio.to_thread(_unpack.unpack, archive, copy, limit)
                _unpack.set_time(copy, info.modify_time.seconds)
            elif info.type == v1.FILE_TYPE_SYMLINK and not follow_symlink:
                link_target = unescape_path(info.symlink_target)
                if not _unpack.is_harmless_symlink(target, link_target):
                    raise errors.PermissionDenied(
                        f"{location.path!r} is a symlink to {link_target!r}, which may lead to this "
                        "machine's own files; pass follow_symlink=True, or download the whole folder"
                    )
                copy.symlink_to(link_target)
            else:
                DownloadBudget(limit).spend(holes=info.size_bytes)
                with copy.open("wb") as file:
                    method, whole_file = (
                        self._connection.stubs.files.ReadFile,
                        v1.ReadFileRequest(location=location),
                    )
                    await self._receive(method, whole_file, file, limit, with_holes=True)
                copy.chmod(info.mode & 0o755 | 0o600)
                _unpack.set_time(copy, info.modify_time.seconds)
            removed_for_git = await asyncio.to_thread(
                _git_filter.filter_download, Path(scratch), target.parent
            )
            if not os.path.lexists(copy):
                raise errors.PermissionDenied(
                    f"git could execute or follow {target}, so a Run's file may not go there; "
                    "choose another place"
                )
            copy.replace(target)
        left_out = [
            name.relative_to(copy).as_posix() if name != copy else target.name for name in removed_for_git
        ]
        transfer, special_names = (
            f"the download of {location.path!r}",
            list(map(unescape_path, special.paths)),
        )
        _log_left_out(transfer, "symlinks that might lead out of the copy", skipped_symlinks)
        _log_left_out(transfer, "what git could execute or follow", left_out)
        _log_left_out(transfer, SPECIAL_FILES, special_names, special.count)
        return skipped_symlinks + left_out + special_names

    def _location(self, path: RunPath, user: str | None) -> v1.Location:
        return v1.Location(
            run_id=self._run_id,
            path=_to_api_path("path", path),
            user=optional(to_text, "user", user) or "",
            root_permissions=self._root_permissions,
        )

    async def _receive_file(self, location: v1.Location, into: IO[bytes], limit: int) -> None:
        request = v1.ReadFileRequest(location=location, limit_bytes=limit + 1)
        await self._receive(self._connection.stubs.files.ReadFile, request, into, limit)

    async def _receive_archive(self, location: v1.Location, into: IO[bytes], limit: int) -> v1.SkippedFiles:
        """Writes a folder's unfiltered archive into `into`, and rewinds that."""
        request = v1.DownloadArchiveRequest(location=location)
        special = await self._receive(self._connection.stubs.files.DownloadArchive, request, into, limit)
        into.seek(0)
        return special

    async def _receive(
        self,
        method: grpc.aio.UnaryStreamMultiCallable[Any, Any],
        request: Any,
        into: IO[bytes],
        limit: int,
        *,
        with_holes: bool = False,
    ) -> v1.SkippedFiles:
        """Writes the data of a streaming response into `into`. Raises `TooLarge` after `limit` bytes.

        With `with_holes`, each block of zeros becomes a hole, and `DownloadBudget` decides what it counts.
        Returns the files that the Run left out of an archive.
        """

        async def attempt() -> v1.SkippedFiles:
            into.truncate(into.seek(0))
            budget, skipped = DownloadBudget(limit), v1.SkippedFiles()
            chunks = method(request, metadata=self._connection.endpoint.headers())
            try:
                async for chunk in chunks:
                    skipped = getattr(chunk, "skipped", skipped)
                    if with_holes:
                        write_with_holes(into, chunk.data, budget)
                    elif into.tell() + len(chunk.data) <= limit:
                        into.write(chunk.data)
                    else:
                        raise errors.TooLarge(
                            f"{request.location.path!r} has more than {limit} bytes; raise max_bytes"
                        )
            finally:
                chunks.cancel()
            into.truncate()
            return skipped

        return await self._connection.retry(attempt, starts_over=True)

    async def _send_file(
        self, start: v1.WriteFileRequest.Start, source: IO[bytes], is_sparse: bool = False
    ) -> None:
        first = v1.WriteFileRequest(sparse_start=start) if is_sparse else v1.WriteFileRequest(start=start)
        method = v1.FileServiceStub(self._connection.upload_channel).WriteFile
        await upload(self._connection, method, v1.WriteFileRequest, first, source)


def _to_api_path(name: str, path: object) -> str:
    if isinstance(path, str | os.PathLike):
        path = escape_path(path.as_posix() if isinstance(path, PurePath) else to_local_path(name, path))
    return to_run_path(name, path)


def _to_attributes(name: str, attributes: object) -> dict[str, bytes]:
    if not isinstance(attributes, Mapping):
        raise wrong_type(name, "a dict", attributes)
    return {
        to_text(f"a key of {name}", key): to_bytes(f"{name}[{key!r}]", value)
        for key, value in attributes.items()
    }


def _log_left_out(transfer: str, what: str, names: list[str], count: int = 0) -> None:
    """Logs the first of `names`. `count` is the number of entries, if not all of them are named."""
    logged = names[:MAX_LOGGED_NAMES]
    if count := max(count, len(names)):
        more = f" and {count - len(logged)} more" if count > len(logged) else ""
        log.warning("%s left out %s: %r%s", transfer, what, logged, more)
