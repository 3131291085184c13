"""Work that comes due with time: checkpoints, pruning, drills and collection."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Coroutine
from typing import Any

from fleetspec.contract.host import DrillPolicy, SnapshotPolicy
from fleetspec.scheduler.lifecycle import checkpoints, copies, expiry, garbage, sleeping, usage
from fleetspec.scheduler.lifecycle.groups import footprints, switching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

AUDIT_DAYS = 400

_COLLECT_EVERY = 3600
_LONGEST_PAUSE = 60
_REST = 20  # times as long as it worked, so that tidying thousands is not felt


async def follow_policies_forever(host: Host) -> None:
    """Each agent has its own round, so that a slow drill delays no other agent's checkpoint."""
    due: dict[tuple[str, str], float] = {}

    async def round_of(name: tuple[str, str], policy: SnapshotPolicy) -> None:
        try:
            await _follow(host, name, policy)
        finally:
            periods = (policy.every, policy.drill.every if policy.drill else None)
            due[name] = time.monotonic() + min([_LONGEST_PAUSE, *(p / 4 for p in periods if p)])

    release = None
    while True:
        if release is not host.release:
            release = host.release
            policies = {name: agent.config.snapshots for name, agent in release.agents.items()}
            policies = {name: p for name, p in policies.items() if p != SnapshotPolicy()}
            for name in [name for name, at in due.items() if at != math.inf]:
                del due[name]
        for name, policy in policies.items():
            if due.get(name, 0) <= time.monotonic():
                due[name] = math.inf
                host.spawn(round_of(name, policy))
        await asyncio.sleep(1)


async def collect_forever(host: Host) -> None:
    while True:
        await _logged(footprints.erase_leftovers(host))
        for row in host.database.instances():
            await host.slots.lull()
            started = time.monotonic()
            await _logged(_tidy(host, row))
            await asyncio.sleep(min(1, (time.monotonic() - started) * _REST))
        await _logged(host.database.forget_events(time.time() - AUDIT_DAYS * 86400))
        await _logged(host.ledger.forget_old())
        await _logged(host.meter.forget_old())
        try:
            garbage.collect_shared(host)
        except (OSError, ValueError) as error:
            log.warning("templates and artifacts were not collected: %s", error)
        await asyncio.sleep(_COLLECT_EVERY)


async def _tidy(host: Host, row: InstanceRow) -> None:
    instance = host.take(row)
    async with instance.changing():
        garbage.sweep(host, instance)
        await _logged(switching.finish(host, instance))
    garbage.drop_old_payloads(host, instance)
    await sleeping.hash_disk(host, instance)
    await usage.account(host, instance)


async def _follow(host: Host, name: tuple[str, str], policy: SnapshotPolicy) -> None:
    drilled: dict[str, float] = {}  # when each instance that has a checkpoint last had a drill
    for row in host.database.instances_of(*name):
        await asyncio.sleep(0)
        if row.scratch or row.quarantined or not host.declared(row):
            continue
        if row.checkpointed:
            drilled[row.id] = row.drill.at if row.drill else 0.0
        if policy.every and _checkpoint_is_due(row, policy.every):
            await _logged(_checkpoint(host, row, policy.every))
        if policy.keep and expiry.expired_checkpoints(host, row):
            instance = host.take(row)
            with contextlib.suppress(Refused):
                async with instance.changing():
                    ids = expiry.expired_checkpoints(host, instance.row)
                    await checkpoints.prune(host, instance, ids)
    if policy.drill:
        for row in filter(None, map(host.database.instance, _due_for_drill(drilled, policy.drill))):
            await _logged(copies.drill(host, host.take(row), None))


def _checkpoint_is_due(row: InstanceRow, every: float) -> bool:
    has_run = row.state == "awake" or (row.state != "new" and row.since > row.checkpointed)
    return has_run and time.time() - max(row.checkpointed, row.created) >= every


async def _checkpoint(host: Host, row: InstanceRow, every: float) -> None:
    instance = host.take(row)
    async with host.saving(instance):
        try:
            if _checkpoint_is_due(instance.row, every):
                await checkpoints.create(host, instance, "scheduled")
        except Refused as error:
            if "checkpoint" not in instance.row.problems:
                host.spawn(
                    host.alerts.send(host.release, "checkpoint failed", row.name, str(error))
                )
            await host.set_problem(
                instance, "checkpoint", f"a scheduled checkpoint failed: {error}"
            )


def _due_for_drill(drilled: dict[str, float], policy: DrillPolicy) -> list[str]:
    """The sample is those drilled longest ago, so that every instance has its turn."""
    if not drilled or time.time() - max(drilled.values()) < policy.every:
        return []
    return sorted(drilled, key=drilled.__getitem__)[: math.ceil(len(drilled) * policy.sample)]


async def _logged(work: Coroutine[Any, Any, object]) -> None:
    try:
        await work
    except Refused as error:
        log.warning("%s", error)
