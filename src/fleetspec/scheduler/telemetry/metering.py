"""Tells the meter what instances do and what the host stores, for `fleetspec cost`."""

import asyncio
import heapq
import itertools
import time
from typing import Literal

from fleetspec.contract.metering import Tokens
from fleetspec.scheduler.state import meter_copies
from fleetspec.scheduler.state.itemization import Owner
from fleetspec.scheduler.state.meter import Kind, Meter, Subject
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import files
from fleetspec.scheduler.telemetry.pauses import Pauses
from fleetspec.scheduler.telemetry.views import InstanceView, RegistryView

_OPERATIONS: dict[str, Kind] = {
    "wake": "wake",
    "cold-start": "wake",
    "sleep": "sleep",
    "checkpoint": "checkpoint",
}
_LEVELS_AT_ONCE = 2000  # After an upgrade, every instance lacks one.
_STATES: tuple[Kind, ...] = ("awake", "working", "busy", "waiting", "drill", "review")


class Metering:
    def __init__(self, registry: RegistryView) -> None:
        self._registry = registry
        self.meter = Meter.open(registry.storage.meter)
        self.pauses = Pauses(registry)
        # When each instance's stored bytes changed, until that is written.
        self._changed: dict[str, float] = {}
        # An earlier scheduler may have left levels unwritten, so each is compared with its row.
        both = heapq.merge(registry.database.levels(), self.meter.users.levels())
        self._compared = ((level[0], len([*same]) == 2) for level, same in itertools.groupby(both))
        registry.database.counts.on_stored = self._note_stored

    def came_up(self, instance: InstanceView, since: float) -> None:
        if subject := self._subject(instance):
            self._count_instances(subject.tenant, subject.agent, since)
            self.meter.begin("awake", subject, since)
        self.mark(instance)

    def mark(self, instance: InstanceView) -> None:
        """Open and close the instance's spans to match what it is doing."""
        subject, is_up, now = self._subject(instance), instance.is_running, time.time()
        self.pauses.note(instance, now)
        if subject is None:
            self._mark_scratch(instance, now, is_up=is_up)
            return
        states: dict[Kind, bool] = {
            "awake": is_up,
            "working": is_up and instance.working_requests > 0,
            "waiting": bool(instance.awaited),
        }
        for kind, holds in states.items():
            if holds:
                self.meter.begin(kind, subject, now)
            else:
                self.meter.end(kind, subject.instance, now)
        if not is_up:
            self.meter.end("busy", subject.instance, now)

    def looked(self, instance: InstanceView, seconds: float, *, busy: bool) -> None:
        """Record whether the instance had CPU work or a hold over the last `seconds`."""
        since = time.time() - seconds
        self.pauses.note(instance, since, is_busy=busy)
        if not busy:
            self.meter.end("busy", instance.row.id, since)
        elif subject := self._subject(instance):
            self.meter.begin("busy", subject, since)

    def operated(self, instance: InstanceView, action: str, seconds: float) -> None:
        kind, now = _OPERATIONS.get(action), time.time()
        if action in ("start", "wake", "cold-start"):
            self.pauses.came_up(instance, seconds, from_sleep=action == "wake")
        if kind and (subject := self._subject(instance)):
            self.meter.add(kind, subject, now - seconds, now)
            if action == "checkpoint" and not instance.is_running:
                self.meter.add("awake", subject, now - seconds, now)  # The host did work for it.

    def transferred(
        self, instance: InstanceView, way: Literal["written", "read"], size: int
    ) -> None:
        """Record the bytes of a snapshot that were sealed, or unsealed for a wake."""
        if way == "read":
            self.pauses.note_read(instance, size)
        if not instance.row.scratch:
            self.meter.users.add(self._owner(instance.row), way, size)

    def used_model(self, row: InstanceRow, model: str, tokens: Tokens) -> None:
        self.meter.users.add_tokens(self._owner(row), model, tokens)

    def today(self, row: InstanceRow, what: Literal["tokens", "awake"]) -> float:
        """Return what the instance's user has used since midnight in UTC."""
        return self.meter.users.today(self._owner(row).instance, what)

    @property
    def meter_name(self) -> str:
        return meter_copies.name_of(self._registry.release.host.host, self.meter.began)

    async def write(self) -> None:
        now = time.time()
        counts = self._registry.database.counts
        for tenant, agent in self.meter.kept_agents | counts.of_agent.keys():
            self._count_instances(tenant, agent, now)
        if not self._registry.release.host.backup:
            self.measured_bucket(0)
        for instance in list(self._registry.loaded.values()):
            self.mark(instance)
        for gone in self.meter.open_instances - set(self._registry.loaded):
            for kind in _STATES:
                self.meter.end(kind, gone, now)
            self.pauses.forget(gone)
        await self._compare_levels()
        await self._write_levels()
        await self.meter.write()

    async def measure_shared(self) -> None:
        storage = self._registry.storage
        stored = await asyncio.to_thread(files.space_taken, storage.templates, storage.artifacts)
        self.meter.keep(Subject("", "", "", 0, 0, 1, stored), time.time(), "shared")

    def measured_bucket(self, stored: int) -> None:
        self.meter.keep(Subject("", "", "", 0, 0, 0, stored), time.time(), "bucket")

    def _note_stored(self, instance_id: str) -> None:
        self._changed[instance_id] = time.time()

    async def _compare_levels(self) -> None:
        compared = itertools.islice(self._compared, _LEVELS_AT_ONCE)
        for count, (instance_id, agrees) in enumerate(compared, 1):
            if not agrees:
                self._changed.setdefault(instance_id, time.time())
            if count % 100 == 0:
                await asyncio.sleep(0)

    async def _write_levels(self) -> None:
        users = self.meter.users
        for count, instance_id in enumerate(list(itertools.islice(self._changed, _LEVELS_AT_ONCE))):
            if count % 20 == 19:
                await asyncio.sleep(0)
            if (at := self._changed.pop(instance_id, None)) is None:
                continue  # Another write has taken it meanwhile.
            if (row := self._registry.database.instance(instance_id)) is None:
                users.forget(instance_id, at)
            elif not row.scratch:
                users.end_level(instance_id, at)
                users.begin_level(self._owner(row), row.stored_bytes, at)

    def _owner(self, row: InstanceRow) -> Owner:
        if row.forked_from and row.id not in self.meter.users.families:
            self.meter.users.note_fork(row.id, self._registry.database.first_ancestor(row).id)
        return Owner(row.tenant, row.agent, row.id)

    def _mark_scratch(self, instance: InstanceView, now: float, *, is_up: bool) -> None:
        """A fork is left out, because it is counted as an instance once it is finished."""
        row = instance.row
        if row.boot is None or row.reason == "fork":
            return
        kind: Kind = "review" if row.key.startswith("survey-") else "drill"
        if is_up:
            subject = Subject(row.tenant, row.agent, row.id, row.boot.vcpus, row.boot.memory)
            self.meter.begin(kind, subject, now)
        else:
            self.meter.end(kind, row.id, now)

    def _subject(self, instance: InstanceView) -> Subject | None:
        row = instance.row
        if row.scratch or row.boot is None:
            return None
        return Subject(*self._owner(row), row.boot.vcpus, row.boot.memory)

    def _count_instances(self, tenant: str, name: str, since: float) -> None:
        counts = self._registry.database.counts
        agent = self._registry.release.agents.get((tenant, name))
        size = (agent.config.boot.vcpus, agent.config.boot.memory) if agent else (0, 0)
        level = (counts.of_agent[tenant, name], counts.stored_by_agent[tenant, name])
        self.meter.keep(Subject(tenant, name, "", *size, *level), since)
        asleep = counts.sleep_bytes_by_agent[tenant, name]
        self.meter.keep(Subject(tenant, name, "", *size, 0, asleep), since, "snapshots")
