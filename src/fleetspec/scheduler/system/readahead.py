"""Reads parts of a file into the page cache, in large pieces and without copying them out."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent

BLOCK = 2 * 2**20  # a huge page

_PIECE = 2 * BLOCK
_MADV_POPULATE_READ = 22

# mmap's own madvise holds the GIL while it waits for the disk.
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def fetch(path: Path, wanted: Iterable[Extent]) -> None:
    """Read the wanted blocks that are not cached. A block's first page stands for the rest.

    It is only advice: a kernel that does not take it costs time, and nothing else.
    """
    with open(path, "r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as view:
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        blocks = files.chunks(files.within(list(wanted), [(0, len(view))]), BLOCK)
        if missing := files.merged(each for each in blocks if not _is_cached(address + each[0])):
            _libc.madvise(address, len(view), mmap.MADV_HUGEPAGE)
            _libc.madvise(address, len(view), mmap.MADV_RANDOM)
        for start, end in files.chunks(missing, _PIECE):
            _libc.madvise(address + start, end - start, _MADV_POPULATE_READ)
            # It stays cached, but no longer counts as this process's memory.
            _libc.madvise(address + start, end - start, mmap.MADV_DONTNEED)


def _is_cached(address: int) -> bool:
    flags = ctypes.create_string_buffer(1)
    _libc.mincore(address, files.PAGE, flags)
    return bool(flags.raw[0] & 1)
