"""Starts the controllers."""

import functools

from fleetspec.scheduler.controllers import (
    collector,
    expiry,
    guest_events,
    idle_monitor,
    liveness,
    pressure,
    schedules,
    scrubber,
    snapshot_policy,
    user_budgets,
)
from fleetspec.scheduler.lifecycle import shutdown
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.telemetry import anonymization

_METER_SECONDS = 15
_SHARED_FILES_SECONDS = 600
_UNSAVED_SECONDS = 5


def watch_vms(manager: InstanceManager) -> None:
    """Give each VM its monitors. This is called before any VM is adopted."""
    for monitor in (idle_monitor.IdleMonitor, guest_events.GuestEvents):
        manager.hooks.vm_started.append(functools.partial(monitor.start, manager))
    manager.hooks.vm_started.append(liveness.LivenessMonitor(manager).start)


def start_loops(manager: InstanceManager) -> None:
    tasks, relief = manager.tasks, pressure.Relief(manager)
    tasks.spawn(anonymization.purge(manager.audit, manager.ledger))
    tasks.spawn(shutdown.resume(manager))
    tasks.spawn(manager.metering.measure_shared())
    tasks.spawn(manager.metering.write())
    tasks.repeat("metering", manager.metering.write, _METER_SECONDS)
    tasks.repeat("metering of shared files", manager.metering.measure_shared, _SHARED_FILES_SECONDS)
    tasks.repeat("retry of unsaved changes", manager.retry_unsaved, _UNSAVED_SECONDS)
    tasks.repeat("eviction of idle agents", relief.evict_idle, pressure.EVICTION_SECONDS)
    tasks.repeat("storage monitor", relief.relieve_storage, pressure.LOOK_SECONDS)
    tasks.repeat("memory monitor", relief.relieve_memory, pressure.LOOK_SECONDS)
    tasks.repeat("return of displaced agents", relief.bring_back, pressure.RETURN_SECONDS)
    enforce = functools.partial(user_budgets.enforce, manager)
    tasks.repeat("monitor of users' budgets", enforce, user_budgets.LOOK_SECONDS)
    tasks.supervise("emptying of the trash", manager.storage.empty_trash_forever)
    for name, loop in (
        ("snapshot policy", snapshot_policy.follow_forever),
        ("garbage collector", collector.collect_forever),
        ("scrubber", scrubber.scrub_forever),
        ("schedule of wakes", schedules.keep_forever),
        ("expiry of instances", expiry.expire_forever),
    ):
        tasks.supervise(name, functools.partial(loop, manager))
