"""Acts at once when a running agent has crashed or holds an old secret, with no request waiting."""

import asyncio

from fleetspec.scheduler.lifecycle import waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run

# A guest that keeps asking must not keep the host busy.
_PAUSE_SECONDS = 1


class _Attendant:
    def __init__(self, host: Host, instance: Instance, run: Run) -> None:
        self._host, self._instance, self._run = host, instance, run
        self._is_queued = False
        self._not_before = 0.0

    def crashed(self) -> None:
        self._run.coherent = False  # requests wait until the process is back and verified
        self.queue()

    def queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self._host.spawn(self._attend())

    async def _attend(self) -> None:
        host, instance, run = self._host, self._instance, self._run
        clock = asyncio.get_running_loop().time
        await asyncio.sleep(self._not_before - clock())
        if instance.run is not run:
            return
        async with host.saving(instance) if run.outdated else instance.changing():
            self._is_queued, self._not_before = False, clock() + _PAUSE_SECONDS
            if instance.run is run and not (instance.quarantined or instance.row.scratch):
                # Whoever had the lock may have found it coherent just before the crash.
                run.coherent = run.coherent and run.outdated
                await waking.bring_up(host, instance)


def begin(host: Host) -> None:
    """Called once, before any VM is adopted."""

    def greet(instance: Instance, run: Run) -> None:
        attendant = _Attendant(host, instance, run)
        run.vm.link.on_attention, run.on_stale = attendant.crashed, attendant.queue

    host.greeters.append(greet)
