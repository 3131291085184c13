"""Puts busy agents to sleep before the host's storage or memory runs out, and wakes them later.

A full volume fails every tenant's writes, and the kernel kills a VM when memory runs out. A sleep
loses only the agent's open connections, so it is the smaller harm.
"""

import asyncio
import contextlib
import time
import weakref

from fleetspec.contract.wording import counted
from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle import capacity, displacement, sleep, usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit

# A guest that has taken less than this since the shortage began is left running.
GROWTH_BYTES = 2**20

LOOK_SECONDS = 1
EVICTION_SECONDS = 2
RETURN_SECONDS = 5

_DRAIN_SECONDS = 0.5
_RETRY_SECONDS = 15
# A guest that is slow to save delays the next one for no longer than this.
_SAVE_SECONDS = 10


class Relief:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        # What each guest had taken of the volume before the shortage.
        self._baselines: weakref.WeakKeyDictionary[RunningVm, int] = weakref.WeakKeyDictionary()
        self._retry_at: weakref.WeakKeyDictionary[RunningVm, float] = weakref.WeakKeyDictionary()

    async def evict_idle(self) -> None:
        """Put idle agents to sleep when guests have grown, or a budget was lowered."""
        manager = self._manager
        manager.ready.prune(manager.reserve())
        while budgets.is_short_of_memory(*manager.vmm.memory()):
            if not await capacity.evict_one(manager, manager.registry.running()):
                break
        for name, tenant in manager.release.host.tenants.items():
            while budgets.is_over(tenant.budget, usage.of(manager, name)):
                if not await capacity.evict_one(manager, usage.up(manager, name)):
                    break

    async def relieve_storage(self) -> None:
        """Start the sleep of every growing guest at once, since one that waits goes on writing."""
        manager = self._manager
        free, reserve = manager.storage.free_and_total()[0], manager.reserve()
        if free >= reserve:
            self._baselines.clear()
            return
        for instance, vm in self._candidates():
            try:
                taken = _storage_taken(manager, instance, vm)
            except OSError:
                continue  # Its VM has just ended.
            if free >= reserve // 2:
                self._baselines[vm] = taken
            is_growing = taken - self._baselines.setdefault(vm, taken) >= GROWTH_BYTES
            is_spared = instance.inspectors and free >= reserve // 4
            if is_growing and not is_spared:
                self._displace(instance, vm, displacement.STORAGE)

    async def relieve_memory(self) -> None:
        """Save one guest at a time, the largest first, so that no more sleep than must."""
        while budgets.is_out_of_memory(*self._manager.vmm.memory()):
            if not (candidates := self._candidates()):
                return
            instance, vm = max(candidates, key=lambda c: displacement.resident_bytes(c[0]))
            saving = self._displace(instance, vm, displacement.MEMORY)
            await asyncio.wait([saving], timeout=_SAVE_SECONDS)

    async def bring_back(self) -> None:
        """Wake the displaced agents, whose work may go on without any request."""
        manager = self._manager
        for instance in displacement.displaced(manager):
            # After a failed wake, `status` has the cause and the next request tries again.
            with contextlib.suppress(OperationError):
                if "wake" not in instance.row.problems and capacity.has_room(manager, instance):
                    await manager.wake(instance)

    def _candidates(self) -> list[tuple[Instance, RunningVm]]:
        now = time.monotonic()
        return [
            (instance, vm)
            for instance in list(self._manager.registry.loaded.values())
            if (vm := instance.vm)
            and vm.has_booted
            and instance.declared
            and not (instance.is_locked or instance.quarantined or instance.row.scratch)
            and now >= self._retry_at.get(vm, now)
        ]

    def _displace(self, instance: Instance, vm: RunningVm, cause: str) -> asyncio.Task[None]:
        self._retry_at[vm] = time.monotonic() + _RETRY_SECONDS
        return self._manager.tasks.spawn(_displace(self._manager, instance, vm, cause))


async def _displace(
    manager: InstanceManager, instance: Instance, vm: RunningVm, cause: str
) -> None:
    async with manager.lock(instance) as locked:
        if instance.vm is not vm or instance.quarantined:
            return
        vm.draining = True
        if instance.working_requests:
            await asyncio.sleep(_DRAIN_SECONDS)
        cut = counted(instance.working_requests, "open request")
        await sleep.sleep(manager, locked, vm, cause)
        text = f"the host ran {cause} and put the agent to sleep, cutting its connections and {cut}"
        # A notice that no caller has had yet, such as one of lost memory, must still reach them.
        untold = instance.row.untold_notice or ""
        told = "; ".join(dict.fromkeys(filter(None, (*untold.split("; "), text))))
        await locked.commit_or_retry(notice=Notice.now(told, instance.row.generation + 1))
    manager.audit.record(instance.row, "displace", audit.Entry(text, "failed"))
    manager.alert("agent displaced", instance.row.name, text)


def _storage_taken(manager: InstanceManager, instance: Instance, vm: RunningVm) -> int:
    """Return a count that rises when the guest takes space on the volume."""
    if not manager.storage.reflinks:
        return instance.disk.stat().st_blocks * 512
    # Overwriting a block that is shared with a template takes space without growing the file.
    return vm.process.written_bytes()
