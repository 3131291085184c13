"""Restores a checkpoint: it becomes the instance's sleep snapshot in one commit, and is woken."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, NamedTuple, Unpack

from fleetspec.contract.manifest import Disk, Manifest
from fleetspec.policy import log_history
from fleetspec.scheduler.lifecycle import (
    capture,
    checkpoints,
    disks,
    garbage,
    log_places,
    sleep,
    states,
    verification,
    wake,
)
from fleetspec.scheduler.lifecycle.hooks import ALONE, Description, Participant
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.stores.records import StoreError
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


class Outcome(NamedTuple):
    checkpoint: str
    undo: str | None  # the checkpoint that undoes the restore
    unreplayed: int  # the entries of the write log that are no longer in its history


async def restore(
    manager: InstanceManager,
    instance: LockedInstance,
    wanted: str,
    *,
    partial: bool = False,
    disk_only: bool = False,
    replay_to: int | None = None,
    participant: Participant = ALONE,
) -> Outcome:
    """Restore a checkpoint, and wake the instance. `replay_to` is an index of its write log.

    `partial` allows stores that cannot go back, and `disk_only` memory that cannot run here.
    """
    target, groups = checkpoints.find(manager, instance, wanted).info.id, manager.hooks.groups
    async with manager.audit.operation(instance, "restore") as entry:
        manifest = await verification.read_verified(manager, instance, target)
        if not disk_only and (why := verification.refused_memory(manager, instance, manifest)):
            raise OperationError(
                "conflict",
                f"the memory in {target} cannot be restored: {why}. To restore its disk alone, "
                f"run `fleetspec snapshot restore {instance.row.name} {target} --yes`",
            )
        manager.registry.agent(instance.row)
        manager.require_space("a restore", manager.reserve() // 2)
        gaps = "; ".join(groups.gaps(instance, manifest))
        if gaps and not partial:
            text = f"{target} would take back only part of {instance.row.name}: {gaps}"
            raise OperationError("conflict", f"{text}; pick another checkpoint, or add --partial")
        async with groups.stage(instance, manifest) as token:
            await participant.wait_for_all()
            undo = await _save_present(manager, instance, participant, partial=partial)
            failpoints.reach("restore.saved")
            await participant.wait_for_all()
            cut = target if participant.cut else None
            log, unreplayed = await cut_log(instance, manifest, replay_to)
            also = log | {"trial": None, "awaited_cut": cut}
            why = await commit(manager, instance, manifest, token, **also)
            failpoints.reach("restore.committed")
            if manager.hooks.backup:
                manager.hooks.backup.note_restore()
        detail = [f"to {manifest.name or target}", why and f"the disk alone: {why}", gaps]
        detail.append(f"{unreplayed} entries of its write log are left out" if unreplayed else "")
        entry.detail = "; ".join(filter(None, [*detail, f"undo with {undo}"]))
    try:
        await groups.finish_restore(instance)
        if participant.cut:
            await participant.wait_for_all()
            await instance.commit(awaited_cut=None)
        if not instance.quarantined:
            await wake.bring_up(manager, instance)
    except OperationError as error:
        message = f"restored to {target} (undo with {undo}), but it did not come up: {error}"
        raise OperationError(error.code, message) from None
    return Outcome(target, undo, unreplayed)


async def cut_log(
    instance: Instance, manifest: Manifest, to: int | None = None
) -> tuple[states.Changes, int]:
    """Return the changes that take a write log back, and how many entries they leave out.

    The VM has ended, so once an append that was under way is over, no other follows.
    """
    async with instance.write_log.lock:
        saved = manifest.log
        if to is None:
            to = (
                saved.last if log_places.is_kept(instance, saved.index, saved.last) else saved.index
            )
        left_out = log_history.count(to, log_places.end(instance), instance.row.log_jumps)
        return log_places.restored(instance, saved, to), left_out


async def finish_recovery(manager: InstanceManager, instance: LockedInstance) -> None:
    """Take a recovered instance's stores back to its VM, after a checkpoint of what they hold."""
    if target := instance.row.owes_restore:
        async with manager.audit.operation(instance, "restore") as entry:
            manifest = await verification.read_verified(manager, instance, target)
            undo = await checkpoints.create(
                manager, instance, "before-restore", salvage=True, whole=True
            )
            await commit(manager, instance, manifest, new_id(), keep_memory=True)
            entry.detail = f"to {target}; {undo.id} has what its stores held"


