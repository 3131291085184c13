"""Deciding how an instance comes up: from its template, from its sleep, or from its disk."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.guest import Reason
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import (
    activation,
    checking,
    disks,
    journal,
    loading,
    metering,
    room,
    sleeping,
    stopping,
    templates,
    updating,
    watching,
)
from fleetspec.scheduler.lifecycle.groups import coherence
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system.refusal import Refused


class _Incompatible(Exception):
    """The memory is sound, but cannot run on this host."""


@contextlib.asynccontextmanager
async def admitted(
    host: Host, instance: Instance, *, to_inspect: bool = False, as_use: bool = True
) -> AsyncIterator[Run]:
    """Keeps the instance awake for one request. Takes the lock only if it must wake it.

    An operator may inspect an agent that is not coherent; no other request reaches one.
    """
    risk = host.agent(instance.row).config.risk
    if as_use:
        instance.used = time.time()
    while (run := instance.admitting()) is None:
        instance.refuse_if_quarantined()
        if instance.is_changing:
            await instance.next_change()
            continue
        async with instance.changing():
            run = instance.run
            if not (to_inspect and run and run.booted and not run.outdated):
                run = await bring_up(host, instance)
            if not to_inspect:
                require_coherent(instance, run)
        instance.refuse_if_quarantined()
        break
    run.callers.begin_request()
    run.callers.patience = risk.longest_wait if risk else 0.0
    metering.mark(host, instance)
    try:
        yield run
    finally:
        run.callers.end_request()
        metering.mark(host, instance)
        (instance.run or run).last_busy = time.monotonic()  # it may have slept meanwhile
        if not instance.is_changing:
            instance.release_callers()
        if as_use:
            instance.used = time.time()


def require_coherent(instance: Instance, run: Run) -> None:
    if not run.coherent:
        name = instance.row.name
        raise Refused(
            "unavailable",
            f"{name} is {instance.row.problems.get('wake', 'not coherent')}; "
            f"look with `fleetspec agent logs {name}` or `agent exec`, or restore a checkpoint",
        )


async def bring_up(host: Host, instance: Instance, *, cold: bool = False) -> Run:
    """Leaves it booted, and coherent if its hooks pass. `cold` gives up its memory."""
    host.agent(instance.row)
    instance.refuse_if_quarantined()
    if not host.release.host.kvm:
        raise Refused("conflict", "this host has `kvm: false`, so it boots no guests")
    try:
        await _come_up(host, instance, cold=cold)
        failure = instance.row.problems.get("wake", "")
    except Refused as error:
        # Until its guest has answered, a failure is the host's and not the agent's.
        if instance.quarantined or not (
            instance.row.trial and instance.run and instance.run.booted
        ):
            raise
        failure = str(error)
    if instance.row.trial:  # it ends when the agent is coherent
        await updating.go_back(host, instance, failure)
        await _come_up(host, instance, cold=False)
    assert instance.run is not None
    return instance.run


async def renew_copy(host: Host, copy: Instance) -> None:
    """Restart a new fork or drill whose process holds credentials that are not its own."""
    if copy.run and copy.run.stale:
        await stopping.stop_agent(host, copy)
        await host.commit(copy, state="stopped")
        await cold_start(host, copy, copy.row.reason)


async def _come_up(host: Host, instance: Instance, *, cold: bool) -> None:
    await _advance(host, instance, cold=cold)
    # Only a guest that runs can tell whether its process holds an old secret.
    if (run := instance.run) and run.stale and run.outdated:
        await _advance(host, instance, cold=False)


async def _advance(host: Host, instance: Instance, *, cold: bool) -> None:
    await watching.notice_end(host, instance)
    stale = None
    if (run := instance.run) and (cold or run.outdated):
        stale = run.stale
        try:
            await sleeping.stop(host, instance, run, "restart")
        except Refused:
            if cold:
                raise
            run.outdated = False  # it cannot be saved, so it goes on as it is
    if run := instance.run:
        if not run.coherent:
            await activation.carry_on(host, instance, run)
        return
    async with room.claim(host, instance):
        try:
            await _start(host, instance, cold=cold, stale=stale)
        except Refused as error:
            await host.set_problem(instance, "wake", str(error))
            raise


async def _start(host: Host, instance: Instance, *, cold: bool, stale: str | None) -> None:
    await updating.take_stores_back(host, instance)
    row = instance.row
    if row.state == "new":
        return await _first_start(host, instance)
    # A restore gives what was asked for, even if the spec has moved on. The next wake catches up.
    just_restored = row.sleep is not None and row.sleep == row.restored
    pins = await coherence.check(host, instance)
    if cold:
        cause = "an operator asked for a cold start"
        await updating.give_up_memory(host, instance, cause, as_is=True)
    elif row.boot != host.boot(row) and not just_restored:
        await updating.take_new_boot(host, instance)
    elif stale and row.sleep:
        await updating.take_new_secrets(host, instance, stale)
    await coherence.adopt(host, instance, pins)  # only now: a restart's checkpoint has the old
    if instance.row.sleep:
        try:
            reason: Reason = "restore" if just_restored else "wake"
            return await _wake(host, instance, instance.row.sleep, reason)
        except _Incompatible as why:
            await updating.give_up_memory(host, instance, str(why))
    return await cold_start(host, instance, "start")


async def _first_start(host: Host, instance: Instance) -> None:
    agent = host.agent(instance.row)
    boot = agent.config.boot
    async with journal.audited(host, instance, "start") as entry:
        host.require_space("a new instance (`storage.reserve`)", host.reserve())
        if not instance.stored:
            await host.store(instance)
        await coherence.adopt(host, instance, await coherence.check(host, instance))
        template = await templates.obtain(
            host, instance, agent, boot.disk, warm=boot.start == "warm"
        )
        await disks.give_disk(host, instance, host.storage.templates / template.id / layout.DISK)
        source = loading.from_template(host, template, boot)
        await loading.load(host, instance, "start", lambda _: asyncio.sleep(0, source))
        _report(instance, entry)


async def _wake(host: Host, instance: Instance, snapshot: str, reason: Reason) -> None:
    vault, name = host.vault(instance), instance.row.name

    def provide(directory: Path) -> loading.Source:
        try:
            manifest = checking.verified(host, instance, vault, snapshot)
            if why := must_cold_start(host, instance, manifest):
                raise _Incompatible(why)
            return loading.from_snapshot(host, vault, manifest, directory)
        except Refused as error:
            if error.code != "damaged":
                raise
            raise Refused(
                "damaged",
                f"{name} was not woken: {error}. Put the file back, restore a checkpoint, "
                f"or start from its disk with `fleetspec agent wake --cold {name}`",
            ) from None

    async with journal.audited(host, instance, "wake") as entry:
        await loading.load(host, instance, reason, lambda at: asyncio.to_thread(provide, at))
        _report(instance, entry)


def must_cold_start(host: Host, instance: Instance, manifest: Manifest) -> str | None:
    """Why this memory cannot run here, if the agent's policy is to do without it."""
    why = checking.incompatibility(host, manifest)
    if why and host.agent(instance.row).config.on_incompatible == "refuse":
        name = instance.row.name
        raise Refused(
            "conflict",
            f"the memory of {name} cannot be restored: {why}. Undo that, set `on_incompatible: "
            f"cold_boot`, or start from its disk with `fleetspec agent wake --cold {name}`",
        )
    return why


async def cold_start(host: Host, instance: Instance, reason: Reason) -> None:
    """A fresh template has not mounted its disk yet, so it can take any."""
    agent = updating.agent_to_start(host, instance)
    size = disks.size_for(instance, agent.config.boot.disk)
    async with journal.audited(host, instance, "cold-start") as entry:
        template = await templates.obtain(host, instance, agent, size, warm=False)
        os.truncate(instance.disk, size)
        source = loading.from_template(host, template, agent.config.boot)
        await loading.load(host, instance, reason, lambda _: asyncio.sleep(0, source))
        _report(instance, entry)


def _report(instance: Instance, entry: journal.Entry) -> None:
    problem = instance.row.problems.get("wake")
    entry.detail = f"generation {instance.row.generation}: {problem or 'booted and coherent'}"
    entry.outcome = "failed" if problem else "ok"
