"""Erasing an instance: its key goes first, and with it the use of everything sealed."""

import asyncio

from fleetspec.scheduler.lifecycle import journal
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import ROW_FILE, Instance
from fleetspec.scheduler.snapshots.vault import KEY
from fleetspec.scheduler.system import files


async def erase_with_forks(host: Host, instance: Instance) -> list[str]:
    """Takes the locks itself. Forks hold their parent's memory, so they go too."""
    row = instance.row
    erased = []
    async with instance.changing():
        for fork in host.database.instances_of(row.tenant, row.agent):
            if fork.forked_from == row.id and not fork.scratch:
                erased += await erase_with_forks(host, host.take(fork))
        await erase(host, instance)
    return [row.name, *erased]


async def erase(host: Host, instance: Instance) -> None:
    async with journal.audited(host, instance, "erase"):
        run, instance.run = instance.run, None
        if run is not None:
            await run.end()
        if instance.directory.exists():
            # Without the row's copy, a rebuilt index does not bring the instance back.
            for name in (KEY, f"{KEY}.partial", ROW_FILE):
                (instance.directory / name).unlink(missing_ok=True)
            await asyncio.to_thread(files.sync, instance.directory)
        await host.database.forget_instance(instance.row.id)
        instance.erased = True
        host.storage.discard(instance.directory)
