"""Unpacks a downloaded folder for `AsyncFiles`. The tar archive comes from a Run, so it is untrusted."""

import errno
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import IO

from sandboxd import errors
from sandboxd._chunks import CHUNK_BYTES
from sandboxd._sparse import (
    EXTENSION_TABLE_BYTES,
    EXTENT_BYTES,
    HEADER_TABLE_BYTES,
    HEADER_TABLE_OFFSET,
    MAX_EXTENTS,
    NUMBER_BYTES,
    DownloadBudget,
    write_with_holes,
)

# What each entry counts against the download's limit, in addition to its content.
ENTRY_BYTES = 4096
MAX_NAME_BYTES = 4096
# The depth is limited because Python removes a tree recursively.
MAX_DEPTH = 256
# These errors are caused by a bad archive, and not by a problem on this machine.
BAD_ARCHIVE_ERRNOS = {errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT}


def unpack(source: IO[bytes], folder: Path, max_bytes: int) -> list[str]:
    """Unpacks `source` into `folder`, which must be empty.

    Returns the names of the symlinks that were left out because they might lead out of the folder.
    """
    folder_times: dict[Path, float] = {}
    try:
        # Symlinks are created last, so that nothing is ever written through one.
        symlinks, skipped = (
            _unpack_except_symlinks(source, folder, DownloadBudget(max_bytes), folder_times),
            [],
        )
        for name, target in symlinks:
            if _stays_inside(name, PurePosixPath(target)):
                (folder / name).symlink_to(target)
            else:
                skipped.append(str(name))
        for path, seconds in folder_times.items():
            set_time(path, seconds)
        return skipped
    except (tarfile.TarError, ValueError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in BAD_ARCHIVE_ERRNOS:
            raise
        raise errors.BadArchive(f"the Run sent a folder that cannot be unpacked: {error!r}") from error


def _unpack_except_symlinks(
    source: IO[bytes], folder: Path, budget: DownloadBudget, folder_times: dict[Path, float]
) -> list[tuple[PurePosixPath, str]]:
    """Creates the folders, files and hard links. Returns the name and the target of each symlink."""
    symlinks = []
    for entry, extents in _read_entries(source):
        name = _checked_relative_path(entry.name)
        path = folder / name
        budget.spend(ENTRY_BYTES)
        if not path.parent.is_dir():
            raise ValueError(f"{name} comes before its folder")
        if entry.type == tarfile.DIRTYPE:
            path.mkdir()
            folder_times[path] = entry.mtime
        elif entry.type == tarfile.SYMTYPE:
            symlinks.append((name, entry.linkname))
        elif entry.type == tarfile.LNKTYPE:
            # The folder started empty and has no symlinks yet, so the target can only be a file from this
            # archive.
            if not (original := folder / _checked_relative_path(entry.linkname)).is_file():
                raise ValueError(f"{name} is a hard link to no earlier file")
            path.hardlink_to(original)
        elif entry.type in (tarfile.REGTYPE, tarfile.GNUTYPE_SPARSE):
            with path.open("xb") as file:
                _write_extents(source, extents, file, budget)
            path.chmod(entry.mode & 0o755 | 0o600)
            set_time(path, entry.mtime)
        else:
            raise ValueError(f"{name} is not a file, a folder or a link")
    return symlinks


def set_time(path: Path, seconds: float) -> None:
    """Sets a file's access and modification times. A time that this machine cannot store is ignored."""
    with suppress(OverflowError, OSError):
        os.utime(path, (seconds, seconds))


@contextmanager
def made_writable(folder: Path) -> Iterator[None]:
    """Makes a read-only folder writable for its owner, until the `with` block ends."""
    with ExitStack() as restore:
        # If the mode cannot be changed, the error comes from the first write.
        with suppress(OSError):
            if not os.access(folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
                mode = stat.S_IMODE(folder.stat().st_mode)
                folder.chmod(mode | stat.S_IWUSR)
                restore.callback(folder.chmod, mode)
        yield


def _write_extents(
    source: IO[bytes], extents: list[tuple[int, int]], file: IO[bytes], budget: DownloadBudget
) -> None:
    for offset, length in extents:
        if offset < file.tell():
            raise ValueError("the parts of a sparse file overlap")
        budget.spend(holes=offset - file.tell())
        file.seek(offset)
        for start in range(0, length, CHUNK_BYTES):
            write_with_holes(file, _read_exactly(source, min(CHUNK_BYTES, length - start)), budget)
    file.truncate()


def _read_entries(source: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, list[tuple[int, int]]]]:
    """Yields each entry with the offset and length of its data extents. `source` is then at its data.

    `TarFile` is not used, because it keeps all entries in memory and accepts headers of any size.
    """
    long_names: dict[bytes, str] = {}
    while any(block := _read_exactly(source, tarfile.BLOCKSIZE)):
        entry = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        is_long_name = entry.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
        extents = _read_extents(block, source) if entry.type == tarfile.GNUTYPE_SPARSE else [(0, entry.size)]
        is_consistent = 0 <= entry.size == sum(length for _, length in extents)
        if not is_consistent or (is_long_name and entry.size > MAX_NAME_BYTES):
            raise ValueError(f"a header gives the size {entry.size}")
        end = source.tell() + entry.size + -entry.size % tarfile.BLOCKSIZE
        if is_long_name:
            long_names[entry.type] = (
                _read_exactly(source, entry.size).rstrip(b"\0").decode(errors="surrogateescape")
            )
        else:
            entry.name = long_names.pop(tarfile.GNUTYPE_LONGNAME, entry.name)
            entry.linkname = long_names.pop(tarfile.GNUTYPE_LONGLINK, entry.linkname)
            yield entry, extents
        source.seek(end)


def _read_extents(header: bytes, source: IO[bytes]) -> list[tuple[int, int]]:
    """Reads the extent table of a GNU sparse file, which starts in the header and may fill more blocks."""
    fields = header[HEADER_TABLE_OFFSET:]
    table, is_extended = fields[:HEADER_TABLE_BYTES], fields[HEADER_TABLE_BYTES]
    length = _parse_number(fields[HEADER_TABLE_BYTES + 1 :][:NUMBER_BYTES])
    while is_extended:
        if len(table) > EXTENT_BYTES * (MAX_EXTENTS + 1):
            raise ValueError(f"a sparse file has more than {MAX_EXTENTS} parts")
        block = _read_exactly(source, tarfile.BLOCKSIZE)
        table, is_extended = table + block[:EXTENSION_TABLE_BYTES], block[EXTENSION_TABLE_BYTES]
    rows = (table[start : start + EXTENT_BYTES] for start in range(0, len(table), EXTENT_BYTES))
    extents = [
        (_parse_number(row[:NUMBER_BYTES]), _parse_number(row[NUMBER_BYTES:])) for row in rows if any(row)
    ]
    return [*extents, (length, 0)]


def _parse_number(field: bytes) -> int:
    value = int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)
    if value < 0:
        raise ValueError(f"a header has the number {value}")
    return value


