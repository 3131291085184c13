"""Keeps recent sleepers' whole memory files, so that their wakes unseal nothing.

The layers stay the authority. A ready file is plaintext, so it lies on the volume that holds its
instance's plaintext disk, and outside the directory that is backed up. It is never made durable,
and does not outlast the scheduler.
"""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.storage import Storage

LARGEST_SHARE = 0.1  # of the volume


@dataclass(frozen=True)
class _Ready:
    snapshot: str
    stamp: str
    covered: list[Extent]  # where it differs from the template
    size: int
    expires: float


class ReadyFiles:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._ready: dict[str, _Ready] = {}  # by instance id, the oldest first

    def path(self, instance_id: str) -> Path:
        return self._storage.scratch_file(f"ready-{instance_id}")

    def add(self, instance_id: str, snapshot: str, covered: list[Extent], seconds: float) -> None:
        """Vouch that the file at `path` now holds the memory of that sleep snapshot."""
        path = self.path(instance_id)
        size, expires = path.stat().st_blocks * 512, time.monotonic() + seconds
        self._ready[instance_id] = _Ready(snapshot, files.stamp(path), covered, size, expires)

    def has(self, instance_id: str) -> bool:
        return instance_id in self._ready

    def take(self, instance_id: str, snapshot: str, target: Path) -> list[Extent] | None:
        """Move an untouched ready file to `target`, and return where it differs from its template.

        It is safe to call from a thread that works under the instance's lock.
        """
        path = self.path(instance_id)
        if ready := self._ready.pop(instance_id, None):
            with contextlib.suppress(FileNotFoundError):
                if (ready.snapshot, ready.stamp) == (snapshot, files.stamp(path)):
                    path.replace(target)
                    return ready.covered
                path.unlink()
        return None

    def drop(self, instance_id: str, *, unless: str | None = None) -> None:
        """Discard an instance's ready file, unless it is of the named snapshot."""
        ready = self._ready.get(instance_id)
        if ready and ready.snapshot != unless and self._ready.pop(instance_id, None):
            self._storage.discard(self.path(instance_id))

    def erase(self, instance_id: str) -> None:
        """Delete an instance's ready file at once, without the trash."""
        self._ready.pop(instance_id, None)
        self.path(instance_id).unlink(missing_ok=True)

    def room(self, reserve: int) -> int:
        """The bytes that more ready files may take. They leave twice the reserve free."""
        free, total = self._storage.free_and_total()
        return min(int(total * LARGEST_SHARE) - self.size, free - 2 * reserve)

    @property
    def size(self) -> int:
        """The bytes that they take. Blocks that they share with templates count in full."""
        return sum(ready.size for ready in list(self._ready.values()))

    def prune(self, reserve: int) -> None:
        """Discard the files that have expired, and then the oldest until the rest fit."""
        excess, now = -self.room(reserve), time.monotonic()
        entries = sorted(self._ready.copy().items(), key=lambda entry: entry[1].expires > now)
        for instance_id, ready in entries:
            if ready.expires > now and excess <= 0:
                return
            self.drop(instance_id)
            excess -= ready.size
