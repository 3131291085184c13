"""Brings instances in line with a release: their names, their keys and their running agents."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from fleetspec.contract import instance_keys
from fleetspec.contract.host import AgentConfig
from fleetspec.scheduler.lifecycle import handshake, key_rotation, wake
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Release

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


@contextlib.asynccontextmanager
async def renaming(manager: InstanceManager, release: Release) -> AsyncIterator[None]:
    """Give instances their names in a release that the block begins to serve.

    Only lookups of the renamed agents wait meanwhile. It needs the reload lock.
    """
    agents = {
        (tenant, each)
        for (tenant, name), agent in release.agents.items()
        for old in agent.config.renamed_from
        if (tenant, old) in manager.release.agents
        for each in (old, name)
    }
    renames, tried = _misnamed(manager, release), set[str]()
    for row in renames.values():
        agents |= {(row.tenant, row.agent), (row.tenant, new_name(row, release)[0])}
    with manager.registry.pausing_lookups(agents):
        while waiting := [each for each in renames if each not in tried]:
            for instance_id in waiting:
                loaded = manager.registry.loaded.get(instance_id)
                if instance := loaded or manager.registry.load_id(instance_id):
                    await _rename(manager, instance, release)
            tried.update(waiting)
            renames = _misnamed(manager, release)  # A fork may have been published meanwhile.
        yield


async def follow_release(manager: InstanceManager) -> None:
    """Note the instances that the release does not fit, and start to rotate older keys."""
    await manager.misfits.follow_release()
    if key_rotation.remaining(manager):
        manager.tasks.spawn(key_rotation.rotate(manager))


def refresh(manager: InstanceManager, instance: Instance) -> None:
    """Restart a running agent if the release calls for that, or else give it its new secrets."""
    vm, agent, groups = instance.vm, instance.declared, manager.hooks.groups
    if instance.reserved_memory and not vm:  # Its start may follow the earlier release.
        manager.tasks.spawn(_refresh_after_start(manager, instance))
    if vm is None or agent is None or instance.row.scratch or instance.quarantined:
        return
    # This is set at once, so that no request after the reload reaches the old agent.
    blocked = any(difference.holds for difference in locations.differences(agent, instance.row))
    vm.outdated = blocked or bool(vm.stale) or instance.row.boot != instance.wanted_boot

    async def catch_up() -> None:
        async with manager.lock_to_save(instance) as locked:
            if instance.vm is not vm:
                return
            if vm.outdated or instance.row.trial:
                await wake.bring_up(manager, locked)
            else:
                try:
                    await groups.catch_up(locked)
                finally:
                    await handshake.repeat(manager, locked, vm)

    if vm.outdated or _lags(manager, instance, vm):
        vm.require_handshake()
        manager.tasks.spawn(catch_up())


def agent_now(release: Release, row: InstanceRow) -> AgentConfig | None:
    """The agent of a row that may have missed a rename, as one from another host can."""
    return agent_named(release, row.tenant, row.agent)


def agent_named(release: Release, tenant: str, name: str) -> AgentConfig | None:
    if agent := release.agents.get((tenant, name)):
        return agent.config
    configs = (each.config for (owner, _), each in release.agents.items() if owner == tenant)
    return next((config for config in configs if name in config.renamed_from), None)


def new_name(row: InstanceRow, release: Release) -> tuple[str, str]:
    """The agent and the key that a release gives an instance."""
    agent = agent_now(release, row)
    # A host that rolls back to its previous release declares an earlier name again.
    earlier = filter(None, (release.agents.get((row.tenant, name)) for name in row.former_agents))
    agent = agent or next((each.config for each in earlier), None)
    if agent is None or row.scratch:
        return row.agent, row.key
    return agent.name, instance_keys.current(row.key, agent.keys)


def _misnamed(manager: InstanceManager, release: Release) -> dict[str, InstanceRow]:
    """The rows that a release renames. Of an agent that keeps its name, only two can change."""
    database = manager.database
    rows = [each.row for each in manager.registry.loaded.values() if not each.stored]
    for agent in +database.counts.of_agent:
        if agent in release.agents:
            rows += filter(None, (database.named(*agent, key) for key in instance_keys.aliases("")))
        elif agent_named(release, *agent) or any(
            (agent[0], name) in release.agents for name in database.counts.former_agents[agent]
        ):
            rows += database.instances_of(*agent)
    return {row.id: row for row in rows if new_name(row, release) != (row.agent, row.key)}


async def _refresh_after_start(manager: InstanceManager, instance: Instance) -> None:
    async with manager.lock_many([instance]):
        refresh(manager, instance)


async def _rename(manager: InstanceManager, instance: Instance, release: Release) -> None:
    async with manager.lock_many([instance], fetch=False) as existing:
        for locked in existing:
            row, (agent, key) = locked.row, new_name(locked.row, release)
            if locked.stored and not manager.database.named(row.tenant, agent, key):
                async with manager.audit.operation(locked, "rename") as entry:
                    entry.detail = f"from {row.name}"
                    former = tuple(dict.fromkeys((row.agent, *row.former_agents)))
                    await locked.commit(agent=agent, key=key, former_agents=former)


def _lags(manager: InstanceManager, instance: Instance, vm: RunningVm) -> bool:
    try:
        is_current = vm.given == (instance.row.name, handshake.secrets(manager, instance))
        return not is_current or manager.hooks.groups.lags(instance)
    except OperationError:
        return True
