"""A running VM's memory in files: the one that it has mapped, under the pages changed since."""

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import CHUNK, PAGE, Extent
from fleetspec.scheduler.system.workers import Workers

Batch = tuple[BinaryIO, list[Extent]]  # extents, and the file to read them from

_UNEQUAL = re.compile(b"\0+")


@dataclass(frozen=True)
class Overlay:
    loaded: Path  # It must never change while the VM runs.
    changed: Path | None  # None before the first snapshot, and after an interrupted one
    dirty: list[Extent]  # where `changed` covers `loaded`

    @contextlib.contextmanager
    def batches(self, extents: list[Extent]) -> Iterator[list[Batch]]:
        """Open the files, and yield which of them holds each of the extents."""
        parts = [(self.loaded, files.without(extents, self.dirty))]
        if self.changed:
            parts.append((self.changed, files.within(extents, self.dirty)))
        with contextlib.ExitStack() as stack:
            opened = [(stack.enter_context(files.open_regular(path)), own) for path, own in parts]
            yield [(file, batch) for file, own in opened for batch in files.batches(own)]


def absorb(
    before: Overlay, new: Path, changed: Path, freed: list[Extent], *, diff: bool
) -> list[Extent]:
    """Merge the memory file that Firecracker just wrote into `changed`. Return what it changes.

    `freed` are pages that have become zeros, which a diff may lack. `new` and `changed` are on one
    file system.
    """
    whole = [(0, before.loaded.stat().st_size)]
    with files.open_regular(new, "r+b") as latest:
        # Asked before any read, since a read can make a hole look like data.
        written = files.merged([*files.data_extents(latest), *freed]) if diff else whole
        # A page can be dirty and unchanged: KVM marks those that it had to read from the disk.
        comparer = _Comparer(latest)
        with before.batches(files.within(written, whole)) as batches, Workers() as workers:
            found = workers.map(comparer.differing, batches)
            unknown = [] if before.changed else before.dirty
            fresh = files.merged(itertools.chain(unknown, *found))
        if diff and before.changed == changed:
            with files.open_regular(changed, "r+b") as old:
                files.patch(latest, old, fresh)
            new.unlink()
            return fresh
        if diff and before.changed:
            with files.open_regular(before.changed) as old:
                files.patch(old, latest, files.without(before.dirty, written))
    if before.changed:
        before.changed.unlink()
    os.replace(new, changed)
    return fresh


class _Comparer(threading.local):
    """Each thread has its own buffers and reuses them, since new memory costs more than a read."""

    def __init__(self, latest: BinaryIO) -> None:
        self._latest = latest
        self._now, self._then = bytearray(CHUNK), memoryview(bytearray(CHUNK))
        self._pages_then = [self._then[start : start + PAGE] for start in range(0, CHUNK, PAGE)]

    def differing(self, batch: Batch) -> list[Extent]:
        earlier, extents = batch
        files.read_into(self._latest, extents, memoryview(self._now))
        files.read_into(earlier, extents, self._then)
        # This compares each page in place, with no loop in Python.
        starts = range(0, files.size_of(extents), PAGE)
        equal = bytes(map(self._now.startswith, self._pages_then, starts))
        found, first = [], 0
        for start, end in extents:
            origin, last = start - first * PAGE, first + (end - start) // PAGE
            for run in _UNEQUAL.finditer(equal, first, last):
                found.append((origin + run.start() * PAGE, origin + run.end() * PAGE))
            first = last
        return found
