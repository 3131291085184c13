"""At start-up, adopts or removes all that an earlier scheduler left, at whatever step it died."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleetspec.scheduler.lifecycle import (
    erasure,
    garbage,
    loader,
    pin_markers,
    reconciliation,
    stale_secrets,
)
from fleetspec.scheduler.lifecycle.instance import ROW_FILE, Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots import vault
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry.audit import Entry

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)


async def recover(manager: InstanceManager) -> None:
    """The row decides: a VM whose row says `awake` is adopted, and any other is killed."""
    with os.scandir(manager.storage.instances) as entries:
        unindexed = sorted(manager.database.lacking(entry.name for entry in entries))
    for name in unindexed:
        await _index_or_discard(manager, manager.storage.instances / name)
    instances = list(manager.registry.load_ids(manager.database.counts.may_run))
    for instance in instances:
        if instance.row.state == "awake" and not instance.row.scratch:
            _adopt(manager, instance)
    for hook in manager.hooks.vms_adopted:
        hook()
    adopted = {instance.row.id for instance in instances if instance.vm}
    for orphan in sorted(manager.vmm.jails() - adopted):
        try:
            await manager.vmm.jail(orphan).remove()
        except OperationError as error:
            log.error("%s", error)  # Its instance's next wake tries again.
    async with reconciliation.renaming(manager, manager.release):
        await stale_secrets.record_at_upgrade(manager)
    for instance in instances:
        async with manager.lock(instance) as locked:  # This records the loss of a VM that is gone.
            if locked.row.scratch:
                await erasure.erase(manager, locked, stores_later=True)  # A store may be down.
            elif locked.vm:
                since = max(locked.row.since, manager.metering.meter.counted_until)
                loader.announce_vm(manager, locked, locked.vm, since)
                reconciliation.refresh(manager, locked)
    await reconciliation.follow_release(manager)


def _adopt(manager: InstanceManager, instance: Instance) -> None:
    row = instance.row
    instance.used = time.time()  # Its last requests were not written down.
    try:
        instance.vm = RunningVm.adopt(manager.vmm, row)
    except FileNotFoundError:
        pass  # The host rebooted.
    except (OSError, ValueError) as error:
        log.error("the VM of %s could not be adopted: %s", row.name, error)


async def _index_or_discard(manager: InstanceManager, directory: Path) -> None:
    """Handle a directory with no row: the database was lost, or a creation or erasure was cut."""
    try:
        row = msgspec.json.decode((directory / ROW_FILE).read_bytes(), type=InstanceRow)
        if row.id != directory.name or manager.database.named(row.tenant, row.agent, row.key):
            raise ValueError(f"another directory holds {row.name}")
    except (OSError, ValueError) as error:
        if (directory / vault.KEY).exists() and any(directory.glob(f"{garbage.DISK_PREFIX}*")):
            log.error("%s has state but cannot be indexed, and is left alone: %s", directory, error)
        else:
            manager.storage.discard(directory)
        return
    saved = []
    for snapshot in (directory / vault.SNAPSHOTS).glob("*"):
        try:
            manifest = vault.peek(directory, snapshot.name)
        except (OSError, ValueError):
            continue
        if manifest.kind == "checkpoint":
            saved.append(pin_markers.indexed(snapshot, manifest))
    # The copy is written just after each commit, so it can be one behind.
    found = sorted(directory.glob(f"{garbage.DISK_PREFIX}*"), key=lambda disk: disk.stat().st_mtime)
    if found and row.disk not in [disk.name for disk in found]:
        row = msgspec.structs.replace(row, disk=found[-1].name)
    if row.state != "awake":
        row = msgspec.structs.replace(row, generation=row.generation + 1)
    await manager.database.save(row, *saved)
    manager.audit.record(row, "reindex", Entry(f"{len(saved)} checkpoints"))
