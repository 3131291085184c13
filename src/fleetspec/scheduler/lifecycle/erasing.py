"""Erasing an instance: its key goes first, and with it the use of everything sealed."""

import asyncio
import shutil
from pathlib import Path

from fleetspec.contract.control import Erased
from fleetspec.scheduler.lifecycle import anonymizing, journal, sleeping
from fleetspec.scheduler.lifecycle.groups import footprints
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import ROW_FILE, Instance
from fleetspec.scheduler.snapshots.vault import KEY
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.refusal import Refused


async def erase_with_forks(host: Host, instance: Instance, cause: str = "") -> Erased:
    """Forks hold their parent's memory, so they go too. Takes their locks itself."""
    instance.refuse_if_quarantined()
    names = [instance.row.name]
    unreached: list[str] = []
    for row in host.database.forks_of(instance.row):
        fork = host.take(row)
        try:
            async with fork.changing():
                erased = await erase_with_forks(host, fork, cause)
            names += erased.names
            unreached += erased.unreached
        except Refused as error:
            if not fork.erased:
                unreached.append(f"the fork {row.name}: {error}")
    unreached += await erase(host, instance, cause)
    return Erased(names=tuple(names), unreached=tuple(unreached))


async def erase(
    host: Host, instance: Instance, cause: str = "", *, stores_later: bool = False
) -> list[str]:
    """Gives what is left of it."""
    offsite = None if instance.row.scratch else host.backup
    if not instance.row.scratch:
        host.require_standing()  # its stores and its backup may be another host's by now
    async with journal.audited(host, instance, "erase") as entry:
        run, instance.run = instance.run, None
        if run is not None:
            await sleeping.end_keeping_spare(host, instance, run)
        await footprints.doom(host, instance.row.id)
        if offsite:
            await offsite.doom(instance.row)
        if instance.directory.exists():
            # Without the row's copy, a rebuilt index does not bring the instance back.
            for name in (KEY, f"{KEY}.partial", ROW_FILE):
                (instance.directory / name).unlink(missing_ok=True)
            await asyncio.to_thread(files.sync, instance.directory)
        await host.ledger.forget_instance(instance.row.id)
        await host.database.forget_instance(instance.row.id)
        instance.erased = True
        # Not by way of the trash: its disk is plaintext, and the caller is told that it is gone.
        unreached = await asyncio.to_thread(delete, instance.directory)
        for earlier in host.storage.superseded.glob(f"*/{instance.row.id}"):
            unreached += await asyncio.to_thread(delete, earlier)
        if not stores_later:
            unreached += await footprints.erase(host, instance.row.id)
        if offsite:
            unreached += await offsite.erase(instance.row)
        if not instance.row.scratch:
            unreached += await anonymizing.purge(host)
        entry.detail = "; ".join(filter(None, [cause, *unreached]))
        entry.outcome = "failed" if unreached else "ok"
    return unreached


def delete(directory: Path) -> list[str]:
    """Gives what is left."""
    shutil.rmtree(directory, ignore_errors=True)
    left = sorted(path for path in directory.rglob("*") if not path.is_dir())
    return [f"the file {path}, which could not be deleted" for path in left]
