"""Follows each agent's snapshot policy: scheduled checkpoints, pruning and drills."""

import asyncio
import logging
import math
import time

from fleetspec.contract.host import DrillPolicy, SnapshotPolicy
from fleetspec.scheduler.controllers import default_policy, scheduled_checkpoints
from fleetspec.scheduler.lifecycle import checkpoints, retention
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import logged

log = logging.getLogger(__name__)


_LONGEST_PAUSE = 60
_DEFAULT_POLICY_PAUSE = 900  # a round reads every sleeper's row, and nearly every agent has it


async def follow_forever(manager: InstanceManager) -> None:
    """Each agent has its own round, so that a slow drill delays no other agent's checkpoint."""
    due: dict[tuple[str, str], float] = {}

    async def round_of(name: tuple[str, str], policy: SnapshotPolicy, since: float | None) -> None:
        try:
            await follow(manager, name, policy, since)
        finally:
            periods = (policy.every, policy.drill.every if policy.drill else None)
            longest = _DEFAULT_POLICY_PAUSE if policy.implicit else _LONGEST_PAUSE
            due[name] = time.monotonic() + min([longest, *(p / 4 for p in periods if p)])

    release = None
    while True:
        if release is not manager.release:
            release = manager.release
            adopted = default_policy.record_adoptions(manager)
            policies = {name: agent.config.snapshots for name, agent in release.agents.items()}
            policies = {name: p for name, p in policies.items() if p != SnapshotPolicy()}
            for name in [name for name, at in due.items() if at != math.inf]:
                del due[name]
        for name, policy in policies.items():
            if due.get(name, 0) <= time.monotonic():
                due[name] = math.inf
                manager.tasks.spawn(round_of(name, policy, adopted.get(name)))
        await asyncio.sleep(1)


async def follow(
    manager: InstanceManager,
    name: tuple[str, str],
    policy: SnapshotPolicy,
    adopted: float | None = None,
) -> None:
    """One round for one agent. `adopted` is when it got the default policy, if it has that."""
    drilled: dict[str, float] = {}  # when each instance that has a checkpoint last had a drill
    for row in manager.database.instances_of(*name):
        await asyncio.sleep(0)
        if row.scratch or row.quarantined or not manager.registry.declared(row):
            continue
        if row.checkpointed:
            drilled[row.id] = row.drill.at if row.drill else 0.0
        with logged(log):
            is_paused = policy.implicit and default_policy.shortage(manager, row.tenant)
            if (every := policy.every) and not is_paused:
                await scheduled_checkpoints.take_if_due(manager, row, every, adopted)
        if policy.keep and retention.expired_checkpoints(manager, row):
            with logged(log):
                await _prune(manager, manager.registry.load(row))
    if policy.drill:
        from fleetspec.scheduler.inspection import drills  # It is not part of the core.

        for instance in manager.registry.load_ids(_due_for_drill(drilled, policy.drill)):
            with logged(log):
                await drills.drill(manager, instance, None)


async def _prune(manager: InstanceManager, instance: Instance) -> None:
    async with manager.lock(instance) as locked:
        await checkpoints.prune(manager, locked, retention.expired_checkpoints(manager, locked.row))


def _due_for_drill(drilled: dict[str, float], policy: DrillPolicy) -> list[str]:
    """The sample is those drilled longest ago, so that every instance has its turn."""
    if not drilled or time.time() - max(drilled.values()) < policy.every:
        return []
    return sorted(drilled, key=drilled.__getitem__)[: math.ceil(len(drilled) * policy.sample)]
