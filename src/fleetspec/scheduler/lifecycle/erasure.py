"""Erases an instance. Its key is deleted first, which makes everything sealed under it useless."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fleetspec.contract.control import Erased
from fleetspec.scheduler.lifecycle import usage
from fleetspec.scheduler.lifecycle.instance import ROW_FILE, Instance, LockedInstance
from fleetspec.scheduler.snapshots.vault import KEY
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import anonymization

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


async def erase_family(
    manager: InstanceManager, root: Instance, cause: str, only_if: Callable[[], bool]
) -> Erased:
    """Erase an instance with its forks, because they hold its memory."""
    if not root.row.scratch:
        manager.registry.require_all_known(root.row.tenant)
    while True:
        async with manager.lock_many(family(manager, root), fetch=False) as locked:
            root.refuse_if_gone()
            # A fork may have been published while the locks were being taken.
            if set(family(manager, root)) <= set(locked):
                by_id = {instance.row.id: instance for instance in locked}
                if not only_if():
                    return Erased(names=())
                erased = await _erase_tree(manager, by_id[root.row.id], by_id, cause)
                break
    # The blocks that were counted as its own may now be another fork's.
    for sibling in () if root.row.scratch else usage.siblings(manager, root.row):
        if sibling.created > root.row.created:
            manager.tasks.spawn(usage.account(manager, manager.registry.load(sibling)))
    return erased


def family(manager: InstanceManager, root: Instance) -> Iterator[Instance]:
    """The instance, its forks, their forks, and so on."""
    yield root
    for fork in map(manager.registry.load, manager.database.forks_of(root.row)):
        if not fork.erased:
            yield from family(manager, fork)


async def erase(
    manager: InstanceManager,
    instance: LockedInstance,
    cause: str = "",
    *,
    stores_later: bool = False,
) -> list[str]:
    """Erase one instance, and describe whatever could not be erased."""
    row, groups = instance.row, manager.hooks.groups
    backup = None if row.scratch else manager.hooks.backup
    if not row.scratch:
        manager.registry.require_membership()  # Its stores and backup may be another host's by now.
    async with manager.audit.operation(instance, "erase") as entry:
        await instance.end_vm()
        await asyncio.to_thread(manager.ready.erase, row.id)
        await groups.before_erase(row)
        if backup:
            await backup.before_erase(row)
        if instance.directory.exists():
            # Without the row's copy, a rebuilt index does not bring the instance back.
            for name in (KEY, f"{KEY}.partial", ROW_FILE):
                (instance.directory / name).unlink(missing_ok=True)
            await asyncio.to_thread(files.sync, instance.directory)
        failpoints.reach("erase.keyless")
        await manager.ledger.forget_instance(row.id)
        await manager.database.forget_instance(row.id)
        instance.erased = True
        failpoints.reach("erase.forgotten")
        # The trash is bypassed: the disk is plaintext, and the caller is told that it is gone.
        left = await asyncio.to_thread(delete, instance.directory)
        for earlier in manager.storage.superseded.glob(f"*/{row.id}"):
            left += await asyncio.to_thread(delete, earlier)
        if not stores_later:
            left += await groups.after_erase(row)
        if backup:
            left += await backup.after_erase(row)
        if not row.scratch:
            left += await anonymization.purge(manager.audit, manager.ledger)
        entry.detail = "; ".join(filter(None, [cause, *left]))
        entry.outcome = "failed" if left else "ok"
    return left


def delete(directory: Path) -> list[str]:
    """Delete a directory, and describe each file that is left."""
    shutil.rmtree(directory, ignore_errors=True)
    left = sorted(path for path in directory.rglob("*") if not path.is_dir())
    return [f"the file {path}, which could not be deleted" for path in left]


async def _erase_tree(
    manager: InstanceManager, root: LockedInstance, locked: dict[str, LockedInstance], cause: str
) -> Erased:
    root.refuse_if_quarantined()
    names = [root.row.name]
    left: list[str] = []
    for row in manager.database.forks_of(root.row):
        try:
            if row.id in locked:
                erased = await _erase_tree(manager, locked[row.id], locked, cause)
                names += erased.names
                left += erased.unreached
        except OperationError as error:
            left.append(f"the fork {row.name}: {error}")
    left += await erase(manager, root, cause)
    return Erased(names=tuple(names), unreached=tuple(left))
