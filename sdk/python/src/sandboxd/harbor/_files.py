"""Copies files for Harbor as `docker cp` does: as root, and with paths relative to the root folder.

Harbor carries artifacts to a separate verifier through a folder on this machine. That folder must not have
what git would execute, but the verifier needs it. So the folder also gets an archive of its unfiltered
contents, and an upload sends those contents instead.
"""

import asyncio
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from sandboxd import AsyncRun, _git_filter, _unpack, errors, v1
from sandboxd._aio.files import DEFAULT_MAX_DOWNLOAD
from sandboxd._names import unescape_path

UNFILTERED_ARCHIVE = ".sandboxd-unfiltered.tar"
ROOT = "0"


async def upload_file(run: AsyncRun, source: Path, target: str) -> None:
    """Copies a file to `target`, or into `target` if that is a folder."""
    path, is_folder = _absolute(target), target.endswith("/")
    with suppress(errors.FileNotFound):
        is_folder = (await run.files.stat(path, user=ROOT)).type == v1.FILE_TYPE_DIRECTORY
    await run.files.upload(source, path / source.name if is_folder else path, user=ROOT)


async def upload_folder(run: AsyncRun, source: Path, target: str) -> None:
    """Copies the contents of a folder into `target`."""
    with ExitStack() as cleanup:
        if (source / UNFILTERED_ARCHIVE).is_file():
            archive = cleanup.enter_context((source / UNFILTERED_ARCHIVE).open("rb"))
            source = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=source.parent)))
            # This leaves out the symlinks that lead out of the folder, as Harbor does with Docker.
            await asyncio.to_thread(_unpack.unpack, archive, source, _max_bytes(run))
        await run.files.upload(source, _absolute(target), follow_symlink=True, user=ROOT)


async def download_file(run: AsyncRun, source: str, target: Path) -> None:
    """Copies a file to `target`. A symlink is not followed, because root could read more than its author."""
    path = _absolute(source)
    target = target / path.name if target.is_dir() else target
    target.parent.mkdir(parents=True, exist_ok=True)
    await run.files.download(path, target, max_bytes=_max_bytes(run), user=ROOT)


async def download_folder(run: AsyncRun, source: str, target: Path, *, is_artifact: bool) -> list[str]:
    """Copies the contents of a folder into `target`. Returns the paths that were left out for safety."""
    path, target, limit = _absolute(source), target.resolve(), _max_bytes(run)
    target.mkdir(parents=True, exist_ok=True)
    # `files.download` needs an empty folder and discards the archive, so its steps are taken here.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".sandboxd-") as scratch:
        archive, copy = Path(scratch, "archive"), Path(scratch, "copy")
        copy.mkdir()
        with archive.open("w+b") as file:
            special = await run.files._receive_archive(run.files._location(path, ROOT), file, limit)
            symlinks = await asyncio.to_thread(_unpack.unpack, file, copy, limit)
        removed, has_changed = await asyncio.to_thread(_filter, copy, target)
        if is_artifact and has_changed:
            archive.rename(copy / UNFILTERED_ARCHIVE)
        else:
            _remove(target / UNFILTERED_ARCHIVE)
        await asyncio.to_thread(_move_contents, copy, target)
    return [str(path / name) for name in [*symlinks, *removed, *map(unescape_path, special.paths)]]


def remove_forged_archives(folder: Path) -> None:
    """Removes a Run's own files that have the archive's name. They could bring back excluded files."""
    for parent, _, _ in os.walk(folder):
        _remove(Path(parent, UNFILTERED_ARCHIVE))


def _filter(copy: Path, target: Path) -> tuple[list[str], bool]:
    """Returns the paths that the filter for git reports, and whether anything in `copy` has changed."""
    count = _count_entries(copy)
    remove_forged_archives(copy)
    removed = [str(path.relative_to(copy)) for path in _git_filter.filter_download(copy, target)]
    return removed, bool(removed) or _count_entries(copy) != count


def _count_entries(folder: Path) -> int:
    return sum(len(folders) + len(files) for _, folders, files in os.walk(folder))


def _absolute(path: str) -> PurePosixPath:
    return PurePosixPath("/", path)


def _max_bytes(run: AsyncRun) -> int:
    return max(run.info.caps.disk_bytes, DEFAULT_MAX_DOWNLOAD)


def _move_contents(source: Path, target: Path) -> None:
    """Moves each entry of `source` into `target`. A symlink in `target` is replaced, and never followed."""
    for entry in source.iterdir():
        existing = target / entry.name
        if _is_folder(entry) and _is_folder(existing):
            _move_contents(entry, existing)
            continue
        _remove(existing)
        entry.rename(existing)


def _remove(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
