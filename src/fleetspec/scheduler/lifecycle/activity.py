"""Measures how long a running agent has been idle, from its guest and from what the host sees."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.policy import idle
from fleetspec.scheduler.lifecycle import memory_loss, old_supervisors
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_ANSWER_SECONDS = 10


async def observe(
    manager: InstanceManager, instance: Instance, vm: RunningVm, interval: float, waits: int = 0
) -> guest.Activity:
    """Ask the guest what it has been doing, and collect its log."""
    seen = await old_supervisors.call_for_log(vm, guest.ACTIVITY, Nothing(), _ANSWER_SECONDS)
    memory_loss.take_activity(manager, instance, vm, seen)
    now = time.monotonic()
    then, used = vm.cpu_sample or (now, seen.cpu_seconds)
    # Over a very short time, one timer tick would look like work.
    share = (seen.cpu_seconds - used) / max(now - then, interval)
    vm.cpu_sample = (now, seen.cpu_seconds)
    # A gateway call that is not in `awaited` keeps the agent awake, since no reply would wake it.
    holds = seen.holds + max(0, seen.calls - len(instance.awaited))
    if idle.is_busy(idle.Observed(vm.callers.open, holds, share, seen.work, waits)):
        vm.last_busy = now
    unasked = idle.Observed(0, holds, share, seen.work, len(instance.awaited))
    span = min(now - then, interval)
    busy = idle.is_busy(unasked) or _did_io(instance, vm, within=interval)
    manager.metering.looked(instance, span, busy=busy)
    return seen


async def collect_log(manager: InstanceManager, instance: Instance) -> None:
    """Fetch a running guest's latest output and report, if it answers."""
    if (vm := instance.vm) and vm.has_booted and not vm.draining:
        with contextlib.suppress(OperationError):
            await observe(manager, instance, vm, 1.0)


def idle_seconds(instance: Instance, vm: RunningVm) -> float:
    now = time.monotonic()
    return now - idle.last_busy(_io(instance, vm), _worked_at(vm), now)


def idle_seconds_under_pressure(instance: Instance, vm: RunningVm) -> float:
    """Return the idle time for an eviction, which must not interrupt a background job."""
    if idle.is_mid_job(_io(instance, vm), vm.callers.ended_at, time.monotonic()):
        return 0.0
    return idle_seconds(instance, vm)


def _did_io(instance: Instance, vm: RunningVm, within: float) -> bool:
    """Whether disk or network work made the agent busy in the last `within` seconds."""
    now = time.monotonic()
    return idle.last_io(_io(instance, vm), _worked_at(vm), now) > now - within


def _worked_at(vm: RunningVm) -> float:
    """A request can begin and reach its wait between two samples, so its start counts too."""
    return max(vm.last_busy, vm.callers.began_at)


def _io(instance: Instance, vm: RunningVm) -> idle.Io:
    traffic, flows = vm.egress.traffic, vm.egress.flows()
    in_use = any(flow.used_at >= vm.callers.began_at for flow in flows)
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
