"""Watches a running VM: for its end, for idleness and for its clock."""

import asyncio
import contextlib
import time

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.contract.host import SuspendPolicy
from fleetspec.policy import idle, restoring
from fleetspec.scheduler.lifecycle import activation, journal, sleeping, usage
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system.refusal import Refused

_ANSWER_SECONDS = 10
_RETRY_SECONDS = 15
_MEASURE_SECONDS = 60
_UNANSWERED_BEFORE_LOST = 3


def begin(host: Host, instance: Instance, run: Run) -> None:
    instance.run = run
    host.spawn(_await_end(host, instance, run))
    host.spawn(_watch(host, instance, run))


async def observe(instance: Instance, run: Run, interval: float) -> guest.Activity:
    """Ask the guest what it has been doing, and collect its log."""
    activity = await run.vm.link.call(guest.ACTIVITY, Nothing(), _ANSWER_SECONDS)
    instance.append_log(activity.log)
    now = time.monotonic()
    then, used = run.cpu_sample or (now, activity.cpu_seconds)
    # Over a very short time, one timer tick would look like work.
    share = (activity.cpu_seconds - used) / max(now - then, interval)
    run.cpu_sample = (now, activity.cpu_seconds)
    if idle.is_busy(idle.Observed(run.open_requests, activity.holds, share)):
        run.last_busy = now
    return activity


async def _await_end(host: Host, instance: Instance, run: Run) -> None:
    await asyncio.wait([run.vm.process.ended])
    if instance.run is run:
        async with instance.changing():
            await notice_end(host, instance)


async def notice_end(host: Host, instance: Instance) -> None:
    """Any exit is a failure, whatever its status."""
    if instance.run and instance.run.vm.process.ended.done():
        await sleeping.lose_memory(
            host, instance, f"its VM ended: {instance.run.vm.jail.last_words()}"
        )


async def _watch(host: Host, instance: Instance, run: Run) -> None:
    unanswered, measured = 0, time.monotonic()
    pause = idle.sampling_interval(_policy(host, instance))
    while not (await asyncio.wait([run.vm.process.ended], timeout=pause))[0]:
        idle_for = time.monotonic() - run.last_busy if run.booted else 0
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


async def _look(host: Host, instance: Instance, run: Run) -> None:
    if not run.booted:
        async with instance.changing():
            if instance.run is run:
                await activation.carry_on(host, instance, run)
    policy = _policy(host, instance)
    interval = idle.sampling_interval(policy)
    has_baseline = run.cpu_sample is not None
    asked = time.time()
    activity = await observe(instance, run, interval)
    await _mind_clock(host, instance, run, activity.now, asked)
    if not (has_baseline and _idle_enough(policy, run)):
        return
    async with host.saving(instance):
        if instance.run is run and _idle_enough(policy, run):
            await observe(instance, run, interval)  # the wait for a slot may have been long
            if _idle_enough(policy, run):
                await sleeping.sleep(host, instance, run, "idle")


def _idle_enough(policy: SuspendPolicy, run: Run) -> bool:
    return not run.open_requests and idle.should_sleep(policy, time.monotonic() - run.last_busy)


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
        return host.agent(instance.row).config.suspend
    return SuspendPolicy(idle_after=None)
