"""Records and reports that an agent lost its memory, because its VM or its process ended."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from fleetspec.contract import guest
from fleetspec.scheduler.lifecycle import agent_output, crashes
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system.tasks import uninterrupted
from fleetspec.scheduler.telemetry.audit import Entry

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_LOGGED_EXIT = re.compile(r"fleetspec: the agent ended with status (-?\d{1,3}); starting the agent")
_MARK_ROUNDING = 0.001


async def lose_memory(manager: InstanceManager, instance: LockedInstance, cause: str) -> None:
    """End an awake instance's VM without a snapshot. Its next start is from its disk."""
    await instance.end_vm()
    row = instance.row
    text = f"memory was lost ({cause}); the agent starts again from its disk"
    notice, problems = Notice.now(text, row.generation + 1), row.problems_without("wake", "sleep")
    counted = crashes.after(manager, instance, [None])
    await instance.commit_or_retry("lose-memory", notice=notice, problems=problems, crashes=counted)
    manager.audit.record(row, "lose-memory", Entry(cause, "failed"))
    if not row.scratch:
        manager.alert("memory lost", row.name, cause)


async def notice_exit(manager: InstanceManager, instance: LockedInstance) -> None:
    """Mark an awake instance as stopped if its VM is gone. Any exit counts as a failure."""
    if instance.row.state == "awake" and not instance.is_running:
        cause = "its VM or the host went down"
        if instance.vm and instance.vm.killed_because:
            cause = instance.vm.killed_because
        elif instance.vm:
            cause = f"its VM ended: {agent_output.report_end(manager, instance, instance.vm.jail)}"
        await uninterrupted(lose_memory(manager, instance, cause))


async def report_exits(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, exits: tuple[guest.Exit, ...]
) -> None:
    """Report that the supervisor restarted the agent's process, in a VM that runs on."""
    if not exits:
        return
    row, cause = instance.row, crashes.describe(exits[-1])
    text = f"memory was lost ({cause}); the agent started again from its disk"
    generation = row.generation + (row.state != "awake")  # The next callers must be told.
    counted = crashes.after(manager, instance, [ending.status for ending in exits])
    await instance.commit_or_retry(notice=Notice.now(text, generation), crashes=counted)
    manager.audit.record(row, "lose-memory", Entry(cause, "failed"))
    crashes.alert(manager, instance, vm, "memory lost", cause)


async def take_log(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, log: str
) -> None:
    """Keep the lines that a guest has handed over, and report an exit that only they tell of."""
    instance.log.append(log)
    await report_exits(manager, instance, vm, _logged_exits(vm, log))


def take_activity(
    manager: InstanceManager, instance: Instance, vm: RunningVm, seen: guest.Activity
) -> None:
    """Keep the log, and leave any report to a task that waits for the lock."""

    async def report_later() -> None:
        async with manager.lock(instance) as locked:
            await report_exits(manager, locked, vm, exits)
            await crashes.record(manager, locked, vm, seen.trouble)

    instance.log.append(seen.log)
    exits = _logged_exits(vm, seen.log)
    if exits or crashes.is_news(instance, seen.trouble):
        manager.tasks.spawn(report_later())


def unreported_exits(instance: Instance, vm: RunningVm) -> tuple[guest.Exit, ...]:
    """Find the exits that an earlier scheduler took from the guest's log, and did not commit."""
    row, log = instance.row, instance.log.read()
    reported = max(row.since, (row.crashes and row.crashes.last_at) or 0) + _MARK_ROUNDING
    lines = zip(log.text.split("\n"), log.times, strict=False)
    return _logged_exits(vm, "\n".join(line for line, at in lines if at and at > reported))


def _logged_exits(vm: RunningVm, log: str) -> tuple[guest.Exit, ...]:
    """A supervisor of revision 0 reports an exit only in the agent's log."""
    statuses = () if vm.revision else _LOGGED_EXIT.findall(log)
    return tuple(guest.Exit(status=int(status)) for status in statuses)
