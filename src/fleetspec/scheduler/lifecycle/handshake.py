"""The calls that bring a resumed guest from `booting` to `ready`. Each is safe to repeat."""

from __future__ import annotations

import asyncio
import os
import time
from typing import TYPE_CHECKING

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.policy import compatibility
from fleetspec.scheduler.lifecycle import (
    agent_output,
    crashes,
    memory_loss,
    network_policy,
    old_supervisors,
    stale_secrets,
)
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots import identity
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry.audit import Entry

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_THAW_SECONDS = 600
# The guest's clock is behind by however long the call took to arrive.
_CLOCK_ERROR = compatibility.CLOCK_TOLERANCE * 0.7


def secrets(manager: InstanceManager, instance: Instance) -> dict[str, bytes]:
    return instance.agent.secrets | manager.hooks.groups.variables(instance)


async def greet(manager: InstanceManager, instance: Instance, vm: RunningVm) -> float:
    """Set the clock, reseed, and hand over the generation and secrets. Return the uptime."""
    row, timeout = instance.row, instance.agent.config.suspend.wake_timeout
    given = secrets(manager, instance)
    is_scheduled = instance.wakes_for_schedule and row.reason == "wake"
    try:
        async with asyncio.timeout(timeout):
            await vm.link.connected()
            sent = time.time()
            handover = guest.Handover(
                now=sent,
                entropy=os.urandom(64),
                token=os.urandom(16).hex(),
                reason="schedule" if is_scheduled else row.reason,
                instance=row.name,
                instance_id=row.id,
                secrets=given,
            )
            uptime = await vm.link.call(guest.HANDOVER, handover, timeout)
            lead = 0.0
            while (took := time.time() - sent) - lead > _CLOCK_ERROR:
                # The time is sent ahead by part of the delay, so that a slow answer is good enough.
                sent, lead = time.time(), min(took / 2, _CLOCK_ERROR)
                await vm.link.call(guest.CLOCK, guest.Clock(now=sent + lead), timeout)
    except TimeoutError:
        vm.link.disconnect()
        raise OperationError(
            "unavailable",
            f"the guest of {row.name} did not answer in {timeout:g} s (`wake_timeout`); try again, "
            f"or give up its memory with `fleetspec agent wake --cold {row.name}`",
        ) from None
    vm.enter("booted")
    vm.guest_time, vm.given = None, (row.name, given)
    failpoints.reach("wake.greeted")
    return uptime.monotonic


async def thaw(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, *, was_awake: bool = False
) -> None:
    """Give the agent its identity, let it run, and admit requests if its hooks pass."""
    row, config = instance.row, instance.agent.config
    assert row.boot is not None
    instance.refuse_if_quarantined()
    if row.reason != "wake" or row.owes_prepare:
        own = identity.of(instance.vault().key, f"{row.agent[:40].replace('_', '-')}-{row.id[:8]}")
        prepare = guest.Prepare(boot=row.boot, persist=config.persist, identity=own)
        await vm.link.call(guest.PREPARE, prepare, _THAW_SECONDS)
    vm.is_prepared = True
    await manager.hooks.groups.before_thaw(instance, vm)
    await network_policy.apply(manager, instance, vm)
    request = guest.Release(hooks=config.hooks, health=config.health, fixed_port=config.fixed_port)
    thawed = await vm.link.call(guest.RELEASE, request, _THAW_SECONDS)
    is_old = was_awake and not thawed.revision
    if is_old and await stale_secrets.needs_after_restore(manager, instance, vm):
        # Such a supervisor runs `after_restore` only after a `quiesce`.
        freeze = guest.Freeze(quiesce=config.hooks.quiesce or ("true",))
        frozen = await old_supervisors.call_for_log(vm, guest.FREEZE, freeze, _THAW_SECONDS)
        await memory_loss.take_log(manager, instance, vm, frozen.log)
        thawed = await vm.link.call(guest.RELEASE, request, _THAW_SECONDS)
    failpoints.reach("wake.released")
    if is_old and vm.revision is None:  # It was just adopted.
        await memory_loss.report_exits(
            manager, instance, vm, memory_loss.unreported_exits(instance, vm)
        )
    vm.revision, vm.port, failure = thawed.revision, thawed.port, thawed.failure
    await memory_loss.report_exits(manager, instance, vm, thawed.exits)
    if thawed.exits and thawed.repeats_exits:
        await vm.link.call(guest.ACKNOWLEDGE, Nothing(), _THAW_SECONDS)
    await crashes.record(manager, instance, vm, thawed.trouble, looping=thawed.crash_looping)
    if thawed.trouble:  # `status` must have the agent's last output as soon as it has the crash.
        seen = await vm.link.call(guest.ACTIVITY, Nothing(), _THAW_SECONDS)
        memory_loss.take_activity(manager, instance, vm, seen)
    was_stale, vm.stale = vm.stale, await stale_secrets.find(manager, instance, vm, thawed)
    if vm.stale and not was_stale:
        vm.outdated = True
        vm.on_stale()
    if failure is None and instance.row.trial:
        await instance.commit(trial=None)  # A rollback after the first request would undo its work.
    if instance.awaited:  # Its wait on the gateway counts as idle only from now.
        vm.last_busy = time.monotonic()
    vm.cpu_sample, vm.draining = None, False
    vm.enter("ready" if failure is None else "booted")
    instance.announce()
    problem = None
    if failure is not None:
        problem = f"booted but not coherent: {agent_output.report(manager, instance, failure)}"
    if thawed.crash_looping:
        problem = crashes.describe_loop(instance)
    if (agent := instance.declared) and agent.config.boot == row.boot and not row.scratch:
        manager.tallies.of(agent).note_start(row.id, problem, lasts=thawed.crash_looping)
    await instance.set_problem("wake", problem)


async def repeat(manager: InstanceManager, instance: LockedInstance, vm: RunningVm) -> None:
    """Bring back a VM that was paused, frozen, or left by an earlier scheduler at any step."""
    instance.refuse_if_quarantined()
    vm.enter("booting")
    vm.draining = False
    try:
        await vm.resume()
        with vm.jail.favoured():
            await greet(manager, instance, vm)
        await thaw(manager, instance, vm, was_awake=True)
        await vm.memory.restore_limit()
    except OperationError as error:
        await instance.set_problem("wake", str(error))
        raise


async def report_clock(
    manager: InstanceManager, instance: LockedInstance, clock: str, seconds: float
) -> None:
    """Report that one of the guest's clocks ran backwards, once in each generation."""
    text, row = f"the guest's {clock} ran backwards by {seconds:.0f} s", instance.row
    if not (row.notice and row.notice.generation == row.generation and clock in row.notice.text):
        manager.audit.record(row, "clock", Entry(text, "failed"))
        await instance.commit_or_retry(notice=Notice.now(text, row.generation))
