"""Putting an instance to sleep: payloads, manifest, commit, and only then the VM's end."""

import asyncio
import contextlib
import time
from pathlib import Path

import msgspec

from fleetspec.contract.manifest import Disk
from fleetspec.scheduler.lifecycle import capture, displacement, journal, usage
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.refusal import Refused, describe
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.vm import api

FOR_SHUTDOWN = "shutdown"

# With less, a snapshot would likely fail after the pause, and the next would have to be full.
_LEAST_SPACE = 32 * 2**20


async def on_request(host: Host, instance: Instance) -> None:
    """Takes the lock itself."""
    async with host.saving(instance):
        if run := instance.run:
            await capture.drain(instance, run)
            if instance.working_requests:
                run.held = False
                raise Refused(
                    "conflict",
                    f"{instance.row.name} still has {run.open_requests} requests open after "
                    f"{capture.DRAIN_SECONDS} s; try again when they have ended",
                )
            await sleep(host, instance, run, "asked")


async def sleep(host: Host, instance: Instance, run: Run, reason: str) -> None:
    """An agent that cannot be saved stays running."""
    snapshot = new_id()
    async with journal.audited(host, instance, "sleep") as entry:
        try:
            host.require_space("saving an agent", _LEAST_SPACE)
            paused_at = await _save(host, instance, run, snapshot, reason)
        except Exception as error:
            host.storage.discard(host.vault(instance).path(snapshot))
            await capture.go_on(host, instance, run)
            await host.set_problem(instance, "sleep", f"cannot sleep: {describe(error)}")
            raise
        failpoints.reach("sleep.committed")
        instance.run = None
        if run.open_requests and instance.row.awaited_calls:
            _hold_callers(instance, run)
        run.vm.process.kill()
        entry.detail = f"{reason}; paused {time.monotonic() - paused_at:.3f} s"
        await end_keeping_spare(host, instance, run)
        failpoints.reach("sleep.ended")
    host.spawn(hash_disk(host, instance))
    host.spawn(usage.account(host, instance))


async def stop(host: Host, instance: Instance, run: Run, reason: str) -> None:
    """Sleep before the memory is replaced anyway. A guest that hangs is ended without."""
    await capture.drain(instance, run)
    try:
        if run.booted:
            return await sleep(host, instance, run, reason)
    except Refused:
        if run.booted:
            raise
    return await lose_memory(host, instance, "its guest did not answer")


async def lose_memory(host: Host, instance: Instance, cause: str) -> None:
    run, instance.run = instance.run, None
    if run is not None:
        await run.end()
    row = instance.row
    text = f"memory was lost ({cause}); the agent starts again from its disk"
    notice = journal.notice(text, row.generation + 1)
    problems = {kind: said for kind, said in row.problems.items() if kind not in ("wake", "sleep")}
    await host.note(instance, state="stopped", notice=notice, problems=problems)
    journal.record(host, row, "lose-memory", journal.Entry(cause, "failed"))
    if not row.scratch:
        host.spawn(host.alerts.send(host.release, "memory lost", row.name, cause))


async def end_keeping_spare(host: Host, instance: Instance, run: Run) -> None:
    pages, spare = run.pages, None
    with contextlib.suppress(OSError):
        spare = host.spares.set_aside(Path(pages.loaded), run.memory_stamp, pages.inherited)
    await run.end()
    if spare:
        base = host.storage.templates / pages.template.id / api.MEMORY
        await asyncio.to_thread(
            host.spares.renew, instance.row.tenant, base, spare, pages.inherited
        )


async def hash_disk(host: Host, instance: Instance) -> None:
    """Add the digest of a disk left in place to its manifest. Takes the lock only to write."""
    snapshot = instance.row.sleep
    if snapshot is None:
        return

    def still_asleep() -> bool:
        return instance.row.sleep == snapshot and not instance.erased

    # A wake, an erasure or damage: whoever comes next sees to it.
    with contextlib.suppress(OSError, Refused):
        async with host.slots.hashing:
            disk = instance.disk
            if not still_asleep() or host.vault(instance).read_manifest(snapshot).disk.digest:
                return
            digest = await asyncio.to_thread(digests.of_sparse, disk, still_asleep)
        async with instance.changing():
            vault = host.vault(instance)
            manifest = vault.read_manifest(snapshot)
            if still_asleep() and files.stamp(disk) == manifest.disk.stamp:
                hashed = msgspec.structs.replace(manifest.disk, digest=digest)
                await asyncio.to_thread(
                    vault.write_manifest, msgspec.structs.replace(manifest, disk=hashed)
                )


def _hold_callers(instance: Instance, run: Run) -> None:
    with contextlib.suppress(Refused):  # they are then hung up on
        run.egress.allow(instance.row.name, ())
        run.callers.kept_for, instance.held_callers = instance.row.sleep, run.callers


async def _save(host: Host, instance: Instance, run: Run, snapshot: str, reason: str) -> float:
    vault, disk = host.vault(instance), instance.disk
    hash_now = host.agent(instance.row).config.suspend.verify_disk == "always"
    awaited = set(instance.awaited)
    taken = await capture.capture(host, instance, run, last=True)
    awaited |= instance.awaited

    def seal() -> int:
        payloads = vault.seal_memory(snapshot, taken.snapshot.layers, taken.snapshot.vmstate)
        files.sync(disk)  # Firecracker does too, but only logs a failure
        failpoints.reach("sleep.sealed")
        in_place = Disk(
            size=disk.stat().st_size,
            digest=digests.of_sparse(disk) if hash_now else None,
            stamp=files.stamp(disk),
        )
        fields = {"id": snapshot, "kind": "sleep", "reason": reason, "disk": in_place}
        vault.write_manifest(
            capture.new_manifest(host, instance, payloads, **fields, **taken.described)
        )
        return payloads.stored_bytes

    stored = await asyncio.to_thread(seal)
    failpoints.reach("sleep.signed")
    problems = {kind: text for kind, text in instance.row.problems.items() if kind != "sleep"}
    await host.commit(
        instance,
        state="asleep",
        sleep=snapshot,
        sleep_bytes=stored,
        problems=problems,
        notice=run.callers.notice_after_sleep(instance.row),
        awaited_calls=tuple(sorted(awaited)),
        interrupted=reason in (FOR_SHUTDOWN, *displacement.CAUSES),
    )
    return taken.paused_at
