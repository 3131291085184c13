"""Checkpoints: memory and disk from one pause, sealed, to be used many times."""

import asyncio
import re
import time
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.contract.control import FOR_MOVE, VM_ALONE, SnapshotInfo
from fleetspec.contract.host import SnapshotPolicy
from fleetspec.contract.manifest import Manifest
from fleetspec.policy import retention
from fleetspec.scheduler.lifecycle import (
    capture,
    checking,
    garbage,
    journal,
    pin_markers,
    scrubbing,
    usage,
)
from fleetspec.scheduler.lifecycle.groups import layers, switching
from fleetspec.scheduler.lifecycle.groups.gates import ALONE, Party
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.snapshots.vault import NO_PAYLOADS, Payloads, Vault
from fleetspec.scheduler.state.rows import CheckpointRow
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.system.storage import new_id

_NAME = re.compile(r"(?![0-9a-f]{16}\Z)[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
# A spent storage budget stops these, and never one that guards a restart or a restore.
_OPTIONAL = ("asked", "scheduled", "action", VM_ALONE)
# These save the present before it is replaced or examined, so they take even a damaged disk.
_AS_IS = ("before-restore", "quarantine")
_DISK_ALONE = {"consistency": "crash", "template": None}

_Memory = tuple[Payloads, dict[str, Any]]


async def create(
    host: Host,
    instance: Instance,
    reason: str,
    name: str | None = None,
    *,
    salvage: bool = False,
    whole: bool = False,
    as_is: bool = False,
    keep_disk: Path | None = None,
    party: Party = ALONE,
) -> Manifest:
    """A sleeping instance is not woken. With `salvage`, damaged memory leaves the disk to save.

    A store that fails is then left out too, unless `whole`.
    A sleeper's damaged disk is refused, unless `as_is`.
    `keep_disk` receives the clone of the disk that was sealed.
    """
    _check_name(host, instance, name)
    if instance.row.state == "new":
        message = f"{instance.row.name} has never run, so it has nothing to save; wake it first"
        raise Refused("conflict", message)
    if instance.row.owes_restore and reason != "before-restore":
        message = f"the stores of {instance.row.name} are ahead of it since its recovery"
        raise Refused("conflict", f"{message}; wake it first")
    if reason in _OPTIONAL:
        usage.require_growth(host, instance.row.tenant, 0)
    if instance.run:
        instance.refuse_if_quarantined()
    snapshot, vault, policy = new_id(), host.vault(instance), _policy(host, instance)
    async with journal.audited(host, instance, "checkpoint") as entry:
        # Half the reserve is left for agents that need to sleep.
        host.require_space("a checkpoint", host.reserve() // 2)
        await switching.finish(host, instance)
        # Nobody is there to try a scheduled one again, and a `crash` one is better than none.
        lenient = salvage or reason == "scheduled"
        stores = layers.Moment(host, instance, lenient=lenient, partial=salvage and not whole)
        if reason in (VM_ALONE, FOR_MOVE):
            stores.leave_out()
        scratch = host.storage.scratch()
        try:
            moment = time.time()
            async with stores.connected(scratch):
                await party.wait_for_all()
                if run := instance.run:
                    disk = keep_disk or scratch / "disk"
                    memory, described = await _from_vm(
                        host, instance, run, snapshot, disk, stores, party
                    )
                else:
                    disk = instance.disk
                    memory, described = await asyncio.to_thread(
                        _from_sleep, host, instance, vault, snapshot, salvage
                    )
                    await _in_step_while_asleep(stores, described, party)
                    if keep_disk:
                        await asyncio.to_thread(files.clone, disk, keep_disk)
                outside, described = await stores.seal(snapshot, described)
            state, blocks = await asyncio.to_thread(
                vault.seal_disk, snapshot, disk, instance.row.parent
            )
            if scrubbing.recorded_digest(host, instance) not in (None, state.digest):
                if not (as_is or reason in _AS_IS):
                    raise Refused("damaged", await scrubbing.hold(host, instance))
                described = {**described, **_DISK_ALONE, "note": "the disk alone: it is damaged"}
            failpoints.reach("checkpoint.sealed")
            await party.wait_for_all()
            fields = {"id": snapshot, "kind": "checkpoint", "name": name, "reason": reason}
            described = {**described, "cut": party.cut, "under_default": policy.implicit}
            payloads = memory + blocks + outside
            manifest = capture.new_manifest(
                host, instance, payloads, disk=state, **fields, **described
            )
            saved = CheckpointRow.of(manifest)
            if saved.info.pinned:
                await asyncio.to_thread(pin_markers.write, vault.path(snapshot), saved.info)
            await asyncio.to_thread(vault.write_manifest, manifest)
            failpoints.reach("checkpoint.signed")
            if not retention.counts_as_history(reason, policy):
                moment = instance.row.checkpointed
            await host.commit(instance, saved, parent=snapshot, checkpointed=moment)
            failpoints.reach("checkpoint.committed")
        finally:
            host.storage.discard(scratch)
            garbage.sweep(host, instance)
        entry.detail = f"{name or snapshot}: {reason}, {manifest.consistency}"
        if manifest.note:
            entry.detail += f" ({manifest.note})"
        if manifest.group and stores.paused:
            entry.detail += f"; paused {stores.paused:.3f} s"
    await host.set_problem(instance, "checkpoint", None)
    host.spawn(usage.account(host, instance))
    return manifest


def find(host: Host, instance: Instance, wanted: str | None) -> CheckpointRow:
    """By name or id; the newest whole one when none is given."""
    for checkpoint in reversed(host.database.checkpoints(instance.row.id)):
        info = checkpoint.info
        if not info.leaves_out_stores if wanted is None else wanted in (info.id, info.name):
            return checkpoint
    name = instance.row.name
    if wanted is None:
        message = f"{name} has no checkpoint; take one with `fleetspec snapshot create {name}`"
    else:
        message = f"{name} has no checkpoint {wanted!r}; see `fleetspec snapshot list {name}`"
    raise Refused("unknown", message)


async def pin(host: Host, instance: Instance, wanted: str, *, pinned: bool) -> SnapshotInfo:
    checkpoint = find(host, instance, wanted)
    async with journal.audited(host, instance, "pin" if pinned else "unpin") as entry:
        entry.detail = wanted
        changed = with_info(checkpoint, pinned=pinned, unpinned=not pinned)
        directory = host.vault(instance).path(checkpoint.info.id)
        await asyncio.to_thread(pin_markers.write, directory, changed.info)
        await host.database.save(changed)
    return changed.info


def with_info(checkpoint: CheckpointRow, **changes: object) -> CheckpointRow:
    return msgspec.structs.replace(
        checkpoint, info=msgspec.structs.replace(checkpoint.info, **changes)
    )


async def prune(host: Host, instance: Instance, ids: set[str]) -> None:
    if not instance.quarantined and (ids := ids - host.checkpoints_in_use(instance.row)):
        async with journal.audited(host, instance, "prune") as entry:
            entry.detail = " ".join(sorted(ids))
            await host.database.forget_checkpoints(ids)
        garbage.sweep(host, instance)
        host.spawn(usage.account(host, instance))


def _policy(host: Host, instance: Instance) -> SnapshotPolicy:
    agent = host.declared(instance.row)
    return agent.config.snapshots if agent else SnapshotPolicy()


def _check_name(host: Host, instance: Instance, name: str | None) -> None:
    if name is None:
        return
    if not _NAME.fullmatch(name):
        raise Refused(
            "invalid",
            f"{name[:80]!r} cannot name a checkpoint; use up to 64 letters, digits, dots, "
            "hyphens and underscores that do not look like an id",
        )
    if any(known.info.name == name for known in host.database.checkpoints(instance.row.id)):
        raise Refused(
            "conflict", f"{instance.row.name} already has a checkpoint {name}; pick another name"
        )


async def _from_vm(
    host: Host,
    instance: Instance,
    run: Run,
    snapshot: str,
    disk: Path,
    stores: layers.Moment,
    party: Party,
) -> _Memory:
    try:
        await capture.drain(instance, run)
        await party.wait_for_all()
        frozen_at = time.monotonic()
        described = await capture.freeze(host, instance, run, abruptly=stores.is_abrupt)
        stores.require_quiet(described)
        await party.wait_for_all()
        taken = await capture.take(host, run, described)
        await asyncio.to_thread(files.clone, instance.disk, disk)
        await stores.fix()
        moment = time.time()
        failpoints.reach("checkpoint.cloned")
        await party.wait_for_all()
    finally:
        await capture.go_on(host, instance, run)
    stores.paused = time.monotonic() - frozen_at
    # Requests are admitted again while the slow part runs.
    seal = host.vault(instance).seal_memory
    payloads = await asyncio.to_thread(
        seal, snapshot, taken.snapshot.layers, taken.snapshot.vmstate
    )
    return payloads, {**taken.described, "created": moment}


async def _in_step_while_asleep(
    stores: layers.Moment, described: dict[str, Any], party: Party
) -> None:
    """The gates of `_from_vm`, for one that is as good as held and frozen already."""
    stores.require_quiet(described)
    await party.wait_for_all()
    await party.wait_for_all()
    await stores.fix()
    await party.wait_for_all()


def _from_sleep(
    host: Host, instance: Instance, vault: Vault, snapshot: str, salvage: bool
) -> _Memory:
    if instance.row.sleep is None:
        return NO_PAYLOADS, {**_DISK_ALONE, "note": "the disk alone: it had no memory"}
    try:
        asleep = checking.verified(host, instance, vault, instance.row.sleep)
    except Refused as error:
        if not salvage:
            raise
        return NO_PAYLOADS, {**_DISK_ALONE, "note": f"the disk alone: {error}"}
    return vault.copy_memory(asleep, snapshot), capture.described_by(asleep)