def _read_exactly(source: IO[bytes], count: int) -> bytes:
    if len(data := source.read(count)) < count:
        raise ValueError("the archive is truncated")
    return data


def _checked_relative_path(name: str) -> PurePosixPath:
    """Returns `name` as a relative path. Raises `ValueError` if it leaves the folder or is too deep."""
    path = PurePosixPath(name)
    # The last two checks are for Windows, which also has backslashes and drive letters.
    if path.is_absolute() or ".." in path.parts or Path(name).parts != path.parts or Path(name).drive:
        raise ValueError(f"{name} leads out of the folder")
    if len(path.parts) > MAX_DEPTH:
        raise ValueError(f"the archive is more than {MAX_DEPTH} folders deep")
    return path


def is_harmless_symlink(link: Path, target: str) -> bool:
    """Returns whether a symlink that is downloaded by itself gives the Run no way to this machine's files.

    No part of its target may exist. Hidden names are refused too, because writing to the symlink would create
    a file such as `.profile`.
    """
    if link.is_symlink() and link.readlink() == Path(target):
        return True
    names = Path(target).parts
    is_plain = bool(names) and not Path(target).anchor and not any(name.startswith(".") for name in names)
    return is_plain and "\0" not in target and not os.path.lexists(link.parent / names[0])


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    """Returns whether a symlink's target is certain to stay inside the unpacked folder.

    The link's parents are real folders, so a leading `..` can be resolved by counting. A later `..` cannot,
    because the name before it may be another symlink.
    """
    rest = list(dropwhile("..".__eq__, target.parts))
    return not target.is_absolute() and ".." not in rest and len(target.parts) - len(rest) < len(link.parts)
