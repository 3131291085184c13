"""Tracks whether this host was declared lost. After a boot, it runs nothing until it knows."""

import contextlib
import logging
from pathlib import Path

import msgspec

from fleetspec.contract import transit
from fleetspec.contract.record import Record
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import shutdown
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.telemetry import audit

log = logging.getLogger(__name__)

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_LOST = "lost"
_ANSWER_SECONDS = 8


class _Known(Record, frozen=True, kw_only=True):
    format: int = 1
    boot: str  # the last boot in which the host knew that it was not lost
    lost: str | None = None  # the declaration that it has seen
    lifted: str | None = None  # the declaration that an apply has overruled


def boot_id() -> str:
    return BOOT_ID.read_text()


async def declare_lost(bucket: Bucket, host: str) -> None:
    await bucket.put(records.of_host(_LOST, host), new_id().encode())


class Membership:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager, self._path = manager, manager.storage.root / "standing.json"
        self._boot = boot_id()
        self._known = _Known(boot=self._boot)
        if self._path.exists():
            self._known = _Known(boot="")
            with contextlib.suppress(ValueError):
                self._known = msgspec.json.decode(self._path.read_bytes(), type=_Known)
        manager.set_membership(self._state)

    async def ask(self, bucket: Bucket) -> None:
        manager = self._manager
        found = await bucket.get(records.of_host(_LOST, manager.release.host.host), _ANSWER_SECONDS)
        declaration = found.content.decode(errors="replace") if found else None
        if declaration not in (None, self._known.lifted):
            if self._learn(lost=declaration):
                manager.audit.record(None, "fence", audit.Entry("it was declared lost", "failed"))
        elif not self._known.lost:
            self._learn(boot=self._boot)
        registry = manager.registry
        if registry.membership == "lost" and any(each.vm for each in registry.loaded.values()):
            manager.tasks.spawn(shutdown.save_all(manager))

    def vouch(self) -> None:
        """Make this host a member again, on an operator's order."""
        self._learn(boot=self._boot, lost=None, lifted=self._known.lost or self._known.lifted)

    @property
    def _state(self) -> transit.Standing:
        if self._known.lost:
            return "lost"
        is_sure = self._known.boot == self._boot or self._manager.release.host.backup is None
        return "member" if is_sure else "unsure"

    def _learn(self, **changes: str | None) -> bool:
        known = msgspec.structs.replace(self._known, **changes)
        before = self._manager.registry.standing
        if known == self._known and self._path.exists():
            return False
        self._known = known
        self._manager.set_membership(self._state)
        if before != self._manager.registry.standing == "member":
            self._manager.tasks.spawn(shutdown.resume(self._manager))
        try:
            files.replace(self._path, msgspec.json.encode(known))
        except OSError as error:
            log.error("%s: %s", self._path, error.strerror)
        return True
