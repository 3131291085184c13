"""The steps that a sleep and a checkpoint share: drain, freeze, snapshot and describe a VM."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleetspec.contract import guest
from fleetspec.contract.control import Consistency, Nothing
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import (
    agent_output,
    handshake,
    log_places,
    memory_loss,
    old_supervisors,
)
from fleetspec.scheduler.lifecycle.hooks import Description
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.lifecycle.vm_memory import Taken
from fleetspec.scheduler.snapshots.vault import Payloads
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.tasks import uninterrupted

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

DRAIN_SECONDS = 10

_FREEZE_SECONDS = 180
# A quarantined guest gets no warning, and no chance to run.
_UNASKED = guest.Frozen(quiesced=False, failure="stopped by a quarantine", monotonic=0, log="")


async def drain(instance: Instance, vm: RunningVm) -> None:
    """Make new requests wait, and give the open ones a while to end or to wait on the gateway."""
    vm.draining = True
    deadline = time.monotonic() + DRAIN_SECONDS
    while instance.working_requests and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


async def freeze(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, *, abruptly: bool = False
) -> Description:
    """Stop the agent's processes. The caller then ends the VM or calls `resume`, whatever fails."""
    vm.draining, interrupted, frozen = True, instance.working_requests, _UNASKED
    if not instance.quarantined:
        quiesce = instance.agent.config.hooks.quiesce
        request = guest.Freeze(quiesce=quiesce, abruptly=abruptly, trim=True)
        frozen = await old_supervisors.call_for_log(vm, guest.FREEZE, request, _FREEZE_SECONDS)
        if frozen.unused:
            await uninterrupted(asyncio.to_thread(_trim, instance.disk, frozen.unused))
            await vm.link.call(guest.TRIMMED, Nothing(), _FREEZE_SECONDS)
    instance.frozen_at = time.time()
    await memory_loss.take_log(manager, instance, vm, frozen.log)
    failpoints.reach("capture.frozen")
    note = frozen.failure
    if note and frozen is not _UNASKED:
        note = agent_output.report(manager, instance, note)
    if interrupted:
        note = note or f"{interrupted} requests were still open"
    consistency: Consistency = "application" if frozen.quiesced and not note else "crash"
    return {
        "consistency": consistency,
        "note": note,
        "template": vm.memory.template,
        "guest_uptime": frozen.monotonic,
        "log": log_places.mark(instance, frozen.log_index),
        "working_set": tuple(await vm.memory.working_set()),
    }


def _trim(disk: Path, unused: tuple[files.Extent, ...]) -> None:
    """Free the blocks that the guest's file system does not use. A lie harms only that guest."""
    with open(disk, "r+b", buffering=0) as file:
        for extent in files.within(files.merged(unused), [(0, disk.stat().st_size)]):
            files.punch(file, extent)


async def take(manager: InstanceManager, vm: RunningVm) -> Taken:
    """Pause the VM, and have it write its memory and its device state."""
    await vm.api.pause()
    vm.in_snapshot = True
    failpoints.reach("capture.paused")
    taken = await vm.memory.take(manager.storage)
    failpoints.reach("capture.taken")
    return taken


async def seal(instance: Instance, vm: RunningVm, snapshot: str, taken: Taken) -> Payloads:
    """Seal what an absorbed snapshot has changed."""
    vault = instance.vault()
    chain = await vm.memory.seal(vault.layers)
    failpoints.reach("capture.layered")
    return await asyncio.to_thread(vault.seal_vmstate, snapshot, taken.vmstate, chain)


async def resume(manager: InstanceManager, instance: LockedInstance, vm: RunningVm) -> None:
    """Let the agent run again. A failure becomes its problem, and the next request tries again."""
    vm.in_snapshot = False
    with contextlib.suppress(OperationError):
        await handshake.repeat(manager, instance, vm)


def new_manifest(
    manager: InstanceManager,
    instance: Instance,
    payloads: Payloads,
    counted: Container[str] = (),
    **fields: Any,
) -> Manifest:
    """`counted` are the files whose size other snapshots have counted as theirs."""
    row, layers = instance.row, payloads.memory
    added = sum(layer.size for layer in layers if layer.file not in counted)
    known: dict[str, Any] = {
        "fleet": manager.release.host.fleet,
        "tenant": row.tenant,
        "instance": row.id,
        "instance_name": row.name,
        "generation": row.generation,
        "parent": row.parent,
        "created": time.time(),
        "boot": row.boot,
        "log": log_places.mark(instance),
        "memory": layers,
        "artifacts": payloads.artifacts | {layer.file: layer.sha256 for layer in layers},
        "stored_bytes": payloads.stored_bytes + added,
    }
    return Manifest(**(known | fields))


def described_by(manifest: Manifest) -> Description:
    """What a copy of a snapshot's memory takes over from its manifest."""
    names = ("consistency", "template", "guest_uptime", "working_set")
    note = agent_output.stored_note(manifest.note)
    return {"note": note, **{name: getattr(manifest, name) for name in names}}
