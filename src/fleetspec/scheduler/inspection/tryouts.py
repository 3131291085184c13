"""Starts a changed agent once for the health check, and throws the instance away.

The instance is a drill with a blank disk and no stores, so it has no egress, services or schedule,
and uses none of its tenant's budget. Many sound agents cannot start like that. A failure therefore
counts against the agent only if it did not try to use what the instance lacks.
"""

import contextlib
from pathlib import Path

import msgspec

from fleetspec.contract import guest, layout
from fleetspec.contract.control import Nothing
from fleetspec.contract.tryout import TriedOut, Tryout
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.scheduler.lifecycle import activity, capacity, disks, loader, templates
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.storage import new_id

PROCESSES = Path("/proc")

_ANSWER_SECONDS = 60
_OUTPUT_CHARACTERS = 2000
# The instance's log is erased with it, and the reply carries the end of that log instead.
_LOG_POINTER = " (see `fleetspec agent logs`)"


async def try_out(manager: InstanceManager, request: Tryout) -> TriedOut:
    key = f"tryout-{new_id()[:8]}"
    instance = manager.registry.create(
        request.tenant, request.agent, key, scratch=True, reason="drill"
    )
    agent = instance.agent
    async with manager.audit.operation(None, "try-out") as entry:
        try:
            async with manager.lock(instance) as locked:
                result = await _judge(manager, locked, agent)
                has_run = instance.vm is not None
                refusal = await _missing_callback(agent, instance)
        finally:
            await manager.erase(instance)
        if refusal:
            result = TriedOut(verdict="failed", cause=refusal)
        elif result.verdict == "failed" and has_run and await _runs_for_real(manager, agent):
            cause = "it starts on an existing instance's disk, but not on a blank one"
            result = TriedOut(verdict="unproven", cause=cause)
        # The cause can quote the agent, so it stays out of the journal too.
        entry.detail = f"{request.tenant}/{request.agent}: {result.verdict}"
        entry.outcome = "failed" if result.verdict == "failed" else "ok"
    return result


async def _judge(manager: InstanceManager, instance: LockedInstance, agent: Agent) -> TriedOut:
    try:
        await _start(manager, instance, agent)
        failure = instance.row.problems.get("wake")
    except (OperationError, OSError) as error:
        failure = describe(error)
        lacks_room = isinstance(error, OSError) or error.code in ("unavailable", "limited")
        # A full host must still take the apply that frees it.
        if lacks_room and not (instance.vm and instance.vm.has_booted):
            return TriedOut(verdict="unproven", cause=_masked(agent, failure))
    if failure is None:
        return TriedOut(verdict="coherent")
    failure = failure.replace(_LOG_POINTER, "")
    if vm := instance.vm:
        if lacked := _lacked(agent, instance, vm):
            cause = f"it did not start without {lacked}, which a scratch instance lacks"
            return TriedOut(verdict="unproven", cause=cause)
        with contextlib.suppress(OperationError):
            await activity.observe(manager, instance, vm, 1.0)  # collects its log
    output = _masked(agent, instance.read_log())[-_OUTPUT_CHARACTERS:]
    return TriedOut(verdict="failed", cause=_masked(agent, failure), output=output)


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


async def _missing_callback(agent: Agent, instance: Instance) -> str | None:
    """Return the refusal that a warm bake would give. An agent with egress started without one."""
    refusal = why_a_callback_is_needed(agent.config)
    if refusal is None or (vm := instance.admitting()) is None:
        return None
    registered = await vm.link.call(guest.CALLBACKS, Nothing(), _ANSWER_SECONDS)
    return None if registered.after_restore else refusal


def _lacked(agent: Agent, instance: Instance, vm: RunningVm) -> str | None:
    """Name what a real instance has and this one lacks, if that may explain the failure."""
    real = msgspec.structs.replace(instance.row, reason="start")
    if len(locations.stores(agent, real)) > len(locations.stores(agent, instance.row)):
        return "its shared stores"  # A drill is not even given their variables.
    if agent.config.services and vm.called_gateway:
        return "its services"
    destinations = (*agent.config.egress, *locations.destinations(agent, real))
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


async def _runs_for_real(manager: InstanceManager, agent: Agent) -> bool:
    """Whether an instance that was awake has come up on this release, with its own files."""
    staged = manager.release.directory.stat().st_ctime
    for instance in list(manager.registry.loaded.values()):
        if instance.row.scratch or instance.declared is not agent:
            continue
        await instance.unlocked()
        row = instance.row
        if instance.admitting() and row.boot == agent.config.boot and row.since > staged:
            return True
    return False


def _masked(agent: Agent, text: str) -> str:
    values = (value.strip().decode(errors="replace") for value in agent.secrets.values())
    for value in sorted(filter(None, values), key=len, reverse=True):
        text = text.replace(value, "[secret]")
    return text
