"""Removes the files of an instance that its row and its checkpoints do not refer to."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.vault import PACKS, SNAPSHOTS

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

DISK_PREFIX = "disk-"
ACTIONS = "actions"  # the directory that holds actions' sealed arguments and replies


def sweep(manager: InstanceManager, instance: Instance) -> None:
    """Discard an instance's spent, pruned and unfinished snapshots, and its old disks."""
    row = instance.row
    needed = {row.disk, f"{SNAPSHOTS}/{row.sleep}"}
    for checkpoint in manager.database.checkpoints(row.id):
        needed |= {f"{SNAPSHOTS}/{checkpoint.info.id}", *checkpoint.artifacts}
    with contextlib.suppress(OSError):
        present = [name for name in os.listdir(instance.directory) if name.startswith(DISK_PREFIX)]
        if row.disk not in present:
            present = []  # Its own disk is missing, so any other may be the only copy.
        for part in (SNAPSHOTS, PACKS):
            present += [f"{part}/{name}" for name in os.listdir(instance.directory / part)]
        for name in set(present) - needed:
            manager.storage.discard(instance.directory / name)
