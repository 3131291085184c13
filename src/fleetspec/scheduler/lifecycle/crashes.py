"""Counts an instance's crashes, out-of-memory kills and full disks, and alerts on them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fleetspec.contract import guest
from fleetspec.contract.control import Crashes
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import metrics

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

FULL_DISK = "its disk is full; raise its `disk`, or delete files with `fleetspec agent exec`"
_ALERT_EVERY_SECONDS = 600


def current(row: InstanceRow) -> Crashes:
    """A crash loop is over once its problem is, as after a restore."""
    crashes = row.crashes or Crashes()
    return replace(crashes, looping=crashes.looping and "wake" in row.problems)


def after(
    manager: InstanceManager, instance: Instance, statuses: Sequence[int | None], kills: int = 0
) -> Crashes:
    """Count these exits and kills, and return the record for the instance's row."""
    row, crashes = instance.row, instance.row.crashes or Crashes()
    if not (statuses or kills):
        return crashes
    if (agent := instance.declared) and not row.scratch:
        manager.tallies.for_requests(instance).crashes += len(statuses)
        amounts = {metrics.RESTARTS: len(statuses), metrics.OUT_OF_MEMORY_KILLS: kills}
        for counter in filter(amounts.get, amounts):
            counter.labels(row.tenant, row.agent, agent.side).inc(amounts[counter])
    return replace(
        crashes,
        restarts=crashes.restarts + len(statuses),
        exit_status=statuses[-1] if statuses else crashes.exit_status,
        out_of_memory_kills=crashes.out_of_memory_kills + kills,
        last_at=time.time(),
    )


def is_news(instance: Instance, trouble: guest.Trouble | None) -> bool:
    was_full = current(instance.row).disk_full
    return trouble is not None and trouble != guest.Trouble(disk_full=was_full)


async def record(
    manager: InstanceManager,
    instance: LockedInstance,
    vm: RunningVm,
    trouble: guest.Trouble | None,
    *,
    looping: bool | None = None,
) -> None:
    """Commit what a guest has reported. `looping` is None if the report does not say."""
    before = instance.row.crashes or Crashes()
    trouble = trouble or guest.Trouble(disk_full=before.disk_full)
    statuses = [ending.status for ending in trouble.failed_starts]
    crashes = replace(
        after(manager, instance, statuses, trouble.out_of_memory_kills),
        disk_full=trouble.disk_full,
        looping=before.looping if looping is None else looping,
    )
    if crashes == before:
        return
    await instance.commit_or_retry(crashes=crashes)
    if crashes.looping and not before.looping:
        alert(manager, instance, vm, "crash loop", describe_loop(instance))
    if trouble.out_of_memory_kills:
        alert(manager, instance, vm, "out of memory", "a process was killed; raise its `memory`")
    if crashes.disk_full and not before.disk_full:
        alert(manager, instance, vm, "disk full", FULL_DISK)


def alert(
    manager: InstanceManager, instance: Instance, vm: RunningVm, event: str, detail: str
) -> None:
    """An agent that keeps crashing must not flood the webhook."""
    now = time.monotonic()
    if not instance.row.scratch and now >= vm.next_alerts.get(event, 0.0):
        vm.next_alerts[event] = now + _ALERT_EVERY_SECONDS
        manager.alert(event, instance.row.name, detail)


def describe(ending: guest.Exit) -> str:
    if ending.out_of_memory:
        return "the agent's process ran out of memory; raise its `memory`"
    how = f"by signal {-ending.status}" if ending.status < 0 else f"with status {ending.status}"
    return f"the agent's process ended {how}; see `fleetspec agent logs`"


def describe_loop(instance: Instance) -> str:
    status = instance.row.crashes.exit_status if instance.row.crashes else None
    return "crash-looping" + (
        f": {describe(guest.Exit(status=status))}" if status is not None else ""
    )
