"""Removes the files of an instance that its row and its checkpoints do not refer to."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.layers import LAYERS, Chain
from fleetspec.scheduler.snapshots.vault import PACKS, SNAPSHOTS
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

DISK_PREFIX = "disk-"
ACTIONS = "actions"  # the directory that holds actions' sealed arguments and replies


def live_layers(instance: Instance) -> Chain:
    """Return the layers of its present memory. It raises if a sleeper's manifest is damaged."""
    if instance.row.sleep:
        return instance.vault().read_manifest(instance.row.sleep).memory
    return instance.vm.memory.pages.layers if instance.vm else ()


def sweep(manager: InstanceManager, instance: Instance) -> None:
    """Discard an instance's spent, pruned and unfinished snapshots, and old layers and disks.

    Of a cold instance's snapshots, only the manifests stay.
    """
    row = instance.row
    manager.ready.drop(row.id, unless=row.sleep)
    needed = {None if row.cold else row.disk, f"{SNAPSHOTS}/{row.sleep}"}
    for checkpoint in manager.database.checkpoints(row.id):
        needed.add(f"{SNAPSHOTS}/{checkpoint.info.id}")
        for name in checkpoint.artifacts:
            if row.cold:
                manager.storage.discard(instance.directory / name)
            else:
                needed.add(name)
    with contextlib.suppress(OSError):
        present = [name for name in os.listdir(instance.directory) if name.startswith(DISK_PREFIX)]
        if row.disk not in present and not row.cold:
            present = []  # Its own disk is missing, so any other may be the only copy.
        for part in (SNAPSHOTS, PACKS):
            present += [f"{part}/{name}" for name in os.listdir(instance.directory / part)]
        with contextlib.suppress(FileNotFoundError, OperationError):  # In doubt, every layer stays.
            needed.update(layer.file for layer in live_layers(instance))
            present += [f"{LAYERS}/{name}" for name in os.listdir(instance.directory / LAYERS)]
        for name in set(present) - needed:
            manager.storage.discard(instance.directory / name)
