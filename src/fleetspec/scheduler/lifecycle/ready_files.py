"""Turns the memory file of a VM that has just slept into the ready file for its next wake."""

from __future__ import annotations

import asyncio
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.lifecycle.vm_memory import Pages
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import describe

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)


async def end_vm_keeping_memory(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm
) -> None:
    """End a VM whose sleep is committed. Without a ready file, its next wake is only slower."""
    pages, snapshot, path = vm.memory.pages, instance.row.sleep, manager.ready.path(instance.row.id)
    seconds, covered = _lifetime(instance), vm.memory.covered
    if not seconds or manager.ready.room(manager.reserve()) < files.size_of(pages.dirty):
        return await instance.end_vm()
    assert snapshot and pages.changed
    try:
        # The changed pages may be on a tmpfs that ends with the VM, unless they are open.
        with files.open_regular(Path(pages.changed)) as changed:
            vm.process.kill()
            await asyncio.to_thread(_take_loaded, pages, path)
            await instance.end_vm()  # No VM may map the file while it is written.

            def patch() -> None:
                with open(path, "r+b", buffering=0) as memory:
                    files.patch(changed, memory, pages.dirty)
                failpoints.reach("sleep.patched")

            await asyncio.to_thread(patch)
        manager.ready.add(instance.row.id, snapshot, covered, seconds)
    except OSError as error:
        log.warning("the memory of %s is not kept ready: %s", instance.row.name, describe(error))
    finally:
        if not manager.ready.has(instance.row.id):
            manager.storage.discard(path)
        await instance.end_vm()
    return None


def _lifetime(instance: Instance) -> float:
    """Only its stamp vouches for a ready file, which `verify_disk: always` does not accept."""
    policy = instance.declared.config.suspend if instance.declared else None
    return policy.ready_for if policy and policy.verify_disk != "always" else 0


def _take_loaded(pages: Pages, target: Path) -> None:
    loaded = Path(pages.loaded)
    if pages.loaded_stamp is None:  # It is a template's, or forks share it.
        files.clone(loaded, target)
        target.chmod(0o444)
    elif files.stamp(loaded) == pages.loaded_stamp:
        loaded.replace(target)
    else:
        raise OSError(f"{loaded} was written to while its VM ran")
