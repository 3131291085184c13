"""Puts the scheduler's parts together, without the listeners and signals of its process."""

from collections.abc import Callable
from pathlib import Path

from fleetspec.scheduler.actions import monitor
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.controllers import startup
from fleetspec.scheduler.gateway.server import Gateway
from fleetspec.scheduler.groups.hooks import Groups
from fleetspec.scheduler.lifecycle import recovery
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination, source
from fleetspec.scheduler.system import release
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm.vmm import Firecracker, Vmm


class Scheduler:
    def __init__(
        self, current: Path, runtime: str, vmm: Callable[[Storage], Vmm] = Firecracker
    ) -> None:
        """`current` is the link to the release, which a reload reads again."""
        manager = self.manager = InstanceManager(release.load(current), vmm)
        manager.hooks.groups = Groups(manager)
        startup.watch_vms(manager)
        self.gateway, self.backup = Gateway(manager), Backup(manager)
        self.calls = Calls(manager, self.backup, current, runtime)

    async def start(self) -> None:
        """Adopt what an earlier scheduler left, and start the background loops."""
        manager = self.manager
        if manager.registry.membership == "unsure":
            await self.backup.ask_standing()
        await monitor.recover(manager)
        await source.finish(manager)
        await destination.finish(manager)
        await recovery.recover(manager)
        startup.start_loops(manager)
        manager.tasks.supervise("action monitor", lambda: monitor.mind_forever(manager))
        manager.tasks.supervise("membership check", self.backup.watch_forever)
        manager.tasks.supervise("backup", self.backup.upload_forever)
