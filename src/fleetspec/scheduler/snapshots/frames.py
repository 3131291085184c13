"""A sealed file: a header, then frames that are each compressed and encrypted.

Every file has its own key, made from the instance's key and a random salt. A frame's nonce is
its offset, so frames can be read in any order but not moved.
"""

import hashlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.workers import Item, Workers

_MAGIC = b"FSS1"
_SALT_LENGTH = 16
_HEADER_LENGTH = len(_MAGIC) + _SALT_LENGTH
_LENGTH = struct.Struct("<I")
_TAG_LENGTH = 16
_LEVEL = 1
_FLUSH_BYTES = 16 * 2**20

Content = bytes | memoryview


@dataclass(frozen=True)
class Sealed:
    sha256: str
    size: int


class Writer:
    def __init__(self, path: Path, key: bytes) -> None:
        salt = os.urandom(_SALT_LENGTH)
        self._cipher = AESGCM(derive(key, "payload", salt))
        self._compressor = zstandard.ZstdCompressor(level=_LEVEL)
        self._digest = hashlib.sha256(_MAGIC + salt)
        self._size = _HEADER_LENGTH
        self._file = path.open("xb", buffering=0)
        files.write_at(self._file, _MAGIC + salt, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def add(self, content: bytes) -> tuple[int, int]:
        """Append a frame, and return its offset and length."""
        offset = self._size
        self._digest.update(self._write(self._place(self._compressor.compress(content))))
        return offset, self._size - offset

    def add_all(self, read: Callable[[Item], Content], items: Iterable[Item]) -> None:
        """Append a frame for each item. All but the hashing runs on every core."""
        with Workers() as workers:
            compressed = workers.map(lambda item: zstandard.compress(read(item), _LEVEL), items)
            for frame in workers.map(self._write, map(self._place, compressed)):
                self._digest.update(frame)

    def finish(self) -> Sealed:
        os.fsync(self._file.fileno())
        return Sealed(self._digest.hexdigest(), self._size)

    def _place(self, compressed: bytes) -> tuple[int, bytes]:
        offset = self._size
        self._size += _LENGTH.size + len(compressed) + _TAG_LENGTH
        return offset, compressed

    def _write(self, placed: tuple[int, bytes]) -> memoryview:
        offset, compressed = placed
        frame = memoryview(bytearray(_LENGTH.size + len(compressed) + _TAG_LENGTH))
        _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
        self._cipher.encrypt_into(_nonce(offset), compressed, None, frame[_LENGTH.size :])
        files.write_at(self._file, frame, offset)
        if offset // _FLUSH_BYTES != (offset + len(frame)) // _FLUSH_BYTES:
            # This starts the writeback, so that the final fsync has little left to wait for.
            os.posix_fadvise(self._file.fileno(), 0, offset, os.POSIX_FADV_DONTNEED)
        return frame


class Reader:
    """Every byte that it reads is authenticated. It is safe to use from several threads."""

    def __init__(self, path: Path, key: bytes) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0)
        self._size = os.fstat(self._file.fileno()).st_size
        header = self._file.read(_HEADER_LENGTH)
        # A damaged magic number stays in the salt, so that no frame opens.
        self._cipher = AESGCM(derive(key, "payload", header.removeprefix(_MAGIC)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def offsets(self) -> Iterator[int]:
        offset = _HEADER_LENGTH
        while offset < self._size:
            yield offset
            offset = self._extent(offset)[1]

    def at(self, offset: int) -> bytes:
        sealed = files.read_at(self._file, self._extent(offset))
        try:
            return zstandard.decompress(self._cipher.decrypt(_nonce(offset), sealed, None))
        except InvalidTag:
            raise self._damage(offset) from None

    def _extent(self, offset: int) -> files.Extent:
        start = offset + _LENGTH.size
        end = start + int.from_bytes(files.read_at(self._file, (offset, start)), "little")
        if end > self._size:
            raise self._damage(offset)
        return start, end

    def _damage(self, offset: int) -> OperationError:
        return OperationError("damaged", f"{self._path} does not open at byte {offset}")


def seal(path: Path, key: bytes, frames: Iterable[bytes]) -> Sealed:
    with Writer(path, key) as writer:
        for frame in frames:
            writer.add(frame)
        return writer.finish()


def unseal(path: Path, key: bytes) -> Iterator[bytes]:
    with Reader(path, key) as reader:
        yield from map(reader.at, reader.offsets())


def seal_small(content: bytes, key: bytes) -> bytes:
    """Seal one frame in memory."""
    salt = os.urandom(_SALT_LENGTH)
    cipher = AESGCM(derive(key, "small", salt))
    return _MAGIC + salt + cipher.encrypt(_nonce(0), zstandard.compress(content), None)


def unseal_small(sealed: bytes, key: bytes) -> bytes:
    cipher = AESGCM(derive(key, "small", sealed[len(_MAGIC) : _HEADER_LENGTH]))
    try:
        return zstandard.decompress(cipher.decrypt(_nonce(0), sealed[_HEADER_LENGTH:], None))
    except InvalidTag:
        raise ValueError("it is damaged, or under another key") from None


def _nonce(offset: int) -> bytes:
    return offset.to_bytes(12, "little")
