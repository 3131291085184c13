"""Whether this host has been declared lost. After a boot it does nothing until it knows."""

import contextlib
import logging
from pathlib import Path

import msgspec

from fleetspec.contract import transit
from fleetspec.contract.host import Record
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import closing, journal
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.storage import new_id

log = logging.getLogger(__name__)

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_LOST = "lost"
_ANSWER_SECONDS = 8


class _Known(Record, frozen=True, kw_only=True):
    format: int = 1
    boot: str  # in which it last knew that it was not lost
    lost: str | None = None  # the declaration that it has seen
    lifted: str | None = None  # and the one that an apply has since overruled


async def declare_lost(bucket: Bucket, host: str) -> None:
    await bucket.put(records.of_host(_LOST, host), new_id().encode())


class Standing:
    def __init__(self, host: Host) -> None:
        self._host, self._path = host, host.storage.root / "standing.json"
        self._boot = BOOT_ID.read_text()
        self._known = _Known(boot=self._boot)
        if self._path.exists():
            self._known = _Known(boot="")
            with contextlib.suppress(ValueError):
                self._known = msgspec.json.decode(self._path.read_bytes(), type=_Known)
        host.take_standing(self._standing)

    async def ask(self, bucket: Bucket) -> None:
        host = self._host
        found = await bucket.get(records.of_host(_LOST, host.release.host.host), _ANSWER_SECONDS)
        declaration = found.content.decode(errors="replace") if found else None
        if declaration not in (None, self._known.lifted):
            if self._learn(lost=declaration):
                journal.record(host, None, "fence", journal.Entry("it was declared lost", "failed"))
        elif not self._known.lost:
            self._learn(boot=self._boot)
        if host.standing == "lost" and any(each.run for each in host.in_hand.values()):
            host.spawn(closing.save_all(host))

    def vouch(self) -> None:
        """An operator's word."""
        self._learn(boot=self._boot, lost=None, lifted=self._known.lost or self._known.lifted)

    @property
    def _standing(self) -> transit.Standing:
        if self._known.lost:
            return "lost"
        is_sure = self._known.boot == self._boot or self._host.release.host.backup is None
        return "member" if is_sure else "unsure"

    def _learn(self, **changes: str | None) -> bool:
        known, before = msgspec.structs.replace(self._known, **changes), self._host.standing
        if known == self._known and self._path.exists():
            return False
        self._known = known
        self._host.take_standing(self._standing)
        if before != self._host.standing == "member":
            self._host.spawn(closing.resume(self._host))
        try:
            files.replace(self._path, msgspec.json.encode(known))
        except OSError as error:
            log.error("%s: %s", self._path, error.strerror)
        return True
