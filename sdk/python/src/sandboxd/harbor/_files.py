"""Copies files for Harbor as `docker cp` does: as root, and with paths relative to the root folder.

Downloads are filtered for git. `_unfiltered` describes how a separate verifier still gets the originals.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path, PurePosixPath

from sandboxd import AsyncRun, _git_filter, _unpack, errors, v1
from sandboxd._aio.files import DEFAULT_MAX_DOWNLOAD
from sandboxd._names import unescape_path
from sandboxd.harbor._unfiltered import ARCHIVE, Restorer, encode_file, is_encoded

ROOT = "0"


async def upload_file(run: AsyncRun, source: Path, target: str, restorer: Restorer) -> None:
    """Copies a file to `target`, or into `target` if that is a folder."""
    path, is_folder = _absolute(target), target.endswith("/")
    with suppress(errors.FileNotFound):
        is_folder = (await run.files.stat(path, user=ROOT)).type == v1.FILE_TYPE_DIRECTORY
    path = path / source.name if is_folder else path
    async with _restored(run, source, path, restorer) as restored:
        await run.files.upload(restored, path, user=ROOT)


async def upload_folder(run: AsyncRun, source: Path, target: str, restorer: Restorer) -> None:
    """Copies the contents of a folder into `target`."""
    path = _absolute(target)
    async with _restored(run, source.resolve(), path, restorer) as restored:
        await run.files.upload(restored, path, user=ROOT)


@asynccontextmanager
async def _restored(
    run: AsyncRun, source: Path, target: PurePosixPath, restorer: Restorer
) -> AsyncIterator[Path]:
    if not await asyncio.to_thread(restorer.needs_restoring, source, target):
        yield source
        return
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        yield await asyncio.to_thread(restorer.restore, source, target, Path(scratch), _max_bytes(run))


async def download_file(run: AsyncRun, source: str, target: Path, *, trial: Path | None) -> list[str]:
    """Copies a file to `target`. A symlink is not followed, because root could read more than its author.

    `trial` is the trial's folder if the file is an artifact. Returns the file's path if it had to be encoded.
    """
    path, limit = _absolute(source), _max_bytes(run)
    target = target / path.name if target.is_dir() else target
    target.parent.mkdir(parents=True, exist_ok=True)
    if trial is None or (await run.files.stat(path, user=ROOT)).type != v1.FILE_TYPE_REGULAR:
        await run.files.download(path, target, max_bytes=limit, user=ROOT)
        return []
    # The filter does not apply to this copy, because it is outside of the artifacts' git directories.
    with tempfile.TemporaryDirectory(dir=trial, prefix=".sandboxd-") as scratch:
        original = Path(scratch, "original")
        await run.files.download(path, original, max_bytes=limit, user=ROOT)
        was_encoded = await asyncio.to_thread(_move_or_encode, original, target)
    return [str(path)] if was_encoded else []


def _move_or_encode(original: Path, target: Path) -> bool:
    """Moves a file, which is alone in its folder, to `target`. Returns whether it had to be encoded."""
    if original.is_symlink() or not original.is_file():
        raise errors.PermissionDenied(f"the source of {target} was replaced during its download")
    copy = original.parent / "filtered" / target.name
    copy.parent.mkdir()
    copy.hardlink_to(original)
    _git_filter.filter_download(copy.parent, target.parent.resolve())
    needs_encoding = not (copy.exists() and copy.samefile(original)) or is_encoded(original)
    if needs_encoding:
        copy.unlink(missing_ok=True)
        encode_file(original, copy)
    copy.replace(target)
    return needs_encoding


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
            archive.rename(copy / ARCHIVE)
        else:
            _remove(target / ARCHIVE)
        await asyncio.to_thread(_move_contents, copy, target)
    return [str(path / name) for name in [*symlinks, *removed, *map(unescape_path, special.paths)]]


def remove_forged_archives(folder: Path) -> None:
    """Removes a Run's own files that have the archive's name. They could bring back excluded files."""
    for parent, _, _ in os.walk(folder):
        _remove(Path(parent, ARCHIVE))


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
