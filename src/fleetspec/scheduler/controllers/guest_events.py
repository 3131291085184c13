"""Acts at once when a running agent has crashed or holds an old secret, with no request waiting."""

import asyncio
import time

from fleetspec.scheduler.lifecycle import wake
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm

# A guest that keeps reporting must not keep the host busy.
_PAUSE_SECONDS = 1


class GuestEvents:
    def __init__(self, manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
        self._manager, self._instance, self._vm = manager, instance, vm
        self._is_queued = False
        self._not_before = 0.0

    @classmethod
    def start(cls, manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
        events = cls(manager, instance, vm)
        vm.link.on_attention, vm.on_stale = events.crashed, events.queue

    def crashed(self) -> None:
        self._vm.require_handshake()  # Requests wait until the process is back and verified.
        self.queue()

    def queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self._manager.tasks.spawn(self._handle())

    async def _handle(self) -> None:
        manager, instance, vm = self._manager, self._instance, self._vm
        await asyncio.sleep(self._not_before - time.monotonic())
        if instance.vm is not vm:
            return
        async with (manager.lock_to_save if vm.outdated else manager.lock)(instance) as locked:
            self._is_queued, self._not_before = False, time.monotonic() + _PAUSE_SECONDS
            if instance.vm is vm and not (instance.quarantined or instance.row.scratch):
                # The last holder of the lock may have found it coherent just before the crash.
                vm.require_handshake()
                await wake.bring_up(manager, locked)
