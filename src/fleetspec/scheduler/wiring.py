"""Puts the scheduler's parts together, without the listeners and signals of its process."""

from collections.abc import Callable
from pathlib import Path

from fleetspec.scheduler.actions import minding
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.gateway.server import Gateway
from fleetspec.scheduler.lifecycle import anonymizing, metering, recovery, upkeep
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.system import release
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm.vmm import Firecracker, Vmm


class Scheduler:
    def __init__(
        self, current: Path, runtime: str, vmm: Callable[[Storage], Vmm] = Firecracker
    ) -> None:
        """`current` is the link to the release, which a reload reads again."""
        self.host = Host(release.load(current), runtime, vmm, current)
        self.gateway, self.backup = Gateway(self.host), Backup(self.host)
        self.calls = Calls(self.host, self.backup)

    async def start(self) -> None:
        """Adopt what an earlier scheduler left, and start the background loops."""
        host = self.host
        if host.standing == "unsure":
            await self.backup.ask_standing()
        await minding.recover(host)
        await recovery.recover(host)
        host.spawn(anonymizing.purge(host))
        host.spawn(minding.mind_forever(host))
        host.spawn(host.storage.empty_trash_forever())
        host.spawn(upkeep.follow_policies_forever(host))
        host.spawn(upkeep.collect_forever(host))
        host.spawn(metering.write_forever(host))
        host.spawn(self.backup.watch_forever())
        host.spawn(self.backup.upload_forever())
