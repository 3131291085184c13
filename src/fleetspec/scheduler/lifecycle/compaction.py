"""Merges an instance's memory layers in the background, whether it is awake or asleep.

The merged layer is written with no lock, and takes the place of the others only if they are still
in use. Checkpoints keep the layers that they have.
"""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fleetspec.contract.manifest import MemoryLayer
from fleetspec.policy.compaction import first_to_merge
from fleetspec.scheduler.lifecycle import garbage, usage
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.snapshots.layers import Chain
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)


async def compact(manager: InstanceManager, instance: Instance) -> None:
    """A failure loses nothing, and the next snapshot or collection tries again."""
    try:
        if _worth_merging(instance):
            async with manager.slots.compacting:
                await manager.slots.lull()
                if run := _worth_merging(instance):
                    await _merge(manager, instance, run)
                    await usage.account(manager, instance)
    except (OSError, OperationError) as error:
        if not instance.erased:
            log.warning("the layers of %s were not merged: %s", instance.row.name, describe(error))


def _worth_merging(instance: Instance) -> Chain:
    chain = () if instance.erased or instance.quarantined else garbage.live_layers(instance)
    first = first_to_merge(chain)
    return () if first is None else chain[first:]


async def _merge(manager: InstanceManager, instance: Instance, run: Chain) -> None:
    manager.require_space("merging layers", manager.reserve() + sum(layer.size for layer in run))
    store, draft = instance.vault().layers, manager.storage.scratch_file("merged-layer")

    def merge() -> MemoryLayer:
        merged = store.merge(run, draft)
        failpoints.reach("compaction.merged")
        return merged

    try:
        try:
            merged = await asyncio.to_thread(merge)
        except OperationError:
            # The next sleep hashes these layers, and replaces them from the VM if they are damaged.
            async with manager.lock(instance) as locked:
                await _swap(locked, run, tuple(replace(layer, checked=0.0) for layer in run))
            raise
        manager.metering.transferred(instance, "written", merged.size)
        async with manager.lock(instance) as locked:
            try:
                await _swap(locked, run, (await asyncio.to_thread(store.adopt, merged, draft),))
            finally:
                garbage.sweep(manager, locked)
    finally:
        manager.storage.discard(draft)


async def _swap(instance: LockedInstance, old: Chain, new: Chain) -> None:
    """Put layers in the place of others, unless a restore or a restart has left those behind."""
    chain = garbage.live_layers(instance)
    names, gone = [layer.file for layer in chain], [layer.file for layer in old]
    first = names.index(gone[0]) if gone[0] in names else 0
    if names[first : first + len(gone)] != gone:
        return
    chain = (*chain[:first], *new, *chain[first + len(gone) :])
    failpoints.reach("compaction.placed")
    if instance.vm:
        instance.vm.memory.record(layers=chain)
        return
    assert instance.row.sleep is not None
    vault = instance.vault()
    manifest = vault.read_manifest(instance.row.sleep)
    artifacts = {name: digest for name, digest in manifest.artifacts.items() if name not in gone}
    artifacts |= {layer.file: layer.sha256 for layer in new}
    growth = sum(layer.size for layer in new) - sum(layer.size for layer in old)
    stored = manifest.stored_bytes + growth
    manifest = replace(manifest, memory=chain, artifacts=artifacts, stored_bytes=stored)
    await asyncio.to_thread(vault.write_manifest, manifest)
    failpoints.reach("compaction.signed")
    await instance.commit_or_retry(sleep_bytes=stored)
