"""A blob is a file of a template or an artifact, sealed to leave the host.

Its key and its name derive from its digest, which only sealed exports hold. So equal files are
stored once, and only someone who knows a file's digest can open its blob.
"""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path

from fleetspec.scheduler.snapshots import digests, frames
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

_NUMBER = struct.Struct("<Q")
# Each extent makes every clone slower, so small holes are filled.
_SMALLEST_HOLE = 4 * 2**20


def name(digest: str) -> str:
    return derive(digest.encode(), "blob-name").hex()


def seal(source: Path, digest: str, target: Path) -> None:
    """Refuses a file that has rotted, because its blob would take the name of the sound one."""
    size, read = source.stat().st_size, []

    def content() -> Iterator[bytes]:
        yield _NUMBER.pack(size)
        for number, block in digests.blocks(source):
            read.append((number, hashlib.sha256(block).digest()))
            yield _NUMBER.pack(number) + block

    frames.seal(target, _key(digest), content())
    if digests.of_blocks(size, read) != digest:
        target.unlink()
        raise OperationError("damaged", f"{source} does not match its recorded SHA-256")


def unseal(source: Path, digest: str, target: Path) -> None:
    content, end = frames.unseal(source, _key(digest)), 0
    with open(target, "wb", buffering=0) as file:
        file.truncate(_NUMBER.unpack(next(content, bytes(_NUMBER.size)))[0])
        for frame in content:
            start = _NUMBER.unpack_from(frame)[0] * digests.BLOCK
            if 0 < start - end < _SMALLEST_HOLE:
                files.write_at(file, bytes(start - end), end)
            files.write_at(file, memoryview(frame)[_NUMBER.size :], start)
            end = start + digests.BLOCK
    digests.require(target, digest, digests.of_sparse)


def _key(digest: str) -> bytes:
    return derive(digest.encode(), "blob")
