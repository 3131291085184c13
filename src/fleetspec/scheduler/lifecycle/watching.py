"""Watches a running VM: for its end, for idleness and for its clock."""

import asyncio
import contextlib
import time

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.contract.host import SuspendPolicy
from fleetspec.policy import idle, restoring
from fleetspec.scheduler.lifecycle import (
    activation,
    agent_output,
    crashes,
    idleness,
    journal,
    metering,
    sleeping,
    usage,
)
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system.refusal import Refused

_ANSWER_SECONDS = 10
_RETRY_SECONDS = 15
_BRIEF_WAIT_SECONDS = 1
_MEASURE_SECONDS = 60
_UNANSWERED_BEFORE_LOST = 3


def begin(host: Host, instance: Instance, run: Run, awake_since: float) -> None:
    instance.run = run
    metering.came_up(host, instance, awake_since)
    for greet in host.greeters:
        greet(instance, run)
    host.spawn(_await_end(host, instance, run))
    host.spawn(_watch(host, instance, run))


async def observe(
    host: Host, instance: Instance, run: Run, interval: float, waits: int = 0
) -> guest.Activity:
    """Ask the guest what it has been doing, and collect its log."""
    activity = await run.vm.link.call(guest.ACTIVITY, Nothing(), _ANSWER_SECONDS)
    instance.append_log(activity.log)
    crashes.find_in_log(host, instance, run, activity.log)
    now = time.monotonic()
    then, used = run.cpu_sample or (now, activity.cpu_seconds)
    # Over a very short time, one timer tick would look like work.
    share = (activity.cpu_seconds - used) / max(now - then, interval)
    run.cpu_sample = (now, activity.cpu_seconds)
    # A call that we have not heard of, or have news for, would wait for a wake that never came.
    holds = activity.holds + max(0, activity.calls - len(instance.awaited))
    if idle.is_busy(idle.Observed(run.open_requests, holds, share, activity.work, waits)):
        run.last_busy = now
    unasked = idle.Observed(0, holds, share, activity.work, len(instance.awaited))
    span = min(now - then, interval)
    busy = idle.is_busy(unasked) or idleness.did_io(instance, run, within=interval)
    metering.looked(host, instance, span, busy=busy)
    return activity


async def _await_end(host: Host, instance: Instance, run: Run) -> None:
    await asyncio.wait([run.vm.process.ended])
    metering.mark(host, instance)
    if instance.run is run:
        async with instance.changing():
            await notice_end(host, instance)


async def notice_end(host: Host, instance: Instance) -> None:
    """Any exit is a failure, whatever its status."""
    if instance.run and instance.run.vm.process.ended.done():
        cause = agent_output.report_end(host, instance, instance.run.vm.jail)
        await sleeping.lose_memory(host, instance, f"its VM ended: {cause}")


async def _watch(host: Host, instance: Instance, run: Run) -> None:
    unanswered, measured = 0, time.monotonic()
    pause = idle.sampling_interval(_policy(host, instance))
    while await _pause(run, pause):
        idle_for = idleness.seconds(instance, run) if run.booted else 0
        pause = idle.next_look(_policy(host, instance), idle_for)
        if instance.is_changing or instance.quarantined or not host.declared(instance.row):
            continue
        try:
            if time.monotonic() - measured > _MEASURE_SECONDS:
                measured = time.monotonic()
                await usage.account(host, instance)
            await _look(host, instance, run)
            unanswered = 0
        except Refused:
            run.last_busy = time.monotonic()  # not knowing counts as busy
            pause = _RETRY_SECONDS
            unanswered = 0 if "sleep" in instance.row.problems else unanswered + 1
            if unanswered >= _UNANSWERED_BEFORE_LOST and not instance.is_changing:
                run.booted = run.coherent = False


async def _pause(run: Run, seconds: float) -> bool:
    """Shorter if the agent begins to wait. False once its VM has ended."""
    run.began_waiting = asyncio.get_running_loop().create_future()
    ends = [run.vm.process.ended, run.began_waiting]
    await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    if run.began_waiting.done():
        await asyncio.wait([run.vm.process.ended], timeout=_BRIEF_WAIT_SECONDS)
    return not run.vm.process.ended.done()


async def _look(host: Host, instance: Instance, run: Run) -> None:
    if not run.booted:
        async with instance.changing():
            if instance.run is run:
                await activation.carry_on(host, instance, run)
    policy = _policy(host, instance)
    interval = idle.sampling_interval(policy)
    has_baseline = run.cpu_sample is not None
    asked = time.time()
    activity = await observe(host, instance, run, interval, _waits(policy, instance))
    await _mind_clock(host, instance, run, activity.now, asked)
    if not (has_baseline and _idle_enough(host, instance, run)):
        return
    async with host.saving(instance):
        if instance.run is run and _idle_enough(host, instance, run):
            # The wait for a slot may have been long.
            await observe(host, instance, run, interval, _waits(policy, instance))
            if _idle_enough(host, instance, run):
                await sleeping.sleep(host, instance, run, "waiting" if instance.awaited else "idle")


def _waits(policy: SuspendPolicy, instance: Instance) -> int:
    return idle.excused(policy, len(instance.awaited))


def _idle_enough(host: Host, instance: Instance, run: Run) -> bool:
    policy = _policy(host, instance)
    requests = instance.working_requests if _waits(policy, instance) else run.open_requests
    return not requests and idle.should_sleep(policy, idleness.seconds(instance, run))


async def _mind_clock(host: Host, instance: Instance, run: Run, read: float, asked: float) -> None:
    before, run.guest_time = run.guest_time, read
    margin = restoring.CLOCK_TOLERANCE / 2
    if instance.is_changing or asked - margin <= read <= time.time() + margin:
        return
    async with instance.changing():
        await run.vm.link.call(guest.CLOCK, guest.Clock(now=time.time()), _ANSWER_SECONDS)
        run.guest_time = None
        if restoring.ran_backwards(before if before is not None else asked, read):
            await report_backwards(host, instance, "wall clock", asked - read)


async def report_backwards(host: Host, instance: Instance, clock: str, seconds: float) -> None:
    text = f"the guest's {clock} ran backwards by {seconds:.0f} s"
    earlier = instance.row.notice
    # A guest that keeps doing it must not fill the audit trail.
    if not (earlier and earlier.generation == instance.row.generation and clock in earlier.text):
        journal.record(host, instance.row, "clock", journal.Entry(text, "failed"))
        await host.note(instance, notice=journal.notice(text, instance.row.generation))


def _policy(host: Host, instance: Instance) -> SuspendPolicy:
    with contextlib.suppress(Refused):
        policy = host.agent(instance.row).config.suspend
        return idle.while_waiting(policy) if instance.awaited else policy
    return SuspendPolicy(idle_after=None)
