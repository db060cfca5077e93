"""Folders as tar archives. One that comes from a Run is hostile."""

import shutil
import tarfile
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import IO

from sandboxd import errors

# What each entry counts as, beside its content.
ENTRY_BYTES = 4096


def pack(folder: Path, into: IO[bytes]) -> None:
    def portable(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=portable)


def unpack(source: IO[bytes], folder: Path, max_bytes: int) -> list[str]:
    """`folder` must be empty. Returns the symlinks that were left out, because they might lead out of it."""
    try:
        with tarfile.open(fileobj=source, mode="r:") as archive:
            symlinks = _unpack_all_but_symlinks(archive, folder, max_bytes)
        # Last, so that nothing is ever written through one.
        skipped = []
        for name, target in symlinks:
            if _stays_inside(name, PurePosixPath(target)):
                (folder / name).symlink_to(target)
            else:
                skipped.append(str(name))
        return skipped
    except (tarfile.TarError, ValueError, RecursionError, FileExistsError, NotADirectoryError) as error:
        raise errors.BadArchive(f"the Run sent a folder that cannot be unpacked: {error!r}") from error


def _unpack_all_but_symlinks(
    archive: tarfile.TarFile, folder: Path, max_bytes: int
) -> list[tuple[PurePosixPath, str]]:
    symlinks, size = [], 0
    for entry in archive:
        name = _beneath(entry.name)
        size += ENTRY_BYTES + max(entry.size, 0)
        if size > max_bytes:
            raise errors.TooLarge(f"the folder holds more than {max_bytes} bytes; raise max_bytes")
        path = folder / name
        (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if entry.issym():
            symlinks.append((name, entry.linkname))
        elif entry.islnk():
            path.hardlink_to(folder / _beneath(entry.linkname))
        elif entry.isreg() and (content := archive.extractfile(entry)):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(entry.mode & 0o755 | 0o600)
    return symlinks


def _beneath(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    # The last is for Windows, where a path has other separators too.
    if path.is_absolute() or ".." in path.parts or Path(name).parts != path.parts or Path(name).drive:
        raise ValueError(f"{name} leads out of it")
    return path


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    """A link's own parents are real folders, so a leading `..` means what it says. A later one may not."""
    rest = list(dropwhile("..".__eq__, target.parts))
    return not target.is_absolute() and ".." not in rest and len(target.parts) - len(rest) < len(link.parts)
