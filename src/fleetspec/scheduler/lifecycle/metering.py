"""Tells the meter what instances do and what the host stores, for `fleetspec cost`."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.meter import Kind, Subject

_WRITE_SECONDS = 15
_WRITES_PER_MEASUREMENT = 40
_OPERATIONS: dict[str, Kind] = {
    "wake": "wake",
    "cold-start": "wake",
    "sleep": "sleep",
    "checkpoint": "checkpoint",
}
_STATES: tuple[Kind, ...] = ("awake", "working", "busy", "waiting", "drill", "review")


def came_up(host: Host, instance: Instance, since: float) -> None:
    if subject := _subject(host, instance):
        _count_instances(host, subject.tenant, subject.agent, since)
        host.meter.begin("awake", subject, since)
    mark(host, instance)


def mark(host: Host, instance: Instance) -> None:
    """After anything that may have changed what it is doing."""
    subject, run, now = _subject(host, instance), instance.run, time.time()
    is_up = run is not None and not run.vm.process.ended.done()
    if subject is None:
        _mark_scratch(host, instance, now, is_up=is_up)
        return
    states: dict[Kind, bool] = {
        "awake": is_up,
        "working": is_up and instance.working_requests > 0,
        "waiting": bool(instance.awaited),
    }
    for kind, holds in states.items():
        if holds:
            host.meter.begin(kind, subject, now)
        else:
            host.meter.end(kind, subject.instance, now)
    if not is_up:
        host.meter.end("busy", subject.instance, now)


def looked(host: Host, instance: Instance, seconds: float, *, busy: bool) -> None:
    """Whether it had CPU work or a hold, over the last `seconds`."""
    since = time.time() - seconds
    if not busy:
        host.meter.end("busy", instance.row.id, since)
    elif subject := _subject(host, instance):
        host.meter.begin("busy", subject, since)


def operated(host: Host, instance: Instance, action: str, seconds: float) -> None:
    kind, now = _OPERATIONS.get(action), time.time()
    if kind and (subject := _subject(host, instance)):
        host.meter.add(kind, subject, now - seconds, now)
        if action == "checkpoint" and instance.run is None:
            host.meter.add("awake", subject, now - seconds, now)  # the host worked all the same


async def write(host: Host) -> None:
    now = time.time()
    for tenant, agent in host.meter.kept_agents | host.database.census.of_agent.keys():
        _count_instances(host, tenant, agent, now)
    if not host.release.host.backup:
        measured_bucket(host, 0)
    for instance in list(host.in_hand.values()):
        mark(host, instance)
    for gone in host.meter.open_instances - set(host.in_hand):
        for kind in _STATES:
            host.meter.end(kind, gone, now)
    await host.meter.write()


async def write_forever(host: Host) -> None:
    while True:
        await measure_shared(host)
        for _ in range(_WRITES_PER_MEASUREMENT):
            await write(host)
            await asyncio.sleep(_WRITE_SECONDS)


async def measure_shared(host: Host) -> None:
    stored = await asyncio.to_thread(_space_of, host.storage.templates, host.storage.artifacts)
    host.meter.keep(Subject("", "", "", 0, 0, 1, stored), time.time(), "shared")


def measured_bucket(host: Host, stored: int) -> None:
    host.meter.keep(Subject("", "", "", 0, 0, 0, stored), time.time(), "bucket")


def _space_of(*directories: Path) -> int:
    total = 0
    for top in directories:
        for directory, _, names in os.walk(top):
            for name in names:
                with contextlib.suppress(OSError):  # It was collected meanwhile.
                    total += os.lstat(f"{directory}/{name}").st_blocks * 512
    return total


def _mark_scratch(host: Host, instance: Instance, now: float, *, is_up: bool) -> None:
    """A fork is left out, because it is counted as an instance once it is finished."""
    row = instance.row
    if row.boot is None or row.reason == "fork":
        return
    kind: Kind = "review" if row.key.startswith("survey-") else "drill"
    if is_up:
        subject = Subject(row.tenant, row.agent, row.id, row.boot.vcpus, row.boot.memory)
        host.meter.begin(kind, subject, now)
    else:
        host.meter.end(kind, row.id, now)


def _subject(host: Host, instance: Instance) -> Subject | None:
    row = instance.row
    if row.scratch or row.boot is None:
        return None
    return Subject(row.tenant, row.agent, row.id, row.boot.vcpus, row.boot.memory)


def _count_instances(host: Host, tenant: str, name: str, since: float) -> None:
    census, agent = host.database.census, host.release.agents.get((tenant, name))
    size = (agent.config.boot.vcpus, agent.config.boot.memory) if agent else (0, 0)
    level = (census.of_agent[tenant, name], census.stored_by_agent[tenant, name])
    host.meter.keep(Subject(tenant, name, "", *size, *level), since)
    asleep = census.sleep_bytes_by_agent[tenant, name]
    host.meter.keep(Subject(tenant, name, "", *size, 0, asleep), since, "snapshots")
