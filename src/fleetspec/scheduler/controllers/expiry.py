"""Erases instances that are unused for their agent's `expire_after`, or past their lifetime."""

import asyncio
import contextlib
import functools
import time

from fleetspec.contract.host import AgentConfig
from fleetspec.contract.lifetimes import Lifetime
from fleetspec.policy import lifetimes
from fleetspec.scheduler.lifecycle import erasure, retention
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

_TICK_SECONDS = 5
_LONGEST_PAUSE = 600


async def expire_forever(manager: InstanceManager) -> None:
    due: dict[tuple[str, str], float] = {}
    while True:
        for name, agent in manager.release.agents.items():
            after = Lifetime.of(agent.config).expire_after
            if after and due.get(name, 0) <= time.monotonic():
                due[name] = time.monotonic() + min(_LONGEST_PAUSE, after / 10)
                work = functools.partial(expire, manager, agent.config)
                manager.tasks.start_round(f"expiry of {'/'.join(name)}", work)
        if ended := manager.database.counts.past_lifetime(time.time()):
            work = functools.partial(_end_lifetimes, manager, ended)
            manager.tasks.start_round("erasure of instances past their lifetime", work)
        await asyncio.sleep(_TICK_SECONDS)


async def _end_lifetimes(manager: InstanceManager, ids: list[str]) -> None:
    for instance in manager.registry.load_ids(ids):
        with contextlib.suppress(OperationError):  # It is quarantined, or was erased meanwhile.
            if instance.row.sandbox and not _is_past_lifetime(instance):
                from fleetspec.scheduler.applications import sandbox_states

                await sandbox_states.act_on_timeout(manager, instance)
                continue
            has_ended = functools.partial(_is_past_lifetime, instance)
            await manager.erase(instance, "its lifetime ended", only_if=has_ended)


def _is_past_lifetime(instance: Instance) -> bool:
    return instance.row.expires is not None and instance.row.expires <= time.time()


async def expire(manager: InstanceManager, agent: AgentConfig) -> None:
    """Erase the agent's expired instances, with their forks."""
    cutoff = time.time() - lifetimes.expire_after(retention.in_force(manager, agent))
    unused = manager.database.unused_since(agent.tenant, agent.name, cutoff)
    for instance in manager.registry.load_ids(unused):
        await asyncio.sleep(0)
        with contextlib.suppress(OperationError):  # It is quarantined, or was erased meanwhile.
            has_expired = functools.partial(_has_expired, manager, instance)
            await manager.erase(instance, "unused for `expire_after`", only_if=has_expired)


def _has_expired(manager: InstanceManager, instance: Instance) -> bool:
    """Judge by the current release, since a long round can outlast the one that began it."""
    after = lifetimes.expire_after(retention.in_force(manager, instance.agent.config))
    if instance.vm and instance.vm.callers.open:
        return False
    if time.time() - max(instance.used, instance.row.last_used) <= after:
        return False
    return not any(
        checkpoint.info.pinned
        for member in erasure.family(manager, instance)
        for checkpoint in manager.database.checkpoints(member.row.id)
    )
