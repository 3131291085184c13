"""Creates, finds, pins and prunes checkpoints, which hold memory and disk from one pause."""

from __future__ import annotations

import asyncio
import math
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fleetspec.contract.control import BY_AGENT, FOR_MOVE, VM_ALONE, SnapshotInfo
from fleetspec.contract.host import SnapshotPolicy
from fleetspec.contract.manifest import Manifest
from fleetspec.policy import retention
from fleetspec.scheduler.lifecycle import (
    capture,
    compaction,
    garbage,
    pin_markers,
    usage,
    verification,
)
from fleetspec.scheduler.lifecycle.hooks import ALONE, Description, Participant, StoreCapture
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots.vault import NO_PAYLOADS, Payloads
from fleetspec.scheduler.state.rows import CheckpointRow
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_NAME = re.compile(r"(?![0-9a-f]{16}\Z)[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
# A spent storage budget stops checkpoints for these reasons, but none before a restart or restore.
_OPTIONAL = ("asked", "scheduled", "action", BY_AGENT, VM_ALONE)
# These save the present before it is replaced or examined, so they take even a damaged disk.
_AS_IS = ("before-restore", "quarantine")
_DISK_ALONE = {"consistency": "crash", "template": None}


async def create(
    manager: InstanceManager,
    instance: LockedInstance,
    reason: str,
    name: str | None = None,
    *,
    salvage: bool = False,
    whole: bool = False,
    as_is: bool = False,
    keep_disk: Path | None = None,
    participant: Participant = ALONE,
) -> Manifest:
    """Take a checkpoint. A sleeping instance is not woken for it.

    `salvage` leaves out damaged memory, and also a store that fails unless `whole` is set.
    `as_is` accepts a sleeper's damaged disk. `keep_disk` receives a clone of the sealed disk.
    """
    _check_name(manager, instance, name)
    if instance.row.state == "new":
        message = f"{instance.row.name} has never run, so it has nothing to save; wake it first"
        raise OperationError("conflict", message)
    if instance.row.owes_restore and reason != "before-restore":
        message = f"the stores of {instance.row.name} are ahead of it since its recovery"
        raise OperationError("conflict", f"{message}; wake it first")
    if reason in _OPTIONAL:
        usage.require_growth(manager, instance.row.tenant, 0)
    if instance.vm:
        instance.refuse_if_quarantined()
    snapshot, vault, agent = new_id(), instance.vault(), instance.declared
    policy = agent.config.snapshots if agent else SnapshotPolicy()
    async with manager.audit.operation(instance, "checkpoint") as entry:
        # Half the reserve is left for agents that need to sleep.
        manager.require_space("a checkpoint", manager.reserve() // 2)
        await manager.hooks.groups.finish_restore(instance)
        # Nobody retries a scheduled checkpoint, and a crash-consistent one is better than none.
        lenient, partial = salvage or reason == "scheduled", salvage and not whole
        stores = manager.hooks.groups.capture(instance, lenient=lenient, partial=partial)
        if reason in (VM_ALONE, FOR_MOVE):
            stores.leave_out()
        scratch = manager.storage.scratch()
        try:
            moment, paused = time.time(), 0.0
            async with stores.connected(scratch):
                await participant.wait_for_all()
                if vm := instance.vm:
                    disk = keep_disk or scratch / "disk"
                    memory, described, paused = await _from_vm(
                        manager, instance, vm, snapshot, disk, stores, participant
                    )
                else:
                    disk = instance.disk
                    memory, described = await asyncio.to_thread(
                        _from_sleep, manager, instance, snapshot, salvage
                    )
                    await _pass_barriers(stores, described, participant)
                    if keep_disk:
                        await asyncio.to_thread(files.clone, disk, keep_disk)
                outside, described = await stores.seal(snapshot, described)
            parent = instance.row.parent
            state, blocks = await asyncio.to_thread(vault.seal_disk, snapshot, disk, parent)
            if verification.recorded_digest(instance) not in (None, state.digest):
                if not (as_is or reason in _AS_IS):
                    damage = await verification.report_damaged_disk(manager, instance)
                    raise OperationError("damaged", damage)
                described = {**described, **_DISK_ALONE, "note": "the disk alone: it is damaged"}
            failpoints.reach("checkpoint.sealed")
            await participant.wait_for_all()
            fields = {"id": snapshot, "kind": "checkpoint", "name": name, "reason": reason}
            described |= {"disk": state, "cut": participant.cut, "under_default": policy.implicit}
            payloads = memory + blocks + outside
            newest = payloads.memory[-1].size if vm and payloads.memory else 0
            manager.metering.transferred(instance, "written", payloads.stored_bytes + newest)
            earlier = manager.database.checkpoints(instance.row.id)
            counted = {file for checkpoint in earlier for file in checkpoint.artifacts}
            described |= fields
            manifest = capture.new_manifest(manager, instance, payloads, counted, **described)
            saved = CheckpointRow.of(manifest)
            if saved.info.pinned:
                await asyncio.to_thread(pin_markers.write, vault.path(snapshot), saved.info)
            await asyncio.to_thread(vault.write_manifest, manifest)
            failpoints.reach("checkpoint.signed")
            if not retention.counts_as_history(reason, policy):
                moment = instance.row.checkpointed
            index = manifest.log.index
            await instance.commit(saved, parent=snapshot, checkpointed=moment, log_index=index)
            failpoints.reach("checkpoint.committed")
        finally:
            manager.storage.discard(scratch)
            garbage.sweep(manager, instance)
        entry.detail = f"{name or snapshot}: {reason}, {manifest.consistency}"
        if manifest.note:
            entry.detail += f" ({manifest.note})"
        if manifest.group and paused:
            entry.detail += f"; paused {paused:.3f} s"
    await instance.set_problem("checkpoint", None)
    manager.tasks.spawn(compaction.compact(manager, instance))
    manager.tasks.spawn(usage.account(manager, instance))
    return manifest


def find(manager: InstanceManager, instance: Instance, wanted: str | None) -> CheckpointRow:
    """Find a checkpoint by name or id, or else the newest one that leaves out no store."""
    for checkpoint in reversed(manager.database.checkpoints(instance.row.id)):
        info = checkpoint.info
        if not info.leaves_out_stores if wanted is None else wanted in (info.id, info.name):
            return checkpoint
    name = instance.row.name
    if wanted is None:
        message = f"{name} has no checkpoint; take one with `fleetspec snapshot create {name}`"
    else:
        message = f"{name} has no checkpoint {wanted!r}; see `fleetspec snapshot list {name}`"
    raise OperationError("unknown", message)


async def pin(
    manager: InstanceManager, instance: LockedInstance, wanted: str, *, pinned: bool
) -> SnapshotInfo:
    checkpoint = find(manager, instance, wanted)
    async with manager.audit.operation(instance, "pin" if pinned else "unpin") as entry:
        entry.detail = wanted
        changed = with_info(checkpoint, pinned=pinned, unpinned=not pinned)
        directory = instance.vault().path(checkpoint.info.id)
        await asyncio.to_thread(pin_markers.write, directory, changed.info)
        await manager.database.save(changed)
    return changed.info


def with_info(checkpoint: CheckpointRow, **changes: object) -> CheckpointRow:
    return replace(checkpoint, info=replace(checkpoint.info, **changes))


async def prune(manager: InstanceManager, instance: LockedInstance, ids: set[str]) -> None:
    awaited = {action.checkpoint for action in manager.ledger.open_of(instance.row.id)}
    if not instance.quarantined and (ids := ids - instance.row.checkpoints_in_use - awaited):
        async with manager.audit.operation(instance, "prune") as entry:
            entry.detail = " ".join(sorted(ids))
            await manager.database.forget_checkpoints(instance.row.id, ids)
        garbage.sweep(manager, instance)
        manager.tasks.spawn(usage.account(manager, instance))


def _check_name(manager: InstanceManager, instance: Instance, name: str | None) -> None:
    if name is None:
        return
    if not _NAME.fullmatch(name):
        raise OperationError(
            "invalid",
            f"{name[:80]!r} cannot name a checkpoint; use up to 64 letters, digits, dots, "
            "hyphens and underscores that do not look like an id",
        )
    if any(known.info.name == name for known in manager.database.checkpoints(instance.row.id)):
        message = f"{instance.row.name} already has a checkpoint {name}; pick another name"
        raise OperationError("conflict", message)


async def _from_vm(
    manager: InstanceManager,
    instance: LockedInstance,
    vm: RunningVm,
    snapshot: str,
    disk: Path,
    stores: StoreCapture,
    participant: Participant,
) -> tuple[Payloads, Description, float]:
    """Seal a running VM's memory and clone its disk. Also return how long the agent was frozen."""
    taken = None
    try:
        await capture.drain(instance, vm)
        await participant.wait_for_all()
        frozen_at = time.monotonic()
        described = await capture.freeze(manager, instance, vm, abruptly=stores.is_abrupt)
        stores.require_quiet(described)
        await participant.wait_for_all()
        taken = await capture.take(manager, vm)
        await asyncio.to_thread(files.clone, instance.disk, disk)
        await stores.fix()
        moment = time.time()
        failpoints.reach("checkpoint.cloned")
        await participant.wait_for_all()
    finally:
        await capture.resume(manager, instance, vm)
        resumed_at = time.monotonic()
        # Requests are admitted again while the slow part runs.
        if taken:
            await vm.memory.absorb(taken)
    await vm.memory.check_layers(instance.vault().layers, since=math.inf)
    payloads = await capture.seal(instance, vm, snapshot, taken)
    return payloads, {**described, "created": moment}, resumed_at - frozen_at


async def _pass_barriers(
    stores: StoreCapture, described: Description, participant: Participant
) -> None:
    """Take a sleeper through the barriers of `_from_vm`, so that it keeps step with its cut."""
    stores.require_quiet(described)
    await participant.wait_for_all()
    await participant.wait_for_all()
    await stores.fix()
    await participant.wait_for_all()


def _from_sleep(
    manager: InstanceManager, instance: Instance, snapshot: str, salvage: bool
) -> tuple[Payloads, Description]:
    vault = instance.vault()
    if instance.row.sleep is None:
        return NO_PAYLOADS, {**_DISK_ALONE, "note": "the disk alone: it had no memory"}
    try:
        asleep = verification.verified(manager, instance, vault, instance.row.sleep)
    except OperationError as error:
        if not salvage:
            raise
        return NO_PAYLOADS, {**_DISK_ALONE, "note": f"the disk alone: {error}"}
    return vault.share_memory(asleep, snapshot), capture.described_by(asleep)
