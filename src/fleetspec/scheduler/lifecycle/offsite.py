"""What the lifecycle asks of backup, which stands above it."""

from typing import Protocol

from fleetspec.contract.actions import Action
from fleetspec.contract.transit import BackupStatus
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import InstanceRow


class Offsite(Protocol):
    def status(self) -> BackupStatus | None: ...

    async def witness(self, instance: Instance, action: Action) -> None: ...

    async def doom(self, row: InstanceRow) -> None: ...

    async def erase(self, row: InstanceRow) -> list[str]: ...
