"""Reads the inputs of a build from this machine: the Dockerfile, and the context as a tar archive.

The context may be an untrusted project. Where the system allows it, each folder is opened through its
parent's descriptor, so no symlink is followed, even if one replaces a folder during the walk.
"""

import logging
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sandboxd._chunks import CHUNK_BYTES
from sandboxd._dockerignore import IgnoreRules, State

DEFAULT_NAMES = ("Dockerfile", "dockerfile", "Containerfile")
MAX_FILE_BYTES = 1 << 20
HAS_FOLDER_DESCRIPTORS = os.open in os.supports_dir_fd
# A file may have been replaced by a pipe since it was listed, and opening a pipe must not block.
OPEN_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_NOCTTY", "O_BINARY"))

log = logging.getLogger("sandboxd")


def find_dockerfile(folder: Path) -> Path:
    for path in (folder / name for name in DEFAULT_NAMES):
        if not path.is_file():
            continue
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ValueError(
                f"{path} is a symlink that leads out of the context; pass it as `dockerfile` if you trust it"
            )
        return path
    raise FileNotFoundError(f"{folder} has no Dockerfile or Containerfile; pass `dockerfile`")


def read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than 1 MiB")
    return content


def read_rules(folder: Path, dockerfile: Path | None) -> IgnoreRules:
    """Reads the Dockerfile's own ignore file, or else that of the context."""
    own = [Path(f"{dockerfile}.dockerignore")] if dockerfile else []
    for path in filter(os.path.lexists, [*own, folder / ".dockerignore"]):
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        return IgnoreRules(read_file(path), str(path))
    return IgnoreRules()


def pack(folder: Path, rules: IgnoreRules) -> Iterator[bytes]:
    """Yields everything in `folder` that is not ignored as a tar archive, in pieces of a message's size."""
    buffer, root = bytearray(), _Place(None, str(folder.resolve()))
    for data in _Walk(rules).contents(root, "", rules.start):
        buffer += data
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer[:CHUNK_BYTES])
            del buffer[:CHUNK_BYTES]
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)


class _Place(NamedTuple):
    """A path, which is relative to a folder's descriptor if there is one."""

    parent: int | None
    path: str


class _Walk:
    def __init__(self, rules: IgnoreRules) -> None:
        self._rules = rules
        # The ignored folders above the current entry that are not in the archive yet. Such a folder is added
        # only if an exception keeps something beneath it.
        self._unsent: list[tuple[_Place, str]] = []
        # The name under which each hard-linked file was first packed, keyed by device and inode.
        self._first_names: dict[tuple[int, int], str] = {}

    def contents(self, folder: _Place, prefix: str, state: State) -> Iterator[bytes]:
        if self._rules.ignores_all_in(state):
            return
        with _open_folder(folder, prefix) as (descriptor, listing):
            for entry, is_folder in listing:
                place = _Place(descriptor, os.path.join(folder.path, entry) if descriptor is None else entry)
                entry_state = self._rules.advance(state, entry)
                self._unsent.append((place, prefix + entry))
                while self._unsent and not self._rules.ignores(entry_state):
                    unsent, name = self._unsent.pop(0)
                    with _naming_errors(name):
                        yield from self._entry(unsent, name)
                if is_folder:
                    yield from self.contents(
                        place, f"{prefix}{entry}/", self._rules.advance(entry_state, "/")
                    )
                del self._unsent[-1:]

    def _entry(self, place: _Place, name: str) -> Iterator[bytes]:
        status, header = os.lstat(place.path, dir_fd=place.parent), tarfile.TarInfo(name)
        header.mode, header.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        inode = status.st_dev, status.st_ino
        if stat.S_ISDIR(status.st_mode):
            header.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(place.path, dir_fd=place.parent)
        elif not stat.S_ISREG(status.st_mode):
            log.warning("the build context left out %r, which is not a file, a folder or a link", name)
            return
        elif status.st_nlink > 1 and self._first_names.setdefault(inode, name) != name:
            header.type, header.linkname = tarfile.LNKTYPE, self._first_names[inode]
        else:
            header.size = status.st_size
        yield header.tobuf(tarfile.GNU_FORMAT)
        if header.isreg():
            yield from _content(place, status)


def _content(place: _Place, status: os.stat_result) -> Iterator[bytes]:
    with open(os.open(place.path, OPEN_FLAGS, dir_fd=place.parent), "rb", buffering=0) as file:
        if not os.path.samestat(status, os.fstat(file.fileno())):
            raise OSError("it was replaced while it was being read")
        left = status.st_size
        while left:
            if not (data := file.read(min(left, CHUNK_BYTES))):
                raise OSError("it ended before its stated size")
            left -= len(data)
            yield data
    yield bytes(-status.st_size % tarfile.BLOCKSIZE)


@contextmanager
def _open_folder(folder: _Place, name: str) -> Iterator[tuple[int | None, list[tuple[str, bool]]]]:
    """Yields a folder's descriptor, and its sorted names, each with whether it is a folder."""
    descriptor = None
    try:
        with _naming_errors(name.rstrip("/")):
            if HAS_FOLDER_DESCRIPTORS:
                descriptor = os.open(folder.path, OPEN_FLAGS | os.O_DIRECTORY, dir_fd=folder.parent)
            with os.scandir(folder.path if descriptor is None else descriptor) as entries:
                listing = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
        yield descriptor, listing
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Puts an entry's path within the context into an `OSError`."""
    try:
        yield
    except OSError as error:
        advice = (
            "; make it readable, or list it in .dockerignore" if isinstance(error, PermissionError) else ""
        )
        message = f"cannot read {name!r} in the build context: {error.strerror or error}{advice}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from None
