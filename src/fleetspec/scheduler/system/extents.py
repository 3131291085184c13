"""Finds the blocks that files share through reflinks."""

import contextlib
import fcntl
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent

_FIEMAP = 0xC020660B
_REQUEST = struct.Struct("=QQIII4x")  # start, length, flags, extents found, room for extents
_EXTENT = struct.Struct("=QQQ16xI12x")  # logical start, physical start, length, flags
_LAST, _SHARED = 0x1, 0x2000
_AT_ONCE = 512


def shared(paths: Iterable[Path]) -> list[Extent]:
    """Return the places on the device that these files share with any other."""
    return files.merged(extent for path in paths for extent in _shared_extents(path))


def _shared_extents(path: Path) -> Iterator[Extent]:
    """A file that is gone, or cannot be mapped, has none."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start, flags = 0, 0
        while not flags & _LAST:
            buffer = bytearray(_REQUEST.pack(start, 2**62, 0, 0, _AT_ONCE))
            buffer += bytes(_EXTENT.size * _AT_ONCE)
            fcntl.ioctl(file, _FIEMAP, buffer)
            if not (found := _REQUEST.unpack_from(buffer)[3]):
                return
            table = buffer[_REQUEST.size : _REQUEST.size + found * _EXTENT.size]
            for logical, physical, length, flags in _EXTENT.iter_unpack(table):
                start = logical + length
                if flags & _SHARED:
                    yield physical, physical + length
