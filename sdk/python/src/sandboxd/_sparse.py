"""Helpers for uploading and downloading sparse files, and the limit on what a download may write."""

import errno
import os
from typing import IO

from sandboxd import errors

BLOCK_BYTES = 4096
# A hole takes no space but takes time to receive, so a fraction of its length counts against the limit.
HOLE_DIVISOR = 16
# This bounds the size of one file's header in an archive.
MAX_EXTENTS = 4096

# The layout of a sparse file in a GNU tar archive. An extent is two numbers, its offset and its length. The
# header lists 4 extents, and each extension block lists 21. The byte after each list says whether an
# extension block follows. In the header, the file's length comes after that byte.
NUMBER_BYTES = 12
EXTENT_BYTES = 2 * NUMBER_BYTES
HEADER_TABLE_OFFSET = 386
HEADER_TABLE_BYTES, EXTENSION_TABLE_BYTES = 4 * EXTENT_BYTES, 21 * EXTENT_BYTES


class DownloadBudget:
    """Counts the bytes that a download writes, and raises `TooLarge` once they exceed the limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._spent = max_bytes, 0.0

    def spend(self, data: int = 0, holes: int = 0) -> None:
        self._spent += data + holes / HOLE_DIVISOR
        if self._spent > self._max_bytes:
            raise errors.TooLarge(f"the download takes more than {self._max_bytes} bytes; raise max_bytes")


def write_with_holes(file: IO[bytes], data: bytes, budget: DownloadBudget) -> None:
    """Writes `data`, but seeks over each block of zeros.

    Call `file.truncate()` after the last write, in case the file ends in a hole.
    """
    zeros = bytes(BLOCK_BYTES)
    start = 0
    while start < len(data):
        block = data[start : start + BLOCK_BYTES - file.tell() % BLOCK_BYTES]
        start += len(block)
        if zeros.startswith(block):
            budget.spend(holes=len(block))
            file.seek(len(block), os.SEEK_CUR)
        else:
            budget.spend(len(block))
            file.write(block)


def data_extents(file: IO[bytes], size: int) -> list[tuple[int, int]] | None:
    """Returns the start and end of each range of data, or None if the file has no holes.

    If there are more than `MAX_EXTENTS` ranges, the shortest holes are treated as data. `file` must be
    unbuffered.
    """
    if not hasattr(os, "SEEK_DATA"):
        return None
    extents: list[tuple[int, int]] = []
    end, shortest_hole = 0, 1
    try:
        while end < size and (start := file.seek(end, os.SEEK_DATA)) < size:
            end = min(max(file.seek(start, os.SEEK_HOLE), start + 1), size)
            _append_extent(extents, start, end, shortest_hole)
            while len(extents) > MAX_EXTENTS:
                unmerged, extents, shortest_hole = extents, [], shortest_hole * 2
                for extent in unmerged:
                    _append_extent(extents, *extent, shortest_hole)
    except OSError as error:
        # ENXIO means that the rest of the file is a hole. Any other error means that the filesystem cannot
        # report holes.
        if error.errno != errno.ENXIO:
            return None
    return None if size == 0 or extents == [(0, size)] else extents


def _append_extent(extents: list[tuple[int, int]], start: int, end: int, shortest_hole: int) -> None:
    """Appends an extent, or merges it with the last one if the hole between them is too short."""
    if extents and start - extents[-1][1] < shortest_hole:
        start = extents.pop()[0]
    extents.append((start, end))
