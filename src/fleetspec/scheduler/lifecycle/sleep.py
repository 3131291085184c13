"""Puts an instance to sleep: payloads, then the manifest, then the commit, then the VM's end."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract.manifest import Disk
from fleetspec.scheduler.lifecycle import (
    capture,
    compaction,
    displacement,
    garbage,
    memory_loss,
    ready_files,
    spares,
    usage,
)
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.system.tasks import uninterrupted

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

FOR_SHUTDOWN = "shutdown"

# With less free space, a snapshot would likely fail after the pause, and the next would be full.
_LEAST_SPACE = 32 * 2**20
# A sleep builds on an untouched layer without hashing it, if it was found sound this recently.
_TRUST_SECONDS = 86400
# After a sleep for these reasons, the snapshot is not woken here soon, or there is no room.
_NOT_KEPT_READY = (FOR_SHUTDOWN, "quarantine", "restore", "budget", *displacement.CAUSES)


async def on_request(manager: InstanceManager, instance: LockedInstance) -> None:
    """Sleep once the open requests have ended, and refuse if they do not."""
    if vm := instance.vm:
        await capture.drain(instance, vm)
        if instance.working_requests:
            vm.draining = False
            raise OperationError(
                "conflict",
                f"{instance.row.name} still has {vm.callers.open} requests open after "
                f"{capture.DRAIN_SECONDS} s; try again when they have ended",
            )
        await sleep(manager, instance, vm, "asked")


async def sleep(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, reason: str
) -> None:
    """Save the VM and end it. If it cannot be saved, it goes on running."""
    await uninterrupted(_sleep(manager, instance, vm, reason))


async def _sleep(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, reason: str
) -> None:
    snapshot = new_id()
    async with manager.audit.operation(instance, "sleep") as entry:
        try:
            manager.require_space("saving an agent", _LEAST_SPACE)
            paused_at = await _save(manager, instance, vm, snapshot, reason)
        except Exception as error:
            garbage.sweep(manager, instance)
            await capture.resume(manager, instance, vm)
            await instance.set_problem("sleep", f"cannot sleep: {describe(error)}")
            raise
        try:
            failpoints.reach("sleep.committed")
            if vm.callers.open and instance.row.awaited_calls:
                _hold_callers(instance, vm)
            entry.detail = f"{reason}; paused {time.monotonic() - paused_at:.3f} s"
        finally:
            if reason in _NOT_KEPT_READY:
                await instance.end_vm()
            else:
                await ready_files.end_vm_keeping_memory(manager, instance, vm)
        failpoints.reach("sleep.ended")
    manager.tasks.spawn(hash_disk(manager, instance))
    manager.tasks.spawn(spares.replace(manager))
    manager.tasks.spawn(compaction.compact(manager, instance))
    manager.tasks.spawn(usage.account(manager, instance))


async def stop(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, reason: str
) -> None:
    """Sleep before a restart or a restore. A guest that does not answer loses its memory."""
    if vm.given is None and "wake" not in instance.row.problems:
        await capture.resume(manager, instance, vm)  # It was just adopted, and has not been asked.
    await capture.drain(instance, vm)
    try:
        if vm.phase != "booting":
            return await sleep(manager, instance, vm, reason)
    except OperationError:
        if vm.phase != "booting":
            raise
    return await memory_loss.lose_memory(manager, instance, "its guest did not answer")


async def hash_disk(manager: InstanceManager, instance: Instance) -> None:
    """Add the digest of a sleeper's disk to its manifest. The lock is taken only to write that."""
    snapshot = instance.row.sleep
    if snapshot is None:
        return

    def still_asleep() -> bool:
        return instance.row.sleep == snapshot and not instance.erased

    # After a wake, an erasure or damage, the digest is not needed or the next wake reports why.
    with contextlib.suppress(OSError, OperationError):
        async with manager.slots.hashing:
            disk = instance.disk
            if not still_asleep() or instance.vault().read_manifest(snapshot).disk.digest:
                return
            digest = await asyncio.to_thread(digests.of_sparse, disk, still_asleep)
        async with manager.lock(instance, fetch=False):
            vault = instance.vault()
            manifest = vault.read_manifest(snapshot)
            if still_asleep() and files.stamp(disk) == manifest.disk.stamp:
                hashed = msgspec.structs.replace(manifest.disk, digest=digest)
                manifest = msgspec.structs.replace(manifest, disk=hashed)
                await asyncio.to_thread(vault.write_manifest, manifest)


def _hold_callers(instance: Instance, vm: RunningVm) -> None:
    """Keep open requests through the sleep. If egress cannot be closed, they are cut instead."""
    with contextlib.suppress(OperationError):
        vm.egress.allow(instance.row.name, ())
        vm.callers.kept_for, instance.held_callers = instance.row.sleep, vm.callers


async def _save(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, snapshot: str, reason: str
) -> float:
    vault, disk, began = instance.vault(), instance.disk, time.monotonic()
    hash_now = instance.agent.config.suspend.verify_disk == "always"
    vm.draining = True
    since = math.inf if hash_now else time.time() - _TRUST_SECONDS
    await vm.memory.check_layers(vault.layers, since=since)
    awaited = set(instance.awaited)
    described = await capture.freeze(manager, instance, vm)
    vm.egress.hang_up()  # Otherwise the agent would wake to connections that are silently dead.
    paused_at = time.monotonic()
    taken = await capture.take(manager, vm)
    awaited |= instance.awaited
    held_in = vm.callers.namespace.cookie if awaited and vm.callers.open else None
    await vm.memory.absorb(taken)
    payloads = await capture.seal(instance, vm, snapshot, taken)

    def sign() -> int:
        files.sync(disk)  # Firecracker syncs it too, but only logs a failure.
        failpoints.reach("sleep.sealed")
        digest = digests.of_sparse(disk) if hash_now else None
        in_place = Disk(size=disk.stat().st_size, digest=digest, stamp=files.stamp(disk))
        fields = {"id": snapshot, "kind": "sleep", "reason": reason, "disk": in_place, **described}
        manifest = capture.new_manifest(manager, instance, payloads, **fields)
        vault.write_manifest(manifest)
        return manifest.stored_bytes

    stored = await asyncio.to_thread(sign)
    failpoints.reach("sleep.signed")
    written = payloads.stored_bytes + payloads.memory[-1].size
    manager.metering.transferred(instance, "written", written)
    # A later supervisor compares its own secrets, so no start of a scheduler need record them.
    digests_known = instance.row.secret_digests
    await instance.transition(
        "sleep",
        secret_digests={} if vm.revision and digests_known is None else digests_known,
        sleep=snapshot,
        sleep_bytes=stored,
        log_index=described["log"].index,
        owes_prepare=not vm.is_prepared,
        problems=instance.row.problems_without("sleep"),
        notice=vm.callers.notice_after_sleep(instance.row),
        awaited_calls=tuple(sorted(awaited)),
        held_in=held_in,
        pauses=manager.metering.pauses.at_sleep(
            instance, time.monotonic() - began, written, stored
        ),
        interrupted=reason in (FOR_SHUTDOWN, *displacement.CAUSES),
    )
    return paused_at
