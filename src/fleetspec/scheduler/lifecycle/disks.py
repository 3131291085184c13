"""Creates and sizes an instance's own disk."""

import asyncio
import os
from pathlib import Path

from fleetspec.scheduler.lifecycle import garbage
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id


async def give_disk(instance: LockedInstance, source: Path) -> None:
    """Clone `source` as the disk of an instance that has never run."""
    disk = new_disk(instance)

    def clone() -> None:
        files.clone(source, disk)
        finish(instance, disk)

    await asyncio.to_thread(clone)
    await instance.commit(disk=disk.name)


def new_disk(instance: Instance) -> Path:
    return instance.directory / f"{garbage.DISK_PREFIX}{new_id()}.ext4"


def finish(instance: Instance, disk: Path) -> None:
    """Make a new disk durable, and private to the instance's uid."""
    os.chown(disk, instance.row.uid, instance.row.uid)
    disk.chmod(0o600)
    files.sync(disk)
    files.sync(disk.parent)


def size_for(instance: Instance, wanted: int) -> int:
    try:
        return max(wanted, instance.disk.stat().st_size)
    except FileNotFoundError:
        message = f"{instance.disk} is missing; restore a checkpoint"
        raise OperationError("damaged", message) from None
