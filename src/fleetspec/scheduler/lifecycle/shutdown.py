"""Puts every agent to sleep before the host goes down, and wakes those agents afterwards."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from typing import TYPE_CHECKING

from fleetspec.contract.control import CLOSED_SECONDS
from fleetspec.scheduler.lifecycle import capture, sleep
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.errors import OperationError, describe, harmless

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_WAKES_AT_ONCE = 2


async def for_reboot(manager: InstanceManager, *, force: bool) -> dict[str, str]:
    """Close the host as `close` does. It opens again by itself if no reboot follows."""
    stays_closed = 0
    try:
        unsaved = await close(manager)
        stays_closed = CLOSED_SECONDS if force or not unsaved else 0
        return unsaved
    finally:
        manager.closed_until = time.monotonic() + stays_closed
        manager.tasks.spawn(resume(manager))


async def close(manager: InstanceManager) -> dict[str, str]:
    """Start no more VMs, and save those that run."""
    manager.closed_until = math.inf
    unsaved = await save_all(manager)
    for hook in manager.hooks.closed:
        await hook()
    return unsaved


async def save_all(manager: InstanceManager) -> dict[str, str]:
    """Put every agent to sleep, and return the cause for each one that is still running."""
    up = [i for i in manager.registry.running() if not i.row.scratch]
    causes = await asyncio.gather(*(_save(manager, instance) for instance in up))
    return {i.row.name: harmless(cause) for i, cause in zip(up, causes, strict=True) if cause}


async def resume(manager: InstanceManager) -> None:
    """Wake the agents that were put to sleep while busy, since no request may come for them."""
    if manager.closed_until == math.inf:
        return
    await asyncio.sleep(manager.closed_until - time.monotonic())
    instances = manager.registry.load_ids(manager.database.counts.interrupted)

    async def work() -> None:
        for instance in instances:
            with contextlib.suppress(OperationError):  # `status` has the cause.
                await manager.wake(instance)

    await asyncio.gather(*(work() for _ in range(_WAKES_AT_ONCE)))


async def _save(manager: InstanceManager, instance: Instance) -> str | None:
    try:
        async with manager.lock_to_save(instance) as locked:
            if vm := instance.vm:
                if vm.phase == "booting":
                    return "its guest does not answer"
                await capture.drain(instance, vm)
                await sleep.sleep(manager, locked, vm, sleep.FOR_SHUTDOWN)
    except (OperationError, OSError) as error:
        return describe(error) if instance.vm else None
    return None
