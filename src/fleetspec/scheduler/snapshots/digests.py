"""Digests of files, and a cache of them for the large files that seldom change."""

import contextlib
import errno
import hashlib
import math
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

BLOCK = 65536

_ZEROS = bytes(BLOCK)
_NUMBER = struct.Struct("<Q")
# File systems report a bad sector, a bad checksum and a corrupt structure with the last three.
_UNREADABLE = (errno.ENOENT, errno.EIO, errno.EBADMSG, errno.EUCLEAN)


def of_file(path: Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each block that is not all zeros, with its number. Holes are not read."""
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
    """Hash a file without reading its holes. Written zeros and holes give the same digest."""

    def block_digests() -> Iterator[tuple[int, bytes]]:
        for number, block in blocks(path):
            if not wanted():
                raise InterruptedError
            yield number, hashlib.sha256(block).digest()

    return of_blocks(path.stat().st_size, block_digests())


def still_matches(
    path: Path,
    digest: str,
    bytes_per_second: float = math.inf,
    wanted: Callable[[], bool] = lambda: True,
) -> bool:
    """Hash what the storage holds, not what is cached. A file that cannot be read does not match.

    Raises InterruptedError once `wanted` returns False.
    """

    def paced() -> bool:
        time.sleep(BLOCK / bytes_per_second)
        return wanted()

    try:
        _drop_from_cache(path)
        found = of_sparse(path, paced)
        _drop_from_cache(path)  # or a scrub would push out what running agents use
        return found == digest
    except OSError as error:
        if error.errno not in _UNREADABLE:
            raise
        return False


def require(path: Path, expected: str, digest_of: Callable[[Path], str] = of_file) -> None:
    try:
        if digest_of(path) != expected:
            raise OperationError("damaged", f"{path} does not match its recorded SHA-256")
    except FileNotFoundError:
        raise OperationError("damaged", f"{path} is missing") from None


def _drop_from_cache(path: Path) -> None:
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class _Recheck(msgspec.Struct, frozen=True):
    """The result of hashing a file again although its stamp had not changed."""

    stamp: str
    at: float
    sound: bool


class Remembered:
    """Digests of templates and artifacts. A file is hashed again whenever its stamp changes.

    A file that rots keeps its stamp. `recheck` finds that, and `require_all` then refuses the
    file. `of` still gives the sound digest, so that backups go on naming the sound copy.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / "digests.v1.json"
        self._hashing = threading.Lock()
        self._known: dict[str, tuple[str, str]] = {}
        with contextlib.suppress(OSError, ValueError):
            kind = dict[str, tuple[str, str]]
            self._known = msgspec.json.decode(self._path.read_bytes(), type=kind)
        self._rechecks_path = root / "rechecks.v1.json"
        self._noting = threading.Lock()
        self._rechecks: dict[str, _Recheck] = {}
        with contextlib.suppress(OSError, ValueError):
            stored = self._rechecks_path.read_bytes()
            self._rechecks = msgspec.json.decode(stored, type=dict[str, _Recheck])

    def of(self, path: Path) -> str:
        if digest := self._recall(path):
            return digest
        # Files are hashed one at a time, so that concurrent wakes hash their template once.
        with self._hashing:
            return self._recall(path) or self._learn(path)

    def require_all(self, expected: dict[Path, str], *, afresh: bool = False) -> None:
        for path, digest in expected.items():
            require(path, digest, self.of)
            if not (self.recheck(path) if afresh else self._is_sound(path)):
                raise OperationError("damaged", f"{path} does not match its recorded SHA-256")

    def due(self, before: float) -> list[Path]:
        """Return the files that were last hashed before that time, and the damaged ones."""
        found = []
        for path in map(Path, self._known):
            with contextlib.suppress(OSError):  # it was collected
                last = self._last_recheck(path)
                hashed = last.at if last else path.stat().st_ctime
                if self._recall(path) and (hashed < before or not self._is_sound(path)):
                    found.append(path)
        return found

    def damaged(self) -> list[Path]:
        failed = (Path(name) for name, last in self._rechecks.items() if not last.sound)
        return [path for path in failed if not self._is_sound(path)]

    def recheck(self, path: Path, bytes_per_second: float = math.inf) -> bool:
        """Hash a file again, remember the result, and return False if the file has rotted."""
        stamp, digest = self._known.get(str(path), ("", ""))
        result = _Recheck(stamp, time.time(), still_matches(path, digest, bytes_per_second))
        with self._noting:
            kept = {name: last for name, last in self._rechecks.items() if name in self._known}
            self._rechecks = {**kept, str(path): result}
            with contextlib.suppress(OSError):  # on a full disk, it holds until a restart
                files.replace(self._rechecks_path, msgspec.json.encode(self._rechecks))
        return self._is_sound(path)

    def _is_sound(self, path: Path) -> bool:
        last = self._last_recheck(path)
        return last is None or last.sound

    def _last_recheck(self, path: Path) -> _Recheck | None:
        """A result lapses when its file is replaced or removed."""
        last = self._rechecks.get(str(path))
        with contextlib.suppress(FileNotFoundError):
            return last if last and last.stamp == files.stamp(path) else None
        return None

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
