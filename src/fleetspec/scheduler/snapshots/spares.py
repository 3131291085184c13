"""Reuses the memory files of sleeping VMs for later wakes, after resetting them to the template.

A new clone shares no page cache with its template, and reading it in is most of a wake's work.
A file that a VM has just used is cached already.
"""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.storage import Storage

MOST = 8
# An older one has likely left the cache, and a host at rest should hold none.
KEPT_SECONDS = 600
# Undoing more than this costs more than a new clone.
_MOST_CHANGED = 32 * 2**20


@dataclass(frozen=True)
class _Spare:
    tenant: str
    template: Path
    path: Path
    stamp: str
    made: float


class Spares:
    """Safe to use from any thread. A file never passes from one tenant to another."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._spares: list[_Spare] = []
        self._lock = threading.Lock()

    def take(self, tenant: str, template: Path, target: Path) -> bool:
        """Move a spare copy of the template to `target`, and return whether there was one."""
        with self._lock:
            fitting = [s for s in self._spares if (s.tenant, s.template) == (tenant, template)]
            if not fitting:
                return False
            self._spares.remove(spare := fitting[-1])
        try:
            if files.stamp(spare.path) == spare.stamp:
                spare.path.replace(target)
                return True
            spare.path.unlink()
        except FileNotFoundError:
            pass
        return False

    def set_aside(self, used: Path, stamp: str | None, changed: list[Extent]) -> Path | None:
        """Move a file out of its jail, if it is untouched since `stamp` and worth keeping."""
        worthwhile = sum(end - start for start, end in changed) <= _MOST_CHANGED
        if not (worthwhile and len(self._spares) < MOST and stamp == files.stamp(used)):
            return None
        return used.replace(self._storage.scratch_file())

    def renew(self, tenant: str, template: Path, path: Path, changed: list[Extent]) -> None:
        """Reset a file that was set aside to its template. No VM may map it any more."""
        try:
            with open(template, "rb", buffering=0) as old, open(path, "r+b", buffering=0) as new:
                files.copy_extents(old, new, changed)
            spare = _Spare(tenant, template, path, files.stamp(path), time.monotonic())
        except OSError:
            return path.unlink(missing_ok=True)
        with self._lock:
            return self._spares.append(spare)

    def drop(self, older_than: float) -> None:
        with self._lock:
            stale = [s for s in self._spares if time.monotonic() - s.made >= older_than]
            self._spares = [spare for spare in self._spares if spare not in stale]
        for spare in stale:
            self._storage.discard(spare.path)
