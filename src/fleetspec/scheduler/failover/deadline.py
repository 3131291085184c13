"""Until when this host may serve. It outlasts a restart of the scheduler, but not a reboot."""

import asyncio
import contextlib
import math
import time
from collections.abc import Set

import msgspec

from fleetspec.contract.record import Record
from fleetspec.scheduler.backup import membership
from fleetspec.scheduler.lifecycle import shutdown
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import files
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.telemetry.alerts import WHOLE_HOST

# A host serves for this share of `after`. The rest covers clocks' rates, and the time to stop.
SERVED_SHARE = 0.75

_CHECK_SECONDS = 1


class _Stored(Record, frozen=True, kw_only=True):
    format: int = 1
    boot: str = ""
    until: float | None = 0.0  # None: no host can take over
    after: float = 0.0  # the shortest that the lease in the bucket may have
    witnesses: frozenset[str] = frozenset()  # all that it may name


class Deadline:
    def __init__(self, manager: InstanceManager, *, has_lease: bool) -> None:
        self._manager, self._path = manager, manager.storage.root / "deadline.json"
        self._boot = membership.boot_id()
        self._stored = _Stored(boot=self._boot, until=0.0 if has_lease else None)
        with contextlib.suppress(OSError, ValueError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            self._stored = stored if has_lease and stored.boot == self._boot else self._stored
        self._promised: dict[str, float] = {}  # when each witness was last asked for its promise
        self._was_stopped = False
        self.publish()

    @property
    def witnesses(self) -> frozenset[str]:
        return self._stored.witnesses

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._until

    def before_renewal(self, after: float, witnesses: Set[str]) -> None:
        """Allow for both the old lease and the new, since the write's outcome may stay unknown."""
        known = self._stored
        if not witnesses <= known.witnesses or after < known.after:
            after = min(after, known.after or after)
            until = min(self._until, time.monotonic() + after * SERVED_SHARE)
            self._store(until, after, known.witnesses | witnesses, must=True)

    def renewed(self, sent: float, after: float, witnesses: Set[str]) -> None:
        """Note a renewal that was sent at that time, and whose claims this host has followed."""
        self._store(sent + after * SERVED_SHARE if witnesses else math.inf, after, witnesses)

    def promised(self, witness: str, asked: float) -> None:
        self._promised[witness], known = asked, self._stored
        earliest = min(self._promised.get(each, -math.inf) for each in known.witnesses)
        if not self.has_passed and (until := earliest + known.after * SERVED_SHARE) > self._until:
            self._store(until, known.after, known.witnesses)

    def end(self) -> None:
        self._store(0.0, self._stored.after, self._stored.witnesses)

    def publish(self) -> None:
        """An operator who takes `failover` out of the spec has also vouched for the host."""
        self._manager.set_deadline(self._until if self._manager.release.host.failover else math.inf)

    async def enforce_forever(self) -> None:
        manager = self._manager
        while True:
            is_stopped = manager.registry.membership == "expired"
            if is_stopped != self._was_stopped:
                self._was_stopped = is_stopped
                self._report(is_stopped)
            if is_stopped and any(each.vm for each in manager.registry.running()):
                manager.tasks.start_round("stop of its agents", lambda: shutdown.save_all(manager))
            left = manager.registry.deadline - time.monotonic()
            await asyncio.sleep(_CHECK_SECONDS if left <= 0 else min(left, _CHECK_SECONDS))

    @property
    def _until(self) -> float:
        return math.inf if self._stored.until is None else self._stored.until

    def _report(self, is_stopped: bool) -> None:
        manager = self._manager
        self.publish()
        if not is_stopped:
            manager.audit.record(None, "rejoin", audit.Entry("its host lease is renewed"))
            manager.tasks.spawn(self._resume())
        elif self._until:  # After a reboot, it has only not renewed it yet.
            text = "its host lease has run out, so it stops its agents"
            manager.audit.record(None, "fence", audit.Entry(text, "failed"))
            manager.alert("host lease expired", WHOLE_HOST, text)

    async def _resume(self) -> None:
        for instance in self._manager.registry.running():
            await instance.unlocked()  # It may still be falling asleep.
        await shutdown.resume(self._manager)

    def _store(
        self, until: float, after: float, witnesses: Set[str], *, must: bool = False
    ) -> None:
        """A later deadline need not reach the disk, but what shortens one must."""
        limit = None if until == math.inf else until
        stored = _Stored(boot=self._boot, until=limit, after=after, witnesses=frozenset(witnesses))
        try:
            files.replace(self._path, msgspec.json.encode(stored), durable=False)
        except OSError:
            if must:
                self._path.unlink(missing_ok=True)
        self._stored = stored
        self.publish()
