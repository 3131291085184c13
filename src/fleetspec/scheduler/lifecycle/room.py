"""Room for an agent to wake in. Where a budget or the host has none, idle agents sleep early."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable

from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle import displacement, idleness, sleeping, usage, watching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import spares
from fleetspec.scheduler.system.refusal import Refused

# How long a wake waits for a busy agent to become idle, before it is refused.
PATIENCE_SECONDS = 5

_LOOK_SECONDS = 0.5
_PRESSURE_SECONDS = 2


@contextlib.asynccontextmanager
async def claim(host: Host, instance: Instance) -> AsyncIterator[None]:
    """Counts the instance as awake from now. If the block starts its VM, that goes on counting."""
    wanted, started = host.boot(instance.row).memory, time.monotonic()
    timeout = host.agent(instance.row).config.suspend.wake_timeout
    displacement.require_room(host, instance, wanted)
    returns = displacement.cause(instance) == displacement.MEMORY
    while shortage := _shortage(host, instance, wanted, returns=returns):
        refusal, others = shortage
        waited = time.monotonic() - started
        if waited > timeout:
            raise refusal
        if not await _evict_one(host, others):
            if waited > PATIENCE_SECONDS and not any(other.is_changing for other in others):
                raise refusal
            await asyncio.sleep(_LOOK_SECONDS)
    host.require_standing()
    if time.monotonic() < host.closed_until:
        raise Refused("unavailable", "this host is going down; try again when it is back")
    instance.claim, instance.returned = wanted, returns
    try:
        yield
    finally:
        instance.claim = None


def is_free(host: Host, instance: Instance) -> bool:
    """Whether a displaced instance can wake without putting another to sleep."""
    returns = displacement.cause(instance) == displacement.MEMORY
    return _shortage(host, instance, host.boot(instance.row).memory, returns=returns) is None


async def relieve_forever(host: Host) -> None:
    """Guests grow after they were let in, and budgets get lowered."""
    while True:
        await asyncio.sleep(_PRESSURE_SECONDS)
        is_cramped = host.storage.free_and_total()[0] < host.reserve()
        host.spares.drop(older_than=0 if is_cramped else spares.KEPT_SECONDS)
        while budgets.is_short_of_memory(*host.vmm.memory()):
            if not await _evict_one(host, _running(host)):
                break
        for name, tenant in host.release.host.tenants.items():
            while budgets.is_over(tenant.budget, usage.of(host, name)):
                if not await _evict_one(host, usage.up(host, name)):
                    break


def _shortage(
    host: Host, instance: Instance, wanted: int, *, returns: bool
) -> tuple[Refused, list[Instance]] | None:
    """Why it cannot start now, and those whose sleep would help."""
    row = instance.row
    if row.reason != "drill":
        if not instance.stored:
            usage.require_place(host, instance)
        budget = host.tenant(row.tenant).budget
        if limit := budgets.limit_on_waking(budget, usage.of(host, row.tenant), wanted):
            refusal = usage.spent(row.tenant, limit, "try again when one of its agents is idle")
            return refusal, list(usage.up(host, row.tenant))
    running = _running(host)
    # A guest that has the host to itself may declare more memory than the host has.
    needed = (wanted if running else 0) + (displacement.promised_memory(host) if returns else 0)
    if (running or returns) and budgets.is_short_of_memory(*host.vmm.memory(), needed):
        message = f"this host is short of memory for {row.name}, and no agent is idle; try again"
        return Refused("unavailable", message), running
    return None


def _running(host: Host) -> list[Instance]:
    return [instance for instance in host.in_hand.values() if instance.run]


async def _evict_one(host: Host, among: Iterable[Instance]) -> bool:
    """Whether one was put to sleep."""
    by_id = {instance.row.id: instance for instance in among}
    for chosen in budgets.sleep_order(filter(None, (_standing(host, i) for i in by_id.values()))):
        if await _evict(host, by_id[chosen]):
            return True
    return False


def _standing(host: Host, instance: Instance) -> budgets.Awake | None:
    run, row, agent = instance.run, instance.row, host.declared(instance.row)
    if not (run and run.booted and agent) or instance.is_changing or instance.quarantined:
        return None
    if row.scratch or "sleep" in row.problems:
        return None
    idle_for = idleness.seconds_under_pressure(instance, run)
    return budgets.Awake(row.id, agent.config.suspend, run.open_requests, idle_for)


async def _evict(host: Host, instance: Instance) -> bool:
    with contextlib.suppress(Refused):
        async with host.slots.evict(instance.row.tenant):
            standing, run = _standing(host, instance), instance.run
            if not (run and standing and budgets.sleep_order([standing])):
                return False
            async with instance.changing():
                # The last look may be old: it could have taken a hold, or begun to work.
                last_busy, run.cpu_sample = run.last_busy, None
                await watching.observe(host, instance, run, _LOOK_SECONDS)
                await asyncio.sleep(_LOOK_SECONDS)
                await watching.observe(host, instance, run, _LOOK_SECONDS)
                quiet = idleness.seconds_under_pressure(instance, run) >= budgets.LEAST_IDLE_SECONDS
                if quiet and run.last_busy == last_busy and not run.open_requests:
                    await sleeping.sleep(host, instance, run, "pressure")
                    return True
    return False
