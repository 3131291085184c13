"""This process stands in for Firecracker, and maps a memory file as that does."""

import ctypes
import mmap
import os

import pytest

from fleetspec.scheduler.system import files, readahead
from fleetspec.scheduler.system.files import PAGE
from fleetspec.scheduler.system.readahead import BLOCK
from fleetspec.scheduler.system.workers import Workers
from fleetspec.scheduler.vm.guest_memory import GuestMemory

_MAP_FIXED = 0x10
SIZE = 8 * BLOCK


@pytest.fixture
def view(tmp_path):
    with (tmp_path / "memory").open("w+b") as file:
        file.truncate(SIZE)
        with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as view:
            yield view


def discard(address, length):
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    flags = _MAP_FIXED | mmap.MAP_ANONYMOUS | mmap.MAP_PRIVATE
    remap(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


def test_a_page_is_freed_from_its_discard_until_its_next_use(view):
    memory = GuestMemory(os.getpid())
    ((address, extent),) = regions = memory.regions()
    assert (extent, memory.freed(regions)) == ((0, SIZE), [])
    discard(address, 4 * PAGE)
    discard(address + SIZE - 4 * PAGE, 4 * PAGE)
    view[PAGE] = 1
    assert memory.freed(regions) == [(0, PAGE), (2 * PAGE, 4 * PAGE), (SIZE - 4 * PAGE, SIZE)]


def test_the_working_set_is_the_blocks_that_were_used(view):
    memory = GuestMemory(os.getpid())
    view[BLOCK + BLOCK // 2] = view[5 * BLOCK + BLOCK // 2] = 1
    assert memory.touched(memory.regions()) == [(BLOCK, 2 * BLOCK), (5 * BLOCK, 6 * BLOCK)]


def test_reading_ahead_changes_nothing_and_ignores_what_lies_beyond_the_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"x" * 3 * PAGE)
    stamp = files.stamp(path)
    readahead.fetch(path, [(0, BLOCK), (4 * BLOCK, 5 * BLOCK)])
    assert files.stamp(path) == stamp


def test_workers_keep_the_order_and_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    items = iter(range(1000))
    with Workers() as workers:
        results = workers.map(str, items)
        assert [next(results) for _ in range(20)] == [str(number) for number in range(20)]
    assert next(items) < 40
