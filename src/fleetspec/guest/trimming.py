"""Tells the host which blocks of the disk are unused, so that deleted files leave its storage.

Firecracker's drives take no discards before 1.17. So a nameless file reserves all the free blocks,
which writes none of them, and holds them while the host frees the ranges that it lies in.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

MOST_RANGES = 16384
# Trimming takes time, so it waits until this much may have been deleted.
WORTHWHILE_BYTES = 16 * 2**20

_FIEMAP = 0xC020660B
_REQUEST = struct.Struct("<QQIIII")  # start, length, flags, extents found, room for extents
_EXTENT = struct.Struct("<QQQ16xI12x")  # logical start, physical start, length, flags
_EXTENTS_AT_ONCE = 1024
_UNWRITTEN, _LAST = 0x800, 0x1
_SPARE_BYTES = 2**20  # for the blocks that list the file's extents


class Trimmer:
    def __init__(self, disk: Path) -> None:
        self._disk = disk
        self._holder: int | None = None
        self._baseline: int | None = None  # `_turnover` at the last trim

    def start(self) -> None:
        """Call this once the disk is mounted."""
        self._baseline = self._turnover()

    def hold_unused(self) -> list[tuple[int, int]]:
        """Reserve the free blocks, and return the largest ranges. Nothing may be writing."""
        with contextlib.suppress(OSError):  # A full or read-only disk has nothing to give back.
            if self._holder is None and self._is_worthwhile():
                space = os.statvfs(self._disk)
                self._holder = os.open(self._disk, os.O_TMPFILE | os.O_WRONLY, 0o600)
                os.posix_fallocate(self._holder, 0, space.f_bavail * space.f_frsize - _SPARE_BYTES)
            if self._holder is not None:
                ranges = sorted(_ranges(self._holder), key=lambda each: each[0] - each[1])
                if ranges:
                    return ranges[:MOST_RANGES]
        self.release()
        return []

    def finish(self) -> None:
        """The host has freed the ranges."""
        self.release()
        os.sync()
        self.start()

    def release(self) -> None:
        if self._holder is not None:
            os.close(self._holder)
            self._holder = None

    def _is_worthwhile(self) -> bool:
        return self._baseline is not None and self._turnover() - self._baseline >= WORTHWHILE_BYTES

    def _turnover(self) -> int:
        """Return a count that rises with each byte that is deleted or overwritten."""
        space, device = os.statvfs(self._disk), self._disk.stat().st_dev
        counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
        return int(counters.split()[6]) * 512 + space.f_bfree * space.f_frsize


def _ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    start = 0
    while True:
        request = _REQUEST.pack(start, 2**64 - 1 - start, 0, 0, _EXTENTS_AT_ONCE, 0)
        answer = bytearray(request + bytes(_EXTENTS_AT_ONCE * _EXTENT.size))
        fcntl.ioctl(descriptor, _FIEMAP, answer)
        if not (found := _REQUEST.unpack_from(answer)[3]):
            return
        extents = answer[_REQUEST.size : _REQUEST.size + found * _EXTENT.size]
        for logical, physical, length, flags in _EXTENT.iter_unpack(extents):
            start = logical + length
            if flags & ~_LAST == _UNWRITTEN:  # Any other flag says that the place is not certain.
                yield physical, physical + length
