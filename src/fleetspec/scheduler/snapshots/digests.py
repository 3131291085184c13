"""Digests of files, and a memory of them for the large ones that seldom change."""

import contextlib
import hashlib
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.refusal import Refused

BLOCK = 65536

_ZEROS = bytes(BLOCK)
_NUMBER = struct.Struct("<Q")


def of_file(path: Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each block that is not all zeros, with its number. Holes are not read."""
    with open(path, "rb", buffering=0) as file:
        aligned = files.merged(
            (start - start % BLOCK, end + -end % BLOCK) for start, end in files.data_extents(file)
        )
        for extent in files.chunks(aligned, BLOCK):
            block = files.read_at(file, extent)
            if not _ZEROS.startswith(block):
                yield extent[0] // BLOCK, block


def of_blocks(size: int, block_digests: Iterable[tuple[int, bytes]]) -> str:
    digest = hashlib.sha256(_NUMBER.pack(size))
    for number, block_digest in block_digests:
        digest.update(_NUMBER.pack(number) + block_digest)
    return digest.hexdigest()


def of_sparse(path: Path, wanted: Callable[[], bool] = lambda: True) -> str:
    """The same whether zeros are holes or not, and as quick as the data in the file is small."""

    def block_digests() -> Iterator[tuple[int, bytes]]:
        for number, block in blocks(path):
            if not wanted():
                raise InterruptedError
            yield number, hashlib.sha256(block).digest()

    return of_blocks(path.stat().st_size, block_digests())


def require(path: Path, expected: str, digest_of: Callable[[Path], str] = of_file) -> None:
    try:
        if digest_of(path) != expected:
            raise Refused("damaged", f"{path} does not match its recorded SHA-256")
    except FileNotFoundError:
        raise Refused("damaged", f"{path} is missing") from None


class Remembered:
    """Digests of templates and artifacts. A file is hashed again whenever its stamp changes."""

    def __init__(self, root: Path) -> None:
        self._path = root / "digests.v1.json"
        self._hashing = threading.Lock()
        self._known: dict[str, tuple[str, str]] = {}
        with contextlib.suppress(OSError, ValueError):
            kind = dict[str, tuple[str, str]]
            self._known = msgspec.json.decode(self._path.read_bytes(), type=kind)

    def of(self, path: Path) -> str:
        if digest := self._recall(path):
            return digest
        # One at a time, so that a herd of wakes hashes their template once.
        with self._hashing:
            return self._recall(path) or self._learn(path)

    def require_all(self, expected: dict[Path, str], *, afresh: bool = False) -> None:
        for path, digest in expected.items():
            require(path, digest, of_sparse if afresh else self.of)

    def _recall(self, path: Path) -> str | None:
        stamp, digest = self._known.get(str(path), ("", None))
        return digest if stamp == files.stamp(path) else None

    def _learn(self, path: Path) -> str:
        stamp = files.stamp(path)
        digest = of_sparse(path)
        known = {name: entry for name, entry in self._known.items() if os.path.exists(name)}
        self._known = {**known, str(path): (stamp, digest)}
        with contextlib.suppress(OSError):
            files.replace(self._path, msgspec.json.encode(self._known), durable=False)
        return digest
