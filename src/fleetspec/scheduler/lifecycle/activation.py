"""The guest's half of the restore contract. Every step is safe to repeat."""

import asyncio
import os
import time

from fleetspec.contract import guest
from fleetspec.policy import restoring
from fleetspec.scheduler.lifecycle import (
    agent_output,
    confining,
    crashes,
    old_supervisors,
    rotation,
)
from fleetspec.scheduler.lifecycle.groups import granting
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.snapshots import identity
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.refusal import Refused

_SETTLE_SECONDS = 600
# The guest's clock is behind by however long the call took to arrive.
_CLOCK_ERROR = restoring.CLOCK_TOLERANCE * 0.7


async def greet(host: Host, instance: Instance, run: Run) -> float:
    """Set the clock, reseed, and hand over the generation and secrets. Gives the guest's uptime."""
    row, link = instance.row, run.vm.link
    timeout = host.agent(row).config.suspend.wake_timeout
    secrets = granting.secrets(host, instance)
    is_scheduled = instance.wakes_for_schedule and row.reason == "wake"
    try:
        async with asyncio.timeout(timeout):
            await link.connected()
            sent = time.time()
            handover = guest.Handover(
                now=sent,
                entropy=os.urandom(64),
                token=os.urandom(16).hex(),
                reason="schedule" if is_scheduled else row.reason,
                instance=row.name,
                instance_id=row.id,
                secrets=secrets,
            )
            uptime = await link.call(guest.HANDOVER, handover, timeout)
            lead = 0.0
            while (took := time.time() - sent) - lead > _CLOCK_ERROR:
                # Sent ahead by part of the delay, so that a slow answer is still good enough.
                sent, lead = time.time(), min(took / 2, _CLOCK_ERROR)
                await link.call(guest.CLOCK, guest.Clock(now=sent + lead), timeout)
    except TimeoutError:
        link.disconnect()
        raise Refused(
            "unavailable",
            f"the guest of {row.name} did not answer in {timeout:g} s (`wake_timeout`); try again, "
            f"or give up its memory with `fleetspec agent wake --cold {row.name}`",
        ) from None
    run.booted, run.guest_time, run.given = True, None, (row.name, secrets)
    failpoints.reach("wake.greeted")
    return uptime.monotonic


async def settle(host: Host, instance: Instance, run: Run, *, was_awake: bool = False) -> None:
    """Give the agent its identity, let it run, and admit requests if its hooks pass."""
    row, link = instance.row, run.vm.link
    config = host.agent(row).config
    assert row.boot is not None
    instance.refuse_if_quarantined()
    if row.reason != "wake":
        own = identity.of(
            host.vault(instance).key, f"{row.agent[:40].replace('_', '-')}-{row.id[:8]}"
        )
        prepare = guest.Prepare(boot=row.boot, persist=config.persist, identity=own)
        await link.call(guest.PREPARE, prepare, _SETTLE_SECONDS)
    await granting.deliver_prompts(host, instance, run)
    await confining.open_up(host, instance, run)
    release = guest.Release(hooks=config.hooks, health=config.health)
    released = await link.call(guest.RELEASE, release, _SETTLE_SECONDS)
    is_old = not released.revision
    if was_awake and is_old and await rotation.needs_after_restore(host, instance, run):
        await old_supervisors.owe_after_restore(instance, run, config.hooks.quiesce)
        released = await link.call(guest.RELEASE, release, _SETTLE_SECONDS)
    failpoints.reach("wake.released")
    run.revision, failure = released.revision, released.failure
    await crashes.report(host, instance, run, released.exits)
    was_stale, run.stale = run.stale, await rotation.stale(host, instance, run, released)
    if run.stale and not was_stale:
        run.outdated = True
        run.on_stale()
    if failure is None and instance.row.trial:
        await host.commit(instance, trial=None)  # before any request, whose work it would undo
    run.last_busy = time.monotonic() if instance.awaited else run.last_busy  # it is only now idle
    run.cpu_sample, run.held, run.coherent = None, False, failure is None
    instance.announce()
    problem = None
    if failure is not None:
        problem = f"booted but not coherent: {agent_output.report(host, instance, failure)}"
    await host.set_problem(instance, "wake", problem)


async def carry_on(host: Host, instance: Instance, run: Run) -> None:
    """Bring back a VM that was paused, frozen, or left by an earlier scheduler at any step."""
    run.booted = run.coherent = run.held = False
    instance.refuse_if_quarantined()
    try:
        await run.vm.api.resume_if_paused()
        with run.vm.jail.favoured():
            await greet(host, instance, run)
        await settle(host, instance, run, was_awake=True)
    except Refused as error:
        await host.set_problem(instance, "wake", str(error))
        raise
