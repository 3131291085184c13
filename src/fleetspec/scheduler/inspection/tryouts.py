"""Starts a changed agent once before users meet it, and leaves its templates ready for them.

The instance is a drill with a blank disk and no stores, so it has no egress, services or schedule,
and uses none of its tenant's budget. Many sound agents cannot start like that. A failure therefore
counts against the agent only if it did not try to use what the instance lacks.
"""

import asyncio
import contextlib
import re
from pathlib import Path

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.tryout import TriedOut, Tryout
from fleetspec.scheduler.lifecycle import activity, capacity, disks, loader, templates
from fleetspec.scheduler.lifecycle.agent_output import masked
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system import release
from fleetspec.scheduler.system.errors import OperationError, SilentGuestError, describe
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.storage import new_id

PROCESSES = Path("/proc")

_OUTPUT_CHARACTERS = 2000
# The instance's log is erased with it, and the reply carries the end of that log instead.
_LOG_POINTER = re.compile(r" \(see `fleetspec agent logs`\)|; see `fleetspec agent logs`")


async def candidate(manager: InstanceManager, current: Path, request: Tryout) -> Agent:
    """Find the agent to try, in the release that is being served or in a staged one."""
    source = manager.release
    if request.staged:
        if not re.fullmatch(r"[\w-]+", request.staged):
            raise OperationError("invalid", "that is not the name of a release")
        source = await asyncio.to_thread(release.load, current.resolve().with_name(request.staged))
    agent = source.agents.get((request.tenant, request.agent))
    if agent and request.canary:
        agent = agent.canary
    if agent is None or request.tenant not in manager.release.tenants:
        raise OperationError("unknown", f"{request.tenant}/{request.agent} is not on this host")
    return agent


async def try_out(manager: InstanceManager, agent: Agent) -> TriedOut:
    config, registry = agent.config, manager.registry
    key = f"tryout-{new_id()[:8]}"
    instance = registry.create(config.tenant, config.name, key, scratch=True, reason="drill")
    registry.candidates[instance.row.id] = agent
    async with manager.audit.operation(None, "try-out") as entry:
        try:
            async with manager.lock(instance) as locked:
                result = await _judge(manager, locked, agent)
                if result.verdict != "failed" and locked.vm:
                    result = await _bake_the_rest(manager, locked, agent) or result
        finally:
            try:
                await manager.erase(instance)
            finally:
                del registry.candidates[instance.row.id]
        # The cause can quote the agent, so it stays out of the journal too.
        entry.detail = f"{config.tenant}/{config.name}: {result.verdict}"
        entry.outcome = "failed" if result.verdict == "failed" else "ok"
    return result


async def _bake_the_rest(
    manager: InstanceManager, instance: LockedInstance, agent: Agent
) -> TriedOut | None:
    """Bake the other templates that users will need. Return a verdict if that gives a surer one.

    A warm agent's new users start from its warm template. Its existing instances restart from a
    fresh one, and so do those that enter or leave a canary later.
    """
    config, counts = agent.config, manager.database.counts
    names = (config.name, *config.renamed_from)
    has_restarts = config.canary or any(counts.of_agent[config.tenant, name] for name in names)
    sides = [side for side in (agent, agent.stable) if side and side.config.boot.start == "warm"]
    wanted = [(side, False) for side in sides if has_restarts]
    if needs_network := config.boot.start == "warm" and bool(config.egress):
        wanted.append((agent, True))
    if not wanted:
        return None
    await instance.end_vm()
    try:
        async with capacity.reserve(manager, instance):
            for side, warm in wanted:
                await templates.obtain(manager, instance, side, config.boot.disk, warm=warm)
    except (OperationError, OSError) as error:
        return _failure(instance, agent, describe(error), lacks_room=_lacks_room(error))
    return TriedOut(verdict="coherent") if needs_network else None


async def _judge(manager: InstanceManager, instance: LockedInstance, agent: Agent) -> TriedOut:
    try:
        await _start(manager, instance, agent)
        failure = instance.row.problems.get("wake")
    except (OperationError, OSError) as error:
        failure = describe(error)
        if _lacks_room(error) and not (instance.vm and instance.vm.has_booted):
            return _failure(instance, agent, failure, lacks_room=True)
    if failure is None:
        return TriedOut(verdict="coherent")
    if vm := instance.vm:
        if lacked := _lacked(agent, instance, vm):
            cause = f"it did not start without {lacked}, which a scratch instance lacks"
            return TriedOut(verdict="unproven", cause=cause)
        with contextlib.suppress(OperationError):
            await activity.observe(manager, instance, vm, 1.0)  # collects its log
    return _failure(instance, agent, failure)


def _lacks_room(error: OperationError | OSError) -> bool:
    if isinstance(error, SilentGuestError):
        return False
    return isinstance(error, OSError) or error.code in ("unavailable", "limited")


def _failure(instance: Instance, agent: Agent, cause: str, *, lacks_room: bool = False) -> TriedOut:
    cause = masked(agent, _LOG_POINTER.sub("", cause))
    if lacks_room:  # A full host must still take the apply that frees it.
        return TriedOut(verdict="unproven", cause=cause)
    output = masked(agent, instance.log.read().text)[-_OUTPUT_CHARACTERS:]
    return TriedOut(verdict="failed", cause=cause, output=output)


async def _start(manager: InstanceManager, instance: LockedInstance, agent: Agent) -> None:
    config = agent.config
    manager.require_space("a scratch instance (`storage.reserve`)", manager.reserve())
    async with capacity.reserve(manager, instance):
        await instance.store()
        if config.group:
            # It is given its prompts and variables, but no store is made for it or opened to it.
            pins = locations.declared_pins(agent, instance.row)
            await instance.commit(group=GroupState(pins=pins))
        # The bake of a warm template would open the agent's egress.
        warm = config.boot.start == "warm" and not config.egress
        template = await templates.obtain(manager, instance, agent, config.boot.disk, warm=warm)
        await disks.give_disk(instance, manager.storage.templates / template.id / layout.DISK)
        await loader.load_template(manager, instance, "drill", template, config.boot)


def _lacked(agent: Agent, instance: Instance, vm: RunningVm) -> str | None:
    """Name what a real instance has and this one lacks, if that may explain the failure."""
    real = msgspec.structs.replace(instance.row, reason="start")
    if len(locations.stores(agent, real)) > len(locations.stores(agent, instance.row)):
        return "its shared stores"  # A drill is not even given their variables.
    if agent.config.services and vm.called_gateway:
        return "its services"
    destinations = (*agent.config.egress, *locations.destinations(agent, real))
    if any(store.type == "chroma" for store in locations.stores(agent, real)) and _sent_ipv4(vm):
        return "its egress or stores"
    # The kernel's own IPv6 traffic hides whether the agent dialled an IPv6 address.
    if destinations and (_sent_ipv4(vm) or any(each.startswith("[") for each in destinations)):
        return "its egress or stores"
    return None


def _sent_ipv4(vm: RunningVm) -> bool:
    """Whether the guest looked up a name or dialled, by the counters of its network namespace."""
    try:
        lines = (PROCESSES / f"{vm.process.pid}/net/snmp").read_text().splitlines()
    except OSError:
        return False  # The VM has ended, which no lack of a network explains.
    names, counts = (line.split() for line in lines if line.startswith("Ip:"))
    return int(counts[names.index("InReceives")]) > 0
