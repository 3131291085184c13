"""Samples each running guest, puts it to sleep when it is idle, and corrects its clock."""

import asyncio
import time

from fleetspec.contract import guest
from fleetspec.contract.host import SuspendPolicy
from fleetspec.policy import compatibility, idle
from fleetspec.scheduler.lifecycle import activity, handshake, sleep, usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system.errors import OperationError

_ANSWER_SECONDS = 10
_RETRY_SECONDS = 15
_BRIEF_WAIT_SECONDS = 1
_MEASURE_SECONDS = 60


class IdleMonitor:
    def __init__(self, manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
        self._manager, self._instance, self._vm = manager, instance, vm

    @classmethod
    def start(cls, manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
        name = f"idle monitor of {instance.row.tenant}/{instance.row.agent}"
        manager.tasks.supervise(name, cls(manager, instance, vm).run)

    async def run(self) -> None:
        instance, vm = self._instance, self._vm
        measured = time.monotonic()
        pause = idle.sampling_interval(self._policy())
        while await self._pause(pause):
            idle_for = activity.idle_seconds(instance, vm) if vm.has_booted else 0
            pause = idle.next_look(self._policy(), idle_for)
            if instance.is_locked or instance.quarantined or not instance.declared:
                continue
            try:
                if time.monotonic() - measured > _MEASURE_SECONDS:
                    measured = time.monotonic()
                    await usage.account(self._manager, instance)
                await self._look()
            except OperationError:
                vm.last_busy = time.monotonic()  # Not knowing counts as busy.
                pause = _RETRY_SECONDS

    async def _pause(self, seconds: float) -> bool:
        """Wait, more briefly if the agent calls the gateway. Return whether its VM still runs."""
        vm, ended = self._vm, self._vm.process.ended
        vm.began_waiting = asyncio.get_running_loop().create_future()
        ends = [ended, vm.began_waiting]
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if vm.began_waiting.done():
            await asyncio.wait([ended], timeout=_BRIEF_WAIT_SECONDS)
        return not ended.done()

    async def _look(self) -> None:
        manager, instance, vm = self._manager, self._instance, self._vm
        if not vm.has_booted:
            async with manager.lock(instance) as locked:
                if instance.vm is vm:
                    await handshake.repeat(manager, locked, vm)
        has_baseline, asked = vm.cpu_sample is not None, time.time()
        await self._correct_clock((await self._observe()).now, asked)
        if not (has_baseline and self._is_idle()):
            return
        async with manager.lock_to_save(instance) as locked:
            if instance.vm is vm and self._is_idle():
                await self._observe()  # The wait for a slot may have been long.
                if self._is_idle():
                    await sleep.sleep(manager, locked, vm, "waiting" if locked.awaited else "idle")

    async def _observe(self) -> guest.Activity:
        interval, waits = idle.sampling_interval(self._policy()), self._excused_waits()
        return await activity.observe(self._manager, self._instance, self._vm, interval, waits)

    def _is_idle(self) -> bool:
        instance, vm = self._instance, self._vm
        if instance.working_requests if self._excused_waits() else vm.callers.open:
            return False
        return idle.should_sleep(self._policy(), activity.idle_seconds(instance, vm))

    def _excused_waits(self) -> int:
        return idle.excused(self._policy(), len(self._instance.awaited))

    def _policy(self) -> SuspendPolicy:
        agent = self._instance.declared
        policy = agent.config.suspend if agent else SuspendPolicy(idle_after=None)
        policy = self._manager.metering.pauses.resolved(self._instance.row, policy)
        return idle.while_waiting(policy) if self._instance.awaited else policy

    async def _correct_clock(self, read: float, asked: float) -> None:
        manager, vm, margin = self._manager, self._vm, compatibility.CLOCK_TOLERANCE / 2
        before, vm.guest_time = vm.guest_time, read
        if self._instance.is_locked or asked - margin <= read <= time.time() + margin:
            return
        async with manager.lock(self._instance) as locked:
            await vm.link.call(guest.CLOCK, guest.Clock(now=time.time()), _ANSWER_SECONDS)
            vm.guest_time = None
            if compatibility.ran_backwards(before if before is not None else asked, read):
                await handshake.report_clock(manager, locked, "wall clock", asked - read)
