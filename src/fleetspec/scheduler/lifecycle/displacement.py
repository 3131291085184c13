"""Tracks displaced agents: those put to sleep while busy, for lack of storage or memory."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle import usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import vault
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

# These are stored as the reason of a sleep snapshot.
STORAGE, MEMORY = "out of storage", "out of memory"
CAUSES = (STORAGE, MEMORY)
# An agent that was displaced for memory sleeps at least this long.
REST_SECONDS = 30


def cause(instance: Instance) -> str | None:
    """The shortage that put the instance to sleep, if one did."""
    row = instance.row
    if not (row.interrupted and row.sleep):
        return None
    try:
        reason = vault.peek(instance.directory, row.sleep).reason
    except (OSError, ValueError):
        return None  # The wake reports the damaged manifest.
    return reason if reason in CAUSES else None


def displaced(manager: InstanceManager) -> list[Instance]:
    """The displaced instances, the longest asleep first."""
    instances = manager.registry.load_ids(manager.database.counts.interrupted)
    return sorted(filter(cause, instances), key=lambda instance: instance.row.since)


def require_room(manager: InstanceManager, instance: Instance, memory: int) -> None:
    """Refuse a wake that would bring a shortage back. An operator's `exec` is never refused."""
    if instance.inspectors:
        return
    name, why = instance.row.name, cause(instance)
    if why == STORAGE:
        manager.require_space(f"waking {name}, which was filling it,", manager.reserve())
    if why == MEMORY and 0 <= time.time() - instance.row.since < REST_SECONDS:
        message = f"{name} was put to sleep because this host ran out of memory; try again"
        raise OperationError("unavailable", message)
    # Below half the reserve, an agent wakes only if there is room to save its memory again.
    manager.require_space(f"waking {name}", min(manager.reserve() // 2, memory))


def promised_memory(manager: InstanceManager) -> int:
    """How much the guests that have returned from a memory shortage may still grow.

    The next guest returns only if this fits too, so that they cannot displace each other again.
    """
    return sum(
        max(0, usage.memory_of(instance) - resident_bytes(instance))
        for instance in manager.registry.running()
        if instance.returned
    )


def resident_bytes(instance: Instance) -> int:
    """The host's memory that the instance's sleep would free."""
    try:
        return instance.vm.process.private_bytes() if instance.vm else 0
    except OSError:
        return 0  # Its VM has just ended.


@contextlib.contextmanager
def inspecting(instance: Instance) -> Iterator[None]:
    """Let an operator into a displaced instance, for example to stop what fills its disk."""
    instance.inspectors += 1
    try:
        yield
    finally:
        instance.inspectors -= 1


def problems(manager: InstanceManager) -> Iterator[str]:
    """Yield a line for `status` about each shortage that keeps agents asleep."""
    remedies = {
        STORAGE: "all of `storage.reserve` is free; erase instances or grow the volume",
        MEMORY: "their memory fits; lower a `budget.memory` or add a host",
    }
    for why, count in Counter(map(cause, displaced(manager))).items():
        if why:
            yield f"busy agents asleep as it ran {why}: {count}. They wake once {remedies[why]}"
