"""Puts an instance to sleep once its user has been awake for as long as the budget allows."""

import contextlib
import functools

from fleetspec.scheduler.lifecycle import capture, sleep, usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

LOOK_SECONDS = 5


async def enforce(manager: InstanceManager) -> None:
    limited = [each for each in manager.registry.running() if usage.user_budget(each).awake_per_day]
    if limited:
        manager.metering.meter.catch_up()
    for instance in limited:
        if _must_sleep(manager, instance) and not instance.is_locked:
            name = f"sleep for the budget of {instance.row.id}"
            manager.tasks.start_round(name, functools.partial(_sleep, manager, instance))


def _must_sleep(manager: InstanceManager, instance: Instance) -> bool:
    is_free = not (instance.inspectors or instance.quarantined)
    return is_free and instance.is_running and usage.is_out_of_time(manager, instance)


async def _sleep(manager: InstanceManager, instance: Instance) -> None:
    with contextlib.suppress(OperationError):  # It is the instance's problem, which `status` shows.
        async with manager.lock_to_save(instance) as locked:
            if (vm := instance.vm) and vm.has_booted and _must_sleep(manager, instance):
                await capture.drain(instance, vm)
                await sleep.sleep(manager, locked, vm, "budget")
