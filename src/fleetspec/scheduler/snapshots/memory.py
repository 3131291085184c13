"""A memory layer: a sealed file of the pages that differ from the template and earlier layers.

Each frame is a count, that many pairs of start and end, and then those bytes.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.overlay import Batch, Overlay
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import CHUNK, Extent
from fleetspec.scheduler.system.workers import Workers

_COUNT = struct.Struct("<I")
_EXTENT = struct.Struct("<QQ")

_Piece = tuple[Extent, memoryview]


class LayerFile(NamedTuple):
    path: Path
    key: bytes


def seal(overlay: Overlay, extents: list[Extent], target: LayerFile) -> frames.Sealed:
    with overlay.batches(extents) as batches, frames.Writer(*target) as writer:
        writer.add_all(_read_frame, batches)
        return writer.finish()


def unseal(chain: Sequence[LayerFile], target: Path) -> list[Extent]:
    """Write layers, the oldest first, over a copy of their template. Return what they cover."""
    with open(target, "r+b", buffering=0) as memory:

        def apply(frame: tuple[frames.Reader, int]) -> list[Extent]:
            pieces = _pieces(frame[0].at(frame[1]))
            for (start, _), content in pieces:
                files.write_sparsely(memory, content, start)
            return [extent for extent, _ in pieces]

        covered: list[Extent] = []
        for layer in chain:
            with frames.Reader(*layer) as reader, Workers() as workers:
                for extents in workers.map(apply, zip(itertools.repeat(reader), reader.offsets())):
                    covered += extents
    return files.merged(covered)


def merge(chain: Sequence[LayerFile], target: LayerFile) -> tuple[frames.Sealed, int]:
    """Write one layer in place of several, on one core. Also return how much memory it holds."""
    covered: list[Extent] = []
    with frames.Writer(*target) as writer:
        batch: list[_Piece] = []
        size = 0
        for layer in reversed(chain):
            own = []
            for piece in _surviving(layer, covered):
                own.append(piece[0])
                batch.append(piece)
                if (size := size + len(piece[1])) >= CHUNK:
                    writer.add(_frame(batch))
                    batch, size = [], 0
            covered = files.merged([*covered, *own])
        if batch:
            writer.add(_frame(batch))
        return writer.finish(), files.size_of(covered)


def _surviving(layer: LayerFile, superseded: list[Extent]) -> Iterator[_Piece]:
    for frame in frames.unseal(*layer):
        for whole, content in _pieces(frame):
            survivors = files.without([whole], files.near(superseded, whole))
            for start, end in survivors:
                part = content[start - whole[0] : end - whole[0]]
                # A part is copied, because a view would keep its whole frame in memory.
                yield (start, end), memoryview(bytes(part))


def _read_frame(batch: Batch) -> memoryview:
    file, extents = batch
    table = _table(extents)
    frame = memoryview(bytearray(len(table) + files.size_of(extents)))
    frame[: len(table)] = table
    files.read_into(file, extents, frame[len(table) :])
    return frame


def _frame(pieces: list[_Piece]) -> bytes:
    return b"".join([_table([extent for extent, _ in pieces]), *(data for _, data in pieces)])


def _table(extents: list[Extent]) -> bytes:
    return _COUNT.pack(len(extents)) + b"".join(itertools.starmap(_EXTENT.pack, extents))


def _pieces(frame: bytes) -> list[_Piece]:
    view, pieces = memoryview(frame), []
    position = _COUNT.size + _COUNT.unpack_from(frame)[0] * _EXTENT.size
    for start, end in _EXTENT.iter_unpack(view[_COUNT.size : position]):
        pieces.append(((start, end), view[position : position + end - start]))
        position += end - start
    return pieces
