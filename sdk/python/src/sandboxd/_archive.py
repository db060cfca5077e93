"""Folders as tar archives. One that comes from a Run is hostile."""

import errno
import tarfile
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import IO

from sandboxd import errors

# What each entry counts as, beside its content.
ENTRY_BYTES = 4096
MAX_NAME_BYTES = 4096
# Python removes a tree by recursion.
MAX_DEPTH = 256
PART_BYTES = 1 << 20
FAULTS_OF_THE_ARCHIVE = {errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT}


def pack(folder: Path, into: IO[bytes]) -> None:
    def portable(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=portable)


def unpack(source: IO[bytes], folder: Path, max_bytes: int) -> list[str]:
    """`folder` must be empty. Returns the symlinks that were left out, because they might lead out of it."""
    try:
        # Last, so that nothing is ever written through one.
        symlinks, skipped = _unpack_all_but_symlinks(source, folder, max_bytes), []
        for name, target in symlinks:
            if _stays_inside(name, PurePosixPath(target)):
                (folder / name).symlink_to(target)
            else:
                skipped.append(str(name))
        return skipped
    except (tarfile.TarError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in FAULTS_OF_THE_ARCHIVE:
            raise
        raise errors.BadArchive(f"the Run sent a folder that cannot be unpacked: {error!r}") from error


def _unpack_all_but_symlinks(
    source: IO[bytes], folder: Path, max_bytes: int
) -> list[tuple[PurePosixPath, str]]:
    symlinks, size = [], 0
    for entry in _entries(source):
        name = _beneath(entry.name)
        path, size = folder / name, size + ENTRY_BYTES + entry.size
        if size > max_bytes:
            raise errors.TooLarge(f"the folder holds more than {max_bytes} bytes; raise max_bytes")
        if not path.parent.is_dir():
            raise ValueError(f"{name} comes before its folder")
        if entry.type == tarfile.DIRTYPE:
            path.mkdir()
        elif entry.type == tarfile.SYMTYPE:
            symlinks.append((name, entry.linkname))
        elif entry.type == tarfile.REGTYPE:
            with path.open("xb") as file:
                for start in range(0, entry.size, PART_BYTES):
                    file.write(_read(source, min(PART_BYTES, entry.size - start)))
            path.chmod(entry.mode & 0o755 | 0o600)
        else:
            raise ValueError(f"{name} is no file, folder or symlink")
    return symlinks


def _entries(source: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Each with `source` at its content. `TarFile` would hold all of them, and headers of any size."""
    long_names: dict[bytes, str] = {}
    while any(block := _read(source, tarfile.BLOCKSIZE)):
        entry = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        is_long_name = entry.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
        if entry.size < 0 or (is_long_name and entry.size > MAX_NAME_BYTES):
            raise ValueError(f"a header gives the size {entry.size}")
        end = source.tell() + entry.size + -entry.size % tarfile.BLOCKSIZE
        if is_long_name:
            long_names[entry.type] = _read(source, entry.size).rstrip(b"\0").decode(errors="surrogateescape")
        else:
            entry.name = long_names.pop(tarfile.GNUTYPE_LONGNAME, entry.name)
            entry.linkname = long_names.pop(tarfile.GNUTYPE_LONGLINK, entry.linkname)
            yield entry
        source.seek(end)


def _read(source: IO[bytes], count: int) -> bytes:
    if len(data := source.read(count)) < count:
        raise ValueError("it is cut short")
    return data


def _beneath(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    # The last two are for Windows, where a path has other separators too.
    if path.is_absolute() or ".." in path.parts or Path(name).parts != path.parts or Path(name).drive:
        raise ValueError(f"{name} leads out of it")
    if len(path.parts) > MAX_DEPTH:
        raise ValueError(f"it is more than {MAX_DEPTH} folders deep")
    return path


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    """A link's own parents are real folders, so a leading `..` means what it says. A later one may not."""
    rest = list(dropwhile("..".__eq__, target.parts))
    return not target.is_absolute() and ".." not in rest and len(target.parts) - len(rest) < len(link.parts)
