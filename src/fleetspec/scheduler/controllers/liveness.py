"""Replaces a VM whose guest has stopped answering.

The monitor takes no lock and never calls Firecracker's API, since a hung guest can block both.
Its probe is `activity`, which a supervisor of any revision answers while a hook or a command runs.
"""

import asyncio
import contextlib
import logging
import time

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.contract.host import UNRESPONSIVE_SECONDS
from fleetspec.scheduler.lifecycle import agent_output, memory_loss, old_supervisors
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system.errors import OperationError, logged

log = logging.getLogger(__name__)

# This exceeds the idle monitor's longest pause, so a guest that answers that monitor gets no probe.
_CHECK_SECONDS = 35
# A probe must go unanswered through this many waits, which add up to `unresponsive_after`.
_WAITS = 6
_STARVED_SHARE = 0.75
_PROBE_SECONDS = 86400
_FIRST_BACKOFF, _LONGEST_BACKOFF = 60, 3600


class LivenessMonitor:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        # By instance id: when it last hung, and how long its next restart must wait.
        self._backoffs: dict[str, tuple[float, float]] = {}

    def start(self, instance: Instance, vm: RunningVm) -> None:
        name = f"liveness monitor of {instance.row.tenant}/{instance.row.agent}"
        self._manager.tasks.supervise(name, lambda: self._watch(instance, vm))

    async def _watch(self, instance: Instance, vm: RunningVm) -> None:
        while not vm.process.ended.done():
            sample, limit = vm.cpu_sample, _limit(instance, vm) or UNRESPONSIVE_SECONDS
            await asyncio.wait([vm.process.ended], timeout=min(_CHECK_SECONDS, limit / 3))
            if vm.cpu_sample != sample or _is_excused(instance, vm):
                continue
            limit = _limit(instance, vm) or UNRESPONSIVE_SECONDS  # The wait may have changed it.
            if await self._is_hung(instance, vm, limit):
                if _limit(instance, vm):
                    await self._replace(instance, vm, limit)
                elif not instance.is_locked:
                    vm.enter("booting")  # The next handshake fails, and `status` reports that.

    async def _is_hung(self, instance: Instance, vm: RunningVm, limit: float) -> bool:
        probe = self._manager.tasks.spawn(self._probe(instance, vm))
        unanswered, seconds = 0, limit / _WAITS
        while unanswered < _WAITS:
            began, starved = time.monotonic(), vm.jail.cpu_time().starved
            await asyncio.wait([probe], timeout=seconds)
            if probe.done() or _is_excused(instance, vm):
                return False
            # The guest is not at fault if the scheduler stalled, or if the host gave it no CPU.
            is_late = time.monotonic() - began >= seconds * 1.25
            if is_late or vm.jail.cpu_time().starved - starved > seconds * _STARVED_SHARE:
                continue
            unanswered += 1
            if unanswered == _WAITS // 2:
                vm.link.disconnect()  # If only the connection is stuck, the next gets the probe.
        return True

    async def _probe(self, instance: Instance, vm: RunningVm) -> None:
        with contextlib.suppress(OperationError):  # A refusal is an answer too.
            seen = await old_supervisors.call_for_log(vm, guest.ACTIVITY, Nothing(), _PROBE_SECONDS)
            memory_loss.take_activity(self._manager, instance, vm, seen)

    async def _replace(self, instance: Instance, vm: RunningVm, limit: float) -> None:
        """Kill the VM, which cuts its requests and fails any operation that waits for it."""
        manager, generation = self._manager, instance.row.generation
        cause = f"its guest did not answer for {limit:g} s, so its VM was killed"
        where = agent_output.keep_console(manager, instance, vm.jail, f"{cause};")
        vm.killed_because = f"{cause}; {where}"
        vm.link.why_ended = lambda: cause
        vm.require_handshake()
        vm.process.kill()
        await asyncio.wait([vm.process.ended])
        with contextlib.suppress(OperationError):  # It was erased or moved.
            async with manager.lock(instance):  # Taking the lock records and reports the loss.
                pass
        while _awaits_restart(instance, generation):
            await asyncio.sleep(self._next_backoff(instance.row.id))
            if _awaits_restart(instance, generation):
                with logged(log):
                    await manager.wake(instance)

    def _next_backoff(self, instance_id: str) -> float:
        """Return 0 for a first restart, and double the wait for each that soon follows."""
        now = time.monotonic()
        since = now - 2 * _LONGEST_BACKOFF
        self._backoffs = {key: last for key, last in self._backoffs.items() if last[0] > since}
        _, wait = self._backoffs.get(instance_id, (now, 0))
        self._backoffs[instance_id] = (now, min(_LONGEST_BACKOFF, wait * 2 or _FIRST_BACKOFF))
        return wait


def _limit(instance: Instance, vm: RunningVm) -> float | None:
    """Return how long the guest may stay silent, or None if it is never to be replaced."""
    if not (agent := instance.declared) or not (limit := agent.config.suspend.unresponsive_after):
        return None
    return limit if vm.has_booted else max(limit, agent.config.suspend.wake_timeout)


def _is_excused(instance: Instance, vm: RunningVm) -> bool:
    """A scratch copy is excused because the operation that made it has timeouts, and erases it."""
    is_paused = vm.in_snapshot or vm.phase == "paused" or instance.quarantined
    return is_paused or instance.row.scratch or vm.process.ended.done()


def _awaits_restart(instance: Instance, generation: int) -> bool:
    is_stopped = (instance.row.state, instance.row.generation) == ("stopped", generation)
    return is_stopped and bool(instance.declared) and not (instance.erased or instance.quarantined)
