"""A checkpoint's disk: an index of blocks, which lie in its own pack or in earlier ones."""

import collections
import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fleetspec.scheduler.snapshots import digests, frames
from fleetspec.scheduler.system import files

_ENTRY = struct.Struct("<I32s8sQI")
_ENTRIES_PER_FRAME = 4096
# A pack stays while any block in it is needed. Below this share in use, the blocks that remain
# are stored again, so that the pack can go with the checkpoints that made it.
_WORTH_SHARING = 0.25
_SMALL_PACK = 2**20


class _Entry(NamedTuple):
    number: int
    digest: bytes
    pack: bytes
    offset: int
    length: int


@dataclass(frozen=True)
class SealedDisk:
    digest: str
    index: frames.Sealed
    pack: frames.Sealed
    packs_used: set[str]


def seal(disk: Path, index: Path, pack: Path, key: bytes, earlier_index: Path | None) -> SealedDisk:
    """Store the blocks that differ from the earlier checkpoint. A pack's name is 16 hex digits."""
    earlier = _reusable(earlier_index, pack.parent, key) if earlier_index else iter(())
    used: set[str] = set()

    def entries(writer: frames.Writer) -> Iterator[_Entry]:
        known = next(earlier, None)
        for number, block in digests.blocks(disk):
            digest = hashlib.sha256(block).digest()
            while known is not None and known.number < number:
                known = next(earlier, None)
            if known is not None and (known.number, known.digest) == (number, digest):
                entry = known
            else:
                entry = _Entry(number, digest, bytes.fromhex(pack.name), *writer.add(block))
            used.add(entry.pack.hex())
            yield entry

    with frames.Writer(pack, key) as writer:
        sealed_index = frames.seal(index, key, _framed(entries(writer)))
        sealed_pack = writer.finish()
    listed = ((entry.number, entry.digest) for entry in _entries(index, key))
    whole = digests.of_blocks(disk.stat().st_size, listed)
    return SealedDisk(whole, sealed_index, sealed_pack, used)


def unseal(index: Path, packs: Path, key: bytes, size: int, target: Path) -> None:
    with open(target, "wb", buffering=0) as disk:
        disk.truncate(size)
        for pack, entries in itertools.groupby(_entries(index, key), lambda entry: entry.pack):
            with frames.Reader(packs / pack.hex(), key) as reader:
                for entry in entries:
                    files.write_at(disk, reader.at(entry.offset), entry.number * digests.BLOCK)


def _entries(index: Path, key: bytes) -> Iterator[_Entry]:
    for frame in frames.unseal(index, key):
        yield from map(_Entry._make, _ENTRY.iter_unpack(frame))


def _reusable(index: Path, packs: Path, key: bytes) -> Iterator[_Entry]:
    in_use: collections.Counter[bytes] = collections.Counter()
    for entry in _entries(index, key):
        in_use[entry.pack] += entry.length
    worthwhile = {
        pack
        for pack, length in in_use.items()
        if length >= _WORTH_SHARING * ((packs / pack.hex()).stat().st_size - _SMALL_PACK)
    }
    return (entry for entry in _entries(index, key) if entry.pack in worthwhile)


def _framed(entries: Iterable[_Entry]) -> Iterator[bytes]:
    packed = (_ENTRY.pack(*entry) for entry in entries)
    while frame := b"".join(itertools.islice(packed, _ENTRIES_PER_FRAME)):
        yield frame
