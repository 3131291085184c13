"""Tells the meter what instances do and what the host stores, for `fleetspec cost`."""

import asyncio
import time

from fleetspec.scheduler.state.meter import Kind, Meter, Subject
from fleetspec.scheduler.system import files
from fleetspec.scheduler.telemetry.views import InstanceView, RegistryView

_OPERATIONS: dict[str, Kind] = {
    "wake": "wake",
    "cold-start": "wake",
    "sleep": "sleep",
    "checkpoint": "checkpoint",
}
_STATES: tuple[Kind, ...] = ("awake", "working", "busy", "waiting", "drill", "review")


class Metering:
    def __init__(self, registry: RegistryView) -> None:
        self._registry = registry
        self.meter = Meter.open(registry.storage.meter)

    def came_up(self, instance: InstanceView, since: float) -> None:
        if subject := self._subject(instance):
            self._count_instances(subject.tenant, subject.agent, since)
            self.meter.begin("awake", subject, since)
        self.mark(instance)

    def mark(self, instance: InstanceView) -> None:
        """Open and close the instance's spans to match what it is doing."""
        subject, is_up, now = self._subject(instance), instance.is_running, time.time()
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
        if not busy:
            self.meter.end("busy", instance.row.id, since)
        elif subject := self._subject(instance):
            self.meter.begin("busy", subject, since)

    def operated(self, instance: InstanceView, action: str, seconds: float) -> None:
        kind, now = _OPERATIONS.get(action), time.time()
        if kind and (subject := self._subject(instance)):
            self.meter.add(kind, subject, now - seconds, now)
            if action == "checkpoint" and not instance.is_running:
                self.meter.add("awake", subject, now - seconds, now)  # The host did work for it.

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
        await self.meter.write()

    async def measure_shared(self) -> None:
        storage = self._registry.storage
        stored = await asyncio.to_thread(files.space_taken, storage.templates, storage.artifacts)
        self.meter.keep(Subject("", "", "", 0, 0, 1, stored), time.time(), "shared")

    def measured_bucket(self, stored: int) -> None:
        self.meter.keep(Subject("", "", "", 0, 0, 0, stored), time.time(), "bucket")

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
        return Subject(row.tenant, row.agent, row.id, row.boot.vcpus, row.boot.memory)

    def _count_instances(self, tenant: str, name: str, since: float) -> None:
        counts = self._registry.database.counts
        agent = self._registry.release.agents.get((tenant, name))
        size = (agent.config.boot.vcpus, agent.config.boot.memory) if agent else (0, 0)
        level = (counts.of_agent[tenant, name], counts.stored_by_agent[tenant, name])
        self.meter.keep(Subject(tenant, name, "", *size, *level), since)
        asleep = counts.sleep_bytes_by_agent[tenant, name]
        self.meter.keep(Subject(tenant, name, "", *size, 0, asleep), since, "snapshots")
