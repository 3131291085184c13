"""The sealed files of one instance's write log. The methods that take a key block.

Each batch is first a loose file, `FIRST-LAST.loose`. Loose files are merged into a segment,
`FIRST-LAST-RANDOM`, which never changes, and so travels like a checkpoint's files.
"""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from fleetspec.contract.record import Record
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id

LOG = "log"

_NAME = re.compile(r"(\d+)-(\d+)(\.loose|-[0-9a-f]+)")
_MOST_LOOSE_FILES = 64
_MOST_LOOSE_BYTES = 2**19


class Batch(Record, frozen=True, kw_only=True):
    """Entries that were appended together."""

    format: int = 1
    id: str  # of the guest's request
    first: int
    previous: int  # the last entry before it; the indexes between the two are restores'
    at: float
    entries: tuple[str, ...]

    @property
    def last(self) -> int:
        return self.first + len(self.entries) - 1


class _File(NamedTuple):
    first: int
    last: int
    name: str
    size: int

    @property
    def is_loose(self) -> bool:
        return self.name.endswith(".loose")


class LogFiles:
    def __init__(self, instance_directory: Path) -> None:
        self._directory = instance_directory / LOG
        self.lock = asyncio.Lock()  # It is taken after the instance's lock, or without that.

    @functools.cached_property
    def _files(self) -> tuple[_File, ...]:
        found: list[_File] = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._directory) as entries:
            for entry in entries:
                if named := _NAME.fullmatch(entry.name):
                    found.append(_described(int(named[1]), int(named[2]), Path(entry)))
        kept: list[_File] = []
        for file in sorted(found, key=lambda each: (each.first, -each.last, each.is_loose)):
            if kept and file.last <= kept[-1].last:
                (self._directory / file.name).unlink()  # A crash ended its merge.
            else:
                kept.append(file)
        return tuple(kept)

    @property
    def last(self) -> int:
        return self._files[-1].last if self._files else 0

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files)

    @property
    def names(self) -> list[str]:
        """The files' paths in the instance's directory."""
        return [f"{LOG}/{file.name}" for file in self._files]

    def has(self, wanted: range) -> bool:
        """Only the oldest files are ever trimmed, so reading finds any other gap."""
        return bool(self._files) and self._files[0].first <= wanted.start

    def add(self, batches: Iterable[Batch], key: bytes) -> None:
        for batch in batches:
            name = f"{batch.first}-{batch.last}.loose"
            self._files += (self._write(batch.first, batch.last, name, [batch], key),)
            loose = [file.size for file in self._files if file.is_loose]
            if len(loose) >= _MOST_LOOSE_FILES or sum(loose) >= _MOST_LOOSE_BYTES:
                with contextlib.suppress(OSError, OperationError):  # The batch is safe anyway.
                    self.merge(key)

    def merge(self, key: bytes) -> None:
        """Leave no loose file."""
        if loose := [file for file in self._files if file.is_loose]:
            first, last = loose[0].first, loose[-1].last
            batches = self.read(first - 1, key)
            merged = self._write(first, last, f"{first}-{last}-{new_id()}", batches, key)
            self._files = (*self._files[: -len(loose)], merged)
            for file in loose:
                (self._directory / file.name).unlink()

    def read(self, after: int, key: bytes) -> Iterator[Batch]:
        """Yield the batches that have an entry above `after`."""
        for file in self._files:
            path = self._directory / file.name
            for frame in frames.unseal(path, key) if file.last > after else ():
                if (batch := msgspec.msgpack.decode(frame, type=Batch)).last > after:
                    yield batch

    def trim(self, through: int, size: int = 0) -> bool:
        """Delete old files, with no entry above `through`, down to `size`. Say if any went."""
        before, excess = len(self._files), self.size - size
        while excess > 0 and self._files[0].last <= through:
            oldest, self._files = self._files[0], self._files[1:]
            (self._directory / oldest.name).unlink(missing_ok=True)
            excess -= oldest.size
        return len(self._files) < before

    def _write(
        self, first: int, last: int, name: str, batches: Iterable[Batch], key: bytes
    ) -> _File:
        if not self._directory.exists():
            self._directory.mkdir()
            files.sync(self._directory.parent)
        partial, path = self._directory / "partial", self._directory / name
        partial.unlink(missing_ok=True)
        frames.seal(partial, key, map(msgspec.msgpack.encode, batches))
        partial.rename(path)
        try:
            files.sync(self._directory)
        except OSError:
            path.unlink()  # The next batch takes the same indexes.
            raise
        return _described(first, last, path)


def _described(first: int, last: int, path: Path) -> _File:
    return _File(first, last, path.name, max(path.stat().st_size, files.PAGE))
