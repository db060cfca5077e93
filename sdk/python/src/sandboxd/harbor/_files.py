"""Copies files for Harbor as `docker cp` does: as root, and with paths relative to the root folder."""

import asyncio
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from sandboxd import AsyncRun, _git_filter, errors, v1
from sandboxd._aio.files import DEFAULT_MAX_DOWNLOAD

ROOT = "0"


async def upload_file(run: AsyncRun, source: Path, target: str) -> None:
    """Copies a file to `target`, or into `target` if that is a folder."""
    path, is_folder = _absolute(target), target.endswith("/")
    with suppress(errors.FileNotFound):
        is_folder = (await run.files.stat(path, user=ROOT)).type == v1.FILE_TYPE_DIRECTORY
    await run.files.upload(source, path / source.name if is_folder else path, user=ROOT)


async def upload_folder(run: AsyncRun, source: Path, target: str) -> None:
    """Copies the contents of a folder into `target`."""
    await run.files.upload(source, _absolute(target), follow_symlink=True, user=ROOT)


async def download_file(run: AsyncRun, source: str, target: Path) -> None:
    """Copies a file to `target`. A symlink is not followed, because root could read more than its author."""
    path = _absolute(source)
    target = target / path.name if target.is_dir() else target
    target.parent.mkdir(parents=True, exist_ok=True)
    await run.files.download(path, target, max_bytes=_max_bytes(run), user=ROOT)


async def download_folder(run: AsyncRun, source: str, target: Path) -> list[str]:
    """Copies the contents of a folder into `target`. Returns the paths that were left out for safety."""
    path, target = _absolute(source), target.resolve()
    target.mkdir(parents=True, exist_ok=True)
    # The SDK downloads only into an empty folder, and Harbor's folders already have files.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".sandboxd-") as scratch:
        copy = Path(scratch, "copy")
        left_out = await run.files.download(
            path, copy, max_bytes=_max_bytes(run), follow_symlink=True, user=ROOT
        )
        # Together with the files that are already there, the new ones could form a git directory.
        removed = await asyncio.to_thread(_git_filter.filter_download, copy, target)
        await asyncio.to_thread(_move_contents, copy, target)
    left_out += [entry.relative_to(copy).as_posix() for entry in removed]
    return [str(path / name) for name in left_out]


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
        if _is_folder(existing):
            shutil.rmtree(existing)
        else:
            existing.unlink(missing_ok=True)
        entry.rename(existing)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
