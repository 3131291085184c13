"""The file format of a capture: a header, the driver's own frames, and a summary.

A frame is a one-byte tag, a four-byte length and the payload. The summary is last, and is
followed by its own offset, so a truncated file is refused before anything is loaded.
"""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import msgspec

from fleetspec.contract.record import Record
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Captured

MAX_VALUE_BYTES = 64 << 20  # bytes in one row or key; each is held in memory whole

_MAGIC = b"FSC1"
_FRAME = struct.Struct("<cI")
_OFFSET = struct.Struct("<Q")
_SUMMARY = b"$"


class Summary(Record, frozen=True, kw_only=True):
    family: str
    fingerprint: str
    entries: int


class Fingerprint:
    """Hashes a multiset by summing digests, so order is ignored and duplicates count."""

    def __init__(self) -> None:
        self._sum = 0

    def add(self, scope: bytes, items: Iterable[bytes]) -> None:
        scope = hashlib.sha256(scope).digest()
        self._sum += sum(int.from_bytes(hashlib.sha256(scope + item).digest()) for item in items)

    def __str__(self) -> str:
        return hashlib.sha256(b"%x" % self._sum).hexdigest()


class Writer:
    """Writes a capture, or discards it if `path` is None. An unfinished file is removed."""

    def __init__(self, path: Path | None, family: str) -> None:
        self.path = path
        self._family = family
        self._finished = False
        self._file = open(  # noqa: SIM115
            path or os.devnull, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)
        )
        self._file.write(_MAGIC)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.path and not self._finished:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def add(self, tag: bytes, payload: bytes) -> None:
        self._file.write(_FRAME.pack(tag, len(payload)))
        self._file.write(payload)

    def finish(self, fingerprint: str, entries: int, version: str) -> Captured:
        offset = self._file.tell() if self.path else 0
        summary = Summary(family=self._family, fingerprint=fingerprint, entries=entries)
        self.add(_SUMMARY, msgspec.json.encode(summary))
        self._file.write(_OFFSET.pack(offset))
        self._file.flush()
        self._finished = True
        return Captured(path=str(self.path or ""), fingerprint=fingerprint, version=version)


def summary(path: Path, family: str) -> Summary:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise _damaged("is in no format that this release knows")
        try:
            end = file.seek(-_OFFSET.size, os.SEEK_END)
            start = _OFFSET.unpack(file.read(_OFFSET.size))[0] + _FRAME.size
            file.seek(start)
            found = msgspec.json.decode(file.read(min(max(end - start, 0), 4096)), type=Summary)
        except (OSError, ValueError, OverflowError, msgspec.DecodeError):
            raise _damaged("is cut short") from None
    if found.family != family:
        raise DriverError(
            "invalid",
            f"the capture is of a {found.family} store, and this is a {family} store; "
            "change the spec back, or choose a later checkpoint",
        )
    return found


def frames(path: Path) -> Iterator[tuple[bytes, bytes]]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(len(_MAGIC))
        while len(head := file.read(_FRAME.size)) == _FRAME.size:
            tag, length = _FRAME.unpack(head)
            if tag == _SUMMARY:
                return
            if length > size:
                break
            yield tag, file.read(length)
    raise _damaged("is cut short")


def _damaged(how: str) -> DriverError:
    return DriverError("damaged", f"the capture {how}; choose another checkpoint")
