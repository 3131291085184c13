"""Stops a suspect instance where it stands, and keeps all of it as evidence."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle import checkpoints, sleep
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


async def begin(manager: InstanceManager, instance: Instance) -> None:
    """The VM is paused before the lock is taken, because a guest can keep that lock held."""
    if not instance.reserved_memory:
        _require_stored(instance)
    instance.halts += 1
    try:
        await _halt(instance)
        async with (
            manager.lock(instance) as locked,
            manager.audit.operation(instance, "quarantine") as entry,
        ):
            _require_stored(instance)  # Its first start may have failed meanwhile.
            await _halt(instance)
            await locked.commit_or_retry(quarantined=True)
            entry.detail = await _keep_evidence(manager, locked)
    finally:
        instance.halts -= 1


async def lift(manager: InstanceManager, instance: LockedInstance) -> None:
    if instance.row.quarantined:
        async with manager.audit.operation(instance, "release"):
            if instance.vm:
                await sleep.sleep(manager, instance, instance.vm, "quarantine")
            await instance.commit(quarantined=False)
            await instance.set_problem("wake", None)


def _require_stored(instance: Instance) -> None:
    if not instance.stored:
        message = f"{instance.row.name} has never run, so there is nothing to stop"
        raise OperationError("conflict", message)


async def _halt(instance: Instance) -> None:
    if vm := instance.vm:
        vm.enter("paused")
        vm.egress.close()
        vm.link.close()
        with contextlib.suppress(OperationError):  # The VM has ended meanwhile.
            await vm.api.pause()


async def _keep_evidence(manager: InstanceManager, instance: LockedInstance) -> str:
    if instance.row.state == "new":
        return "it never came up"
    name = time.strftime("quarantine-%Y%m%d-%H%M%S", time.gmtime())
    saved = manager.database.checkpoints(instance.row.id)
    if earlier := sum((each.info.name or "").startswith(name) for each in saved):
        name += f"-{earlier + 1}"
    try:
        if instance.vm:
            await sleep.sleep(manager, instance, instance.vm, "quarantine")
        await checkpoints.create(manager, instance, "quarantine", name, salvage=True)
    except OperationError as error:
        message = f"{instance.row.name} is stopped, but has no checkpoint: {error}; then try again"
        raise OperationError(error.code, message) from None
    return f"kept as {name}"
