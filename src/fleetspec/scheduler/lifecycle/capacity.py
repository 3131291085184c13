"""Admits wakes within budgets and the host's memory. Idle agents sleep early to make room."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING

from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle import activity, displacement, sleep, usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.slots import Turn
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

# How long a wake waits for a busy agent to become idle, before it is refused.
PATIENCE_SECONDS = 5

_LOOK_SECONDS = 0.5
_QUEUE_SECONDS = 0.05

# Why an instance cannot start now, and the instances whose sleep would help.
_Shortage = tuple[OperationError, list[Instance]]


@contextlib.asynccontextmanager
async def reserve(manager: InstanceManager, instance: Instance) -> AsyncIterator[None]:
    """Reserve an instance's memory while the block starts its VM, waiting for room if need be."""
    wanted, tenant = instance.wanted_boot.memory, instance.row.tenant
    displacement.require_room(manager, instance, wanted)
    returns = displacement.cause(instance) == displacement.MEMORY

    def over_budget() -> _Shortage | None:
        return _budget_shortage(manager, instance, wanted)

    def over_either() -> _Shortage | None:
        return over_budget() or _memory_shortage(manager, instance, wanted, returns=returns)

    # A tenant waits for its own budget first, so that it keeps no other from the host's memory.
    async with manager.slots.for_budget[tenant].turn(tenant) as turn:
        await _make_room(manager, instance, over_budget, turn)
        async with manager.slots.for_memory.turn(tenant) as turn:
            await _make_room(manager, instance, over_either, turn)
            pause = _QUEUE_SECONDS
            # Room goes to the earliest turn, whichever wake made it.
            while not turn.is_first or _must_queue(manager, wanted):
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LOOK_SECONDS)  # Looking takes CPU from the wakes ahead.
                turn.since = time.monotonic()  # The wakes ahead of it have timeouts of their own.
                await _make_room(manager, instance, over_either, turn)
    manager.registry.require_membership()
    if time.monotonic() < manager.closed_until:
        raise OperationError("unavailable", "this host is going down; try again when it is back")
    instance.reserved_memory, instance.returned = wanted, returns
    try:
        yield
    finally:
        instance.reserved_memory = 0


def has_room(manager: InstanceManager, instance: Instance) -> bool:
    """Whether a displaced instance can wake without putting another to sleep."""
    returns = displacement.cause(instance) == displacement.MEMORY
    wanted = instance.wanted_boot.memory
    return not (
        _budget_shortage(manager, instance, wanted)
        or _memory_shortage(manager, instance, wanted, returns=returns)
    )


async def evict_one(manager: InstanceManager, among: Iterable[Instance]) -> bool:
    """Put the longest idle of these instances to sleep, and say whether there was one."""
    by_id = {instance.row.id: instance for instance in among}
    for chosen in budgets.sleep_order(filter(None, map(_candidate, by_id.values()))):
        if await _evict(manager, by_id[chosen]):
            return True
    return False


async def _make_room(
    manager: InstanceManager, instance: Instance, find: Callable[[], _Shortage | None], turn: Turn
) -> None:
    while shortage := find():
        refusal, others = shortage
        if turn.waited > instance.agent.config.suspend.wake_timeout:
            raise refusal
        if not await evict_one(manager, others):
            if turn.waited > PATIENCE_SECONDS and not any(other.is_locked for other in others):
                raise refusal
            await asyncio.sleep(_LOOK_SECONDS)


def _budget_shortage(manager: InstanceManager, instance: Instance, wanted: int) -> _Shortage | None:
    row = instance.row
    if row.reason != "drill":
        if not instance.stored:
            usage.require_quota(manager, instance)
        budget = manager.registry.tenant(row.tenant).budget
        if limit := budgets.limit_on_waking(budget, usage.of(manager, row.tenant), wanted):
            refusal = usage.spent(row.tenant, limit, "try again when one of its agents is idle")
            return refusal, list(usage.up(manager, row.tenant))
    return None


def _memory_shortage(
    manager: InstanceManager, instance: Instance, wanted: int, *, returns: bool
) -> _Shortage | None:
    row, running = instance.row, manager.registry.running()
    # A guest that has the host to itself may declare more memory than the host has.
    needed = (wanted if running else 0) + (displacement.promised_memory(manager) if returns else 0)
    if (running or returns) and budgets.is_short_of_memory(*manager.vmm.memory(), needed):
        message = f"this host is short of memory for {row.name}, and no agent is idle; try again"
        return OperationError("unavailable", message), running
    return None


def _must_queue(manager: InstanceManager, wanted: int) -> bool:
    """Whether the wakes under way, whose VMs have yet to take their memory, leave too little."""
    pending = sum(
        max(0, each.reserved_memory - displacement.resident_bytes(each))
        for each in manager.registry.running()
        if each.reserved_memory
    )
    return pending > 0 and budgets.is_short_of_memory(*manager.vmm.memory(), wanted + pending)


def _candidate(instance: Instance) -> budgets.Awake | None:
    """A locked instance is skipped, because the caller holds another instance's lock."""
    vm, row, agent = instance.vm, instance.row, instance.declared
    if not (vm and vm.has_booted and agent) or instance.is_locked or instance.quarantined:
        return None
    if row.scratch or "sleep" in row.problems:
        return None
    idle_for = activity.idle_seconds_under_pressure(instance, vm)
    return budgets.Awake(row.id, agent.config.suspend, vm.callers.open, idle_for)


async def _evict(manager: InstanceManager, instance: Instance) -> bool:
    with contextlib.suppress(OperationError):
        async with manager.slots.evict(instance.row.tenant):
            candidate, vm = _candidate(instance), instance.vm
            if not (vm and candidate and budgets.sleep_order([candidate])):
                return False
            async with manager.lock(instance) as locked:
                # Since the last sample, the agent may have taken a lease or begun to work.
                last_busy, vm.cpu_sample = vm.last_busy, None
                await activity.observe(manager, instance, vm, _LOOK_SECONDS)
                await asyncio.sleep(_LOOK_SECONDS)
                await activity.observe(manager, instance, vm, _LOOK_SECONDS)
                idle_for = activity.idle_seconds_under_pressure(instance, vm)
                is_quiet = vm.last_busy == last_busy and not vm.callers.open
                if is_quiet and idle_for >= budgets.LEAST_IDLE_SECONDS:
                    await sleep.sleep(manager, locked, vm, "pressure")
                    return True
    return False