async def commit(
    manager: InstanceManager,
    instance: LockedInstance,
    manifest: Manifest,
    token: str,
    *,
    keep_memory: bool = False,
    **also: Unpack[states.Changes],
) -> str | None:
    """Make a checkpoint the present of an instance that has no VM. Say why memory is left out.

    The stores follow before the agent next runs, from the stage that has `token` if there is one.
    `keep_memory` leaves it to the next wake to judge whether the memory can run here.
    """
    why = None if keep_memory else verification.incompatibility(manager, manifest)
    why = why if manifest.template else "the checkpoint holds no memory"
    group = manager.hooks.groups.restored(instance, manifest, token)
    try:
        changes = await unpack(manager, instance, manifest, None if why else "restore")
        failpoints.reach("restore.unpacked")
        if why:
            text = f"only the disk was restored: {why}"
            also["notice"] = Notice.now(text, instance.row.generation + 1)  # No caller may drop it.
            changes["boot"] = instance.wanted_boot
        else:
            changes["restored"] = changes["sleep"]
        changes |= {"group": group, "awaited_calls": (), "owes_restore": None}
        # After a crash between these commits, actions only seem undone, which is the safe mistake.
        await manager.ledger.restored(instance.row.id, manifest.created)
        await instance.transition("restore-disk" if why else "restore", **(changes | also))
    finally:
        garbage.sweep(manager, instance)
    return why


async def unpack(
    manager: InstanceManager, instance: Instance, manifest: Manifest, reason: str | None
) -> states.Changes:
    """Write a checkpoint as a new disk and, given a reason, as a sleep snapshot."""
    vault, disk, snapshot = instance.vault(), disks.new_disk(instance), new_id()

    def unseal() -> states.Changes:
        vault.unseal_disk(manifest, disk)
        disks.finish(instance, disk)
        changes: states.Changes = {"disk": disk.name, "parent": manifest.id}
        changes["log_index"] = manifest.log.index
        if reason is None or manifest.template is None:
            return changes
        payloads = vault.share_memory(manifest, snapshot)
        state = Disk(size=manifest.disk.size, digest=manifest.disk.digest, stamp=files.stamp(disk))
        fields = {"id": snapshot, "kind": "sleep", "reason": reason, "parent": manifest.id}
        own: Description = {"boot": manifest.boot, "log": manifest.log, "disk": state}
        described = capture.described_by(manifest) | own
        asleep = capture.new_manifest(manager, instance, payloads, **fields, **described)
        vault.write_manifest(asleep)
        return changes | {
            "sleep": snapshot,
            "sleep_bytes": asleep.stored_bytes,
            "boot": manifest.boot,
            "template": manifest.template.id,
            "firecracker": manifest.template.firecracker,
        }

    return await asyncio.to_thread(unseal)


async def _save_present(
    manager: InstanceManager, instance: LockedInstance, participant: Participant, *, partial: bool
) -> str | None:
    row = instance.row
    if row.group and row.group.switch:
        # It has not run since an unfinished restore, so its present is that checkpoint.
        return row.group.switch.checkpoint
    if instance.vm:
        instance.refuse_if_quarantined()
        await sleep.stop(manager, instance, instance.vm, "restore")
    if not instance.disk.exists():
        return None
    alone = Participant(participant.cut)
    try:
        saved = await checkpoints.create(
            manager, instance, "before-restore", salvage=True, whole=not partial, participant=alone
        )
    except StoreError as error:
        raise OperationError(
            error.code,
            f"nothing was restored, as the present could not be saved first: {error}. "
            "With --partial, what the stores hold now is lost instead",
        ) from None
    return saved.id
