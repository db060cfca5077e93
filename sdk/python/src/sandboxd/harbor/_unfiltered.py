"""Carries the git files of artifacts to a separate verifier, without letting git on this machine use them.

Harbor downloads artifacts into a folder on this machine, and uploads copies of them from there. That folder
must not have what git would execute, but the verifier needs it. So `_files` stores the originals in two
forms, which `Restorer` turns back for an upload:

- A folder that the filter has changed also gets an archive of its unfiltered contents.
- A single file that the filter would change or remove is stored as comment lines, which git does not act on.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from harbor.environments.tar_transfer import copy_via_tar

from sandboxd import _unpack

ARCHIVE = ".sandboxd-unfiltered.tar"
# An encoded file has this line, then its mode in octal, and then its bytes in hex.
HEADER = b"# sandboxd has encoded this file, because git could execute or follow it.\n"
BYTES_PER_LINE = 4096


def encode_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, target.open("xb") as encoded:
        encoded.write(b"%s# %o\n" % (HEADER, source.stat().st_mode & 0o777))
        while chunk := original.read(BYTES_PER_LINE):
            encoded.write(f"# {chunk.hex()}\n".encode())
    _unpack.set_time(target, source.stat().st_mtime)


def is_encoded(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER


class Restorer:
    """Finds the unfiltered form of each upload to one environment."""

    def __init__(self) -> None:
        # The folders that were restored, by their targets.
        self._folders: dict[PurePosixPath, Path] = {}

    def needs_restoring(self, source: Path, target: PurePosixPath) -> bool:
        return self._find_outer(source, target) is not None or any(
            path.name == ARCHIVE or is_encoded(path) for path in _files_in(source)
        )

    def restore(self, source: Path, target: PurePosixPath, scratch: Path, max_bytes: int) -> Path:
        """Creates the unfiltered form of `source` in the empty folder `scratch`, and returns its path."""
        if outer := self._find_outer(source, target):
            folder, name = outer
            _restore(folder, scratch / "outer", max_bytes)
            if (original := scratch / "outer" / name).exists():
                # This leaves out the symlinks that lead out of the inner artifact, as Harbor has done.
                copy_via_tar(original, scratch / "inner")
                return scratch / "inner" / original.name
        elif source.is_dir():
            self._folders[target] = source
        (scratch / "own").mkdir()
        _restore(source, scratch / "own" / source.name, max_bytes)
        return scratch / "own" / source.name

    def _find_outer(self, source: Path, target: PurePosixPath) -> tuple[Path, PurePosixPath] | None:
        """Returns the restored folder of which `source` is a filtered part, and the path of that part in it.

        Harbor does not download an artifact that lies inside an earlier one. It uploads that part of the
        earlier one again, without the archive. An artifact from elsewhere can have the same target, so the
        files are compared too.
        """
        for parent in target.parents:
            if folder := self._folders.get(parent):
                name = target.relative_to(parent)
                if (folder / name).exists() and _describe(folder / name) == _describe(source):
                    return folder, name
        return None


def _restore(source: Path, target: Path, max_bytes: int) -> None:
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif not source.is_dir():
        if not (is_encoded(source) and _decode_file(source, target)):
            shutil.copy2(source, target)
    elif (source / ARCHIVE).is_file():
        target.mkdir()
        with (source / ARCHIVE).open("rb") as archive:
            # This leaves out the symlinks that lead out of the folder, as Harbor does with Docker.
            _unpack.unpack(archive, target, max_bytes)
    else:
        target.mkdir()
        for entry in source.iterdir():
            _restore(entry, target / entry.name, max_bytes)
        shutil.copystat(source, target)


def _decode_file(source: Path, target: Path) -> bool:
    """Returns false if the file is a Run's own, which only starts like an encoded one."""
    with source.open("rb") as encoded, target.open("xb") as original:
        encoded.seek(len(HEADER))
        lines = (line[2:].decode() for line in iter(lambda: encoded.readline(3 * BYTES_PER_LINE), b""))
        try:
            mode = int(next(lines, ""), 8)
            original.writelines(map(bytes.fromhex, lines))
        except ValueError:
            return False
    target.chmod(mode & 0o755 | 0o600)
    _unpack.set_time(target, source.stat().st_mtime)
    return True


def _files_in(root: Path) -> Iterator[Path]:
    """Yields the regular files beneath a folder, or else `root` itself."""
    paths = (Path(parent, name) for parent, _, names in os.walk(root) for name in names)
    return (path for path in (paths if root.is_dir() else [root]) if not path.is_symlink())


def _describe(root: Path) -> set[tuple[Path, int, int]]:
    return {
        (path.relative_to(root), path.stat().st_size, int(path.stat().st_mtime)) for path in _files_in(root)
    }
