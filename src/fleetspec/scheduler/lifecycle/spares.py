"""Decides when the host's spare jail and spare network namespace are replaced."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.running_vm import RunningVm

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

# By then, a wake and its first requests are over.
_AFTER_LOAD_SECONDS = 10


async def replace_after_load(manager: InstanceManager, vm: RunningVm) -> None:
    await asyncio.wait([vm.process.ended], timeout=_AFTER_LOAD_SECONDS)
    await replace(manager)


async def replace(manager: InstanceManager) -> None:
    """Make the spares that are missing. If this fails, the next load starts its own jailer."""
    await manager.slots.lull()
    if time.monotonic() < manager.closed_until:
        return
    release = manager.release
    firecracker = manager.storage.artifacts / release.host.artifacts.firecracker
    await manager.vmm.prepare(firecracker, release.probe.jailer, release.probe.network)
