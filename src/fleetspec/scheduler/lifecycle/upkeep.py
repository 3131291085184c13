"""Work that comes due with time: checkpoints, pruning, drills, scrubbing and collection."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from typing import Any

from fleetspec.contract.host import DrillPolicy, SnapshotPolicy
from fleetspec.scheduler.lifecycle import (
    checkpoints,
    copies,
    default_policy,
    expiry,
    garbage,
    scheduled_checkpoints,
    scrubbing,
    sleeping,
    usage,
)
from fleetspec.scheduler.lifecycle.groups import footprints, switching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

AUDIT_DAYS = 400

_COLLECT_EVERY = 3600
_LONGEST_PAUSE = 60
_DEFAULT_POLICY_PAUSE = 900  # a round reads every sleeper's row, and nearly every agent has it
_REST = 20  # times as long as it worked, so that tidying thousands is not felt


async def follow_policies_forever(host: Host) -> None:
    """Each agent has its own round, so that a slow drill delays no other agent's checkpoint."""
    due: dict[tuple[str, str], float] = {}

    async def round_of(name: tuple[str, str], policy: SnapshotPolicy, since: float | None) -> None:
        try:
            await follow(host, name, policy, since)
        finally:
            periods = (policy.every, policy.drill.every if policy.drill else None)
            longest = _DEFAULT_POLICY_PAUSE if policy.implicit else _LONGEST_PAUSE
            due[name] = time.monotonic() + min([longest, *(p / 4 for p in periods if p)])

    release = None
    while True:
        if release is not host.release:
            release = host.release
            adopted = default_policy.record_adoptions(host)
            policies = {name: agent.config.snapshots for name, agent in release.agents.items()}
            policies = {name: p for name, p in policies.items() if p != SnapshotPolicy()}
            for name in [name for name, at in due.items() if at != math.inf]:
                del due[name]
        for name, policy in policies.items():
            if due.get(name, 0) <= time.monotonic():
                due[name] = math.inf
                host.spawn(round_of(name, policy, adopted.get(name)))
        await asyncio.sleep(1)


async def collect_forever(host: Host) -> None:
    host.spawn(scrubbing.scrub_forever(host))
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


async def follow(
    host: Host, name: tuple[str, str], policy: SnapshotPolicy, adopted: float | None = None
) -> None:
    """One round for one agent. `adopted` is when it got the default policy, if it has that."""
    drilled: dict[str, float] = {}  # when each instance that has a checkpoint last had a drill
    for row in host.database.instances_of(*name):
        await asyncio.sleep(0)
        if row.scratch or row.quarantined or not host.declared(row):
            continue
        if row.checkpointed:
            drilled[row.id] = row.drill.at if row.drill else 0.0
        if (
            policy.every
            and scheduled_checkpoints.is_due(row, policy.every, adopted)
            and not (policy.implicit and default_policy.shortage(host, row.tenant))
        ):
            await _logged(scheduled_checkpoints.take(host, host.take(row), policy.every, adopted))
        if policy.keep and expiry.expired_checkpoints(host, row):
            await _logged(_prune(host, host.take(row)))
    if policy.drill:
        for row in filter(None, map(host.database.instance, _due_for_drill(drilled, policy.drill))):
            await _logged(copies.drill(host, host.take(row), None))


async def _prune(host: Host, instance: Instance) -> None:
    async with instance.changing():
        await checkpoints.prune(host, instance, expiry.expired_checkpoints(host, instance.row))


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
