"""Reads parts of a file into the page cache, in large pieces and without copying them out."""

import ctypes
import mmap
from collections.abc import Iterable
from typing import BinaryIO

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent

_HUGE_PAGE = 2 * 2**20
_PIECE = 2 * _HUGE_PAGE
_MADV_POPULATE_READ = 22

# mmap's own madvise holds the GIL while it waits for the disk.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def around(file: BinaryIO, wanted: Iterable[Extent], unread: list[Extent]) -> list[Extent]:
    """Read the huge pages that `wanted` touches, if they are `unread`. Return those still unread.

    It is only advice: a kernel that does not take it costs time, and nothing else.
    """
    touched = files.merged((a - a % _HUGE_PAGE, b + -b % _HUGE_PAGE) for a, b in wanted)
    left = files.without(unread, touched)
    if left != unread:
        with mmap.mmap(file.fileno(), 0) as view:
            address = ctypes.addressof(ctypes.c_char.from_buffer(view))
            _madvise(address, len(view), mmap.MADV_HUGEPAGE)
            _madvise(address, len(view), mmap.MADV_RANDOM)
            for start, end in files.chunks(files.without(unread, left), _PIECE):
                _madvise(address + start, end - start, _MADV_POPULATE_READ)
                # It stays cached, but no longer counts as this process's memory.
                _madvise(address + start, end - start, mmap.MADV_DONTNEED)
    return left
