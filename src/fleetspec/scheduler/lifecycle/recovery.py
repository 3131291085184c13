"""Start-up: adopt or remove everything that an earlier scheduler left, at whatever step it died."""

import logging
import os
import time
from pathlib import Path

import msgspec

from fleetspec.scheduler.lifecycle import (
    attention,
    closing,
    confining,
    erasing,
    expiry,
    journal,
    pin_markers,
    reconciling,
    room,
    rotation,
    schedules,
    shedding,
    sleeping,
    watching,
)
from fleetspec.scheduler.lifecycle.garbage import DISK_PREFIX
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import ROW_FILE
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.lifecycle.transit import arrivals, departures
from fleetspec.scheduler.snapshots import vault
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.vm.jail import Jail

log = logging.getLogger(__name__)


async def recover(host: Host) -> None:
    confining.begin(host)
    attention.begin(host)
    await finish_moves(host)
    for name in set(os.listdir(host.storage.instances)) - host.database.ids():
        await _index_or_discard(host, host.storage.instances / name)
    await reconciling.take_stock(host, host.release)
    await rotation.record_at_upgrade(host)

    rows = list(filter(None, map(host.database.instance, host.database.census.may_run)))
    awake = [row for row in rows if row.state == "awake" and not row.scratch]
    # The row decides. A VM without one never resumed, or its sleep was already committed.
    for orphan in host.vmm.jails() - {row.id for row in awake}:
        await _remove(host.vmm.jail(orphan))
    for row in awake:
        await _adopt(host, row)
    for row in rows:
        if row.scratch:
            instance = host.take(row)
            async with instance.changing():
                await erasing.erase(host, instance, stores_later=True)  # one may be down
    host.spawn(reconciling.rotate_keys(host))
    host.spawn(closing.resume(host))
    host.spawn(room.relieve_forever(host))
    shedding.begin(host)
    host.spawn(schedules.keep_forever(host))
    host.spawn(expiry.expire_forever(host))


async def finish_moves(host: Host) -> None:
    await departures.finish(host)
    await arrivals.finish(host)


async def _adopt(host: Host, row: InstanceRow) -> None:
    instance, jail = host.take(row), host.vmm.jail(row.id)
    instance.used = time.time()  # its last requests were not written down
    async with instance.changing():
        try:
            run, cause = (
                Run.adopt(host.vmm, jail, row.uid, row.generation),
                "its VM or the host went down",
            )
        except FileNotFoundError:
            run, cause = None, "its VM or the host went down"
        except (OSError, ValueError) as error:
            run, cause = None, f"its VM could not be adopted: {error}"
        if run is None:
            await _remove(jail)
            await sleeping.lose_memory(host, instance, cause)
        else:
            watching.begin(host, instance, run, max(row.since, host.meter.counted_until))
            reconciling.refresh(host, instance)


async def _remove(jail: Jail) -> None:
    try:
        await jail.remove()
    except Refused as error:
        log.error("%s", error)  # its instance's next wake tries again; the others must not wait


async def _index_or_discard(host: Host, directory: Path) -> None:
    """A directory with no row: the database was lost, or a creation or erasure was cut short."""
    try:
        row = msgspec.json.decode((directory / ROW_FILE).read_bytes(), type=InstanceRow)
        if row.id != directory.name or host.database.named(row.tenant, row.agent, row.key):
            raise ValueError(f"another directory holds {row.name}")
    except (OSError, ValueError) as error:
        if (directory / vault.KEY).exists() and any(directory.glob(f"{DISK_PREFIX}*")):
            log.error("%s has state but cannot be indexed, and is left alone: %s", directory, error)
        else:
            host.storage.discard(directory)
        return
    checkpoints = []
    for snapshot in (directory / vault.SNAPSHOTS).glob("*"):
        try:
            manifest = vault.peek(directory, snapshot.name)
        except (OSError, ValueError):
            continue
        if manifest.kind == "checkpoint":
            checkpoints.append(pin_markers.indexed(snapshot, manifest))
    # The copy is written just after each commit, so it can be one behind.
    disks = sorted(directory.glob(f"{DISK_PREFIX}*"), key=lambda disk: disk.stat().st_mtime)
    if disks and row.disk not in [disk.name for disk in disks]:
        row = msgspec.structs.replace(row, disk=disks[-1].name)
    if row.state != "awake":
        row = msgspec.structs.replace(row, generation=row.generation + 1)
    await host.database.save(row, *checkpoints)
    journal.record(host, row, "reindex", journal.Entry(f"{len(checkpoints)} checkpoints"))
