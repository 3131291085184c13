"""Measures how long a running agent has been idle, from its guest and from what the host sees."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.policy import idle
from fleetspec.scheduler.lifecycle import memory_loss
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


_ANSWER_SECONDS = 10


async def observe(
    manager: InstanceManager, instance: Instance, vm: RunningVm, interval: float, waits: int = 0
) -> guest.Activity:
    """Ask the guest what it has been doing, and collect its log."""
    seen = await vm.link.call(guest.ACTIVITY, Nothing(), _ANSWER_SECONDS)
    instance.append_log(seen.log)
    memory_loss.find_in_log(manager, instance, vm, seen.log)
    now = time.monotonic()
    then, used = vm.cpu_sample or (now, seen.cpu_seconds)
    # Over a very short time, one timer tick would look like work.
    share = (seen.cpu_seconds - used) / max(now - then, interval)
    vm.cpu_sample = (now, seen.cpu_seconds)
    # A call that we have not heard of, or have news for, would wait for a wake that never came.
    holds = seen.holds + max(0, seen.calls - len(instance.awaited))
    if idle.is_busy(idle.Observed(vm.callers.open, holds, share, seen.work, waits)):
        vm.last_busy = now
    unasked = idle.Observed(0, holds, share, seen.work, len(instance.awaited))
    span = min(now - then, interval)
    busy = idle.is_busy(unasked) or _did_io(instance, vm, within=interval)
    manager.metering.looked(instance, span, busy=busy)
    return seen


def idle_seconds(instance: Instance, run: RunningVm) -> float:
    now = time.monotonic()
    return now - idle.last_busy(_io(instance, run), _worked_at(run), now)


def idle_seconds_under_pressure(instance: Instance, run: RunningVm) -> float:
    """The same for an early sleep, which must not fall between two steps of a background job."""
    if idle.is_mid_job(_io(instance, run), run.callers.ended_at, time.monotonic()):
        return 0.0
    return idle_seconds(instance, run)


def _did_io(instance: Instance, run: RunningVm, within: float) -> bool:
    """Whether disk or network work made the agent busy in the last `within` seconds."""
    now = time.monotonic()
    return idle.last_io(_io(instance, run), _worked_at(run), now) > now - within


def _worked_at(run: RunningVm) -> float:
    """A request can begin and reach its wait between two looks, so its start counts too."""
    return max(run.last_busy, run.callers.began_at)


def _io(instance: Instance, run: RunningVm) -> idle.Io:
    traffic, flows = run.egress.traffic, run.egress.flows()
    in_use = any(flow.used_at >= run.callers.began_at for flow in flows)
    return idle.Io(
        written_at=_written_at(instance),
        transferred_at=traffic.transferred_at,
        touched_at=traffic.touched_at,
        awaits_reply=any(flow.awaits_reply for flow in flows),
        waits_with_connection=in_use and bool(instance.awaited),
    )


def _written_at(instance: Instance) -> float:
    """Firecracker passes each of the guest's writes to the disk's file, which sets its mtime."""
    with contextlib.suppress(FileNotFoundError):
        if instance.row.disk:
            modified = instance.disk.stat().st_mtime
            # The age is negative if the host's clock was set back since.
            if (age := time.time() - modified) >= 0:
                return time.monotonic() - age
    return idle.NEVER
