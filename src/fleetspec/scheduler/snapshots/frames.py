"""A sealed file: a header, then frames that are each compressed and encrypted.

Every file has its own key, made from the instance's key and a random salt. A frame's nonce is
its offset, so frames can be read in any order but not moved.
"""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.system.errors import OperationError

_MAGIC = b"FSS1"
_SALT_LENGTH = 16
_HEADER_LENGTH = len(_MAGIC) + _SALT_LENGTH
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Sealed:
    sha256: str
    size: int


class Writer:
    def __init__(self, path: Path, key: bytes) -> None:
        salt = os.urandom(_SALT_LENGTH)
        self._cipher = AESGCM(derive(key, "payload", salt))
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._digest = hashlib.sha256()
        self._size = 0
        self._file = path.open("xb")
        self._write(_MAGIC + salt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def add(self, content: bytes) -> tuple[int, int]:
        """Append a frame, and return its offset and length."""
        offset = self._size
        sealed = self._cipher.encrypt(_nonce(offset), self._compressor.compress(content), None)
        self._write(_LENGTH.pack(len(sealed)))
        self._write(sealed)
        return offset, self._size - offset

    def finish(self) -> Sealed:
        self._file.flush()
        os.fsync(self._file.fileno())
        return Sealed(self._digest.hexdigest(), self._size)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._digest.update(data)
        self._size += len(data)


class Reader:
    def __init__(self, path: Path, key: bytes) -> None:
        self._path = path
        self._file = path.open("rb")
        salt = self._file.read(_HEADER_LENGTH)[len(_MAGIC) :]
        self._cipher = AESGCM(derive(key, "payload", salt))
        self._decompressor = zstandard.ZstdDecompressor()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[bytes]:
        offset = _HEADER_LENGTH
        size = os.fstat(self._file.fileno()).st_size
        while offset < size:
            frame = self.at(offset)
            offset = self._file.tell()
            yield frame

    def at(self, offset: int) -> bytes:
        self._file.seek(offset)
        try:
            (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
            compressed = self._cipher.decrypt(_nonce(offset), self._file.read(length), None)
        except (InvalidTag, struct.error):
            message = f"{self._path} does not open at byte {offset}"
            raise OperationError("damaged", message) from None
        return self._decompressor.decompress(compressed)


def seal(path: Path, key: bytes, frames: Iterable[bytes]) -> Sealed:
    with Writer(path, key) as writer:
        for frame in frames:
            writer.add(frame)
        return writer.finish()


def unseal(path: Path, key: bytes) -> Iterator[bytes]:
    with Reader(path, key) as reader:
        yield from reader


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
