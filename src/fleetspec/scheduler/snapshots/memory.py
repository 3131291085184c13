"""A VM's memory as the pages that differ from its template.

Each frame is a count, that many pairs of start and end, and then those bytes.
"""

import heapq
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.system import files, readahead
from fleetspec.scheduler.system.files import CHUNK, PAGE, Extent

_COUNT = struct.Struct("<I")
_EXTENT = struct.Struct("<QQ")

_KERNEL = (16 * 2**20, 48 * 2**20)

_Piece = tuple[int, bytes]


@dataclass(frozen=True)
class Layers:
    """Where a VM's pages are. Each layer covers those named before it."""

    template: Path
    loaded: Path  # the file that the VM has mapped, which must never change
    inherited: list[Extent]  # where that differs from the template
    changed: Path
    dirty: list[Extent]  # what the VM has written since it was loaded


def absorb(
    new: Path, changed: Path, earlier: Path | None, dirty: list[Extent], *, diff: bool
) -> list[Extent]:
    """Merge the memory file that Firecracker just wrote with the `earlier` one into `changed`.

    Return the dirty extents. `new` and `changed` are on one file system.
    """
    with files.open_regular(new, "r+b") as latest:
        # Asked before any read, since a read can make a hole look like data.
        written = files.data_extents(latest) if diff else [(0, os.fstat(latest.fileno()).st_size)]
        if diff and earlier == changed:
            with files.open_regular(changed, "r+b") as old:
                files.copy_extents(latest, old, written)
            new.unlink()
        else:
            if diff and earlier:
                with files.open_regular(earlier) as old:
                    files.copy_extents(old, latest, files.without(dirty, written))
            new.replace(changed)
    return files.merged([*dirty, *written])


def seal(layers: Layers, path: Path, key: bytes) -> frames.Sealed:
    with (
        open(layers.template, "rb", buffering=0) as template,
        open(layers.loaded, "rb", buffering=0) as loaded,
        files.open_regular(layers.changed) as changed,
    ):
        untouched = files.chunks(files.without(layers.inherited, layers.dirty))
        pieces = heapq.merge(
            ((chunk[0], files.read_at(loaded, chunk)) for chunk in untouched),
            _differing(changed, template, layers.dirty),
        )
        return frames.seal(path, key, _framed(pieces))


def unseal(path: Path, key: bytes, template: Path | None, target: Path) -> list[Extent]:
    """Build the whole memory file. Return where it differs from the template.

    With no `template`, the target is a cached copy of it already.
    """
    shares_blocks = template is not None and files.clone(template, target)
    extents = []
    with open(target, "r+b", buffering=0) as memory:
        # A clone starts with nothing cached, and a guest faults its pages in one at a time.
        # What it needs first is its kernel, and what lies around the pages that it changed.
        unread = files.data_extents(memory) if shares_blocks else []
        unread = readahead.around(memory, [_KERNEL], unread)
        for frame in frames.unseal(path, key):
            view = memoryview(frame)
            position = _COUNT.size + _COUNT.unpack_from(frame)[0] * _EXTENT.size
            table = list(_EXTENT.iter_unpack(view[_COUNT.size : position]))
            unread = readahead.around(memory, table, unread)
            for start, end in table:
                files.write_at(memory, view[position : position + end - start], start)
                position += end - start
            extents += table
    return files.merged(extents)


def _differing(changed: BinaryIO, template: BinaryIO, dirty: list[Extent]) -> Iterator[_Piece]:
    for chunk in files.chunks(dirty):
        now, then = files.read_at(changed, chunk), files.read_at(template, chunk)
        if now == then:
            continue
        pages = (
            (offset, offset + PAGE)
            for offset in range(0, len(now), PAGE)
            if now[offset : offset + PAGE] != then[offset : offset + PAGE]
        )
        for start, end in files.merged(pages):
            yield chunk[0] + start, now[start:end]


def _framed(pieces: Iterable[_Piece]) -> Iterator[bytes]:
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[1])
        if size >= CHUNK:
            yield _frame(batch)
            batch, size = [], 0
    if batch:
        yield _frame(batch)


def _frame(batch: list[_Piece]) -> bytes:
    extents = files.merged((start, start + len(data)) for start, data in batch)
    table = [_COUNT.pack(len(extents)), *(_EXTENT.pack(*extent) for extent in extents)]
    return b"".join([*table, *(data for _, data in batch)])
