"""A unit's way in. It is made ready apart from this host's instances, and joins them at once."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fleetspec.contract.actions import UNDECIDED
from fleetspec.contract.host import fingerprint
from fleetspec.contract.manifest import Manifest
from fleetspec.contract.transit import Landing, Shipment
from fleetspec.scheduler.lifecycle import (
    checking,
    closing,
    journal,
    pin_markers,
    reconciling,
    rewinding,
)
from fleetspec.scheduler.lifecycle.groups import footprints
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import LOG_FILE, Instance
from fleetspec.scheduler.lifecycle.transit import bundles, parcels
from fleetspec.scheduler.lifecycle.transit.parcels import Parcel
from fleetspec.scheduler.snapshots.vault import KEY, MANIFEST, PACKS, SNAPSHOTS
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.refusal import Refused

BLOBS = "blobs"

_EXPECTED = "expected"  # in an instance's directory: its parcel, as it came
_READY = "ready"  # and the same with the row that it is to have here
_LANDED = "landed"  # in a unit's: the ids that are ready


def dock(host: Host, unit: str) -> Path:
    return host.storage.arriving / fingerprint(unit)


def place_of(host: Host, unit: str, instance_id: str, item: str) -> Path:
    """For a file of the instance's, or a blob."""
    if parcels.ID.fullmatch(instance_id) and parcels.FILE.fullmatch(item):
        return dock(host, unit) / instance_id / item
    if item.isalnum():
        return dock(host, unit) / BLOBS / item
    raise Refused("invalid", "that is no part of an instance")


async def expect(host: Host, shipment: Shipment) -> list[str]:
    """Gives what must be copied here before `land`."""
    if host.owns(shipment.unit):
        raise Refused("conflict", f"{shipment.unit} is this host's already; apply again")
    parcel = _open(host, shipment)
    row, directory = parcel.row, dock(host, shipment.unit) / shipment.instance
    if host.database.instance(row.id) or host.database.named(row.tenant, row.agent, row.key):
        raise Refused("conflict", f"an earlier {row.name} is still here; erase it, and apply again")
    host.require_space(f"taking {row.name}", host.reserve() + row.stored_bytes)

    def prepare() -> list[str]:
        (directory.parent / _LANDED).unlink(missing_ok=True)
        for part in (SNAPSHOTS, PACKS, f"../{BLOBS}"):
            directory.mkdir(parents=True, exist_ok=True)
            (directory / part).mkdir(exist_ok=True)
        files.replace(directory / KEY, shipment.key)
        files.replace(directory / _EXPECTED, msgspec.msgpack.encode(parcel), durable=False)
        blobs = bundles.missing(host, parcel.bundles)
        lacking = [name for name in blobs if not (directory.parent / BLOBS / name).exists()]
        return lacking + parcels.missing_files(parcel, directory)

    return await asyncio.to_thread(prepare)


def expected(host: Host, unit: str, instance_id: str) -> Parcel:
    if not parcels.ID.fullmatch(instance_id):
        raise Refused("invalid", "that is no instance's id")
    return _read(dock(host, unit) / instance_id / _EXPECTED)


def docked_rows(host: Host) -> dict[Path, InstanceRow]:
    """By directory, all that is on its way in."""
    rows = {}
    for path in host.storage.arriving.glob(f"*/*/{_EXPECTED}"):
        with contextlib.suppress(OSError, ValueError):
            rows[path.parent] = _read(path).row
    return rows


async def land(host: Host, landing: Landing) -> None:
    """For a move. It is refused if an instance would arrive and not be able to wake."""
    for instance_id in landing.instances:
        parcel = expected(host, landing.unit, instance_id)
        row, head = parcel.row, await check(host, landing.unit, parcel)
        why = head and checking.incompatibility(host, head)
        was_usable = head and head.template and head.template.platform == parcel.platform
        config = host.release.agents[row.tenant, row.agent].config
        if why and was_usable and config.on_incompatible == "refuse":
            raise Refused(
                "conflict",
                f"{row.name} could not wake here with its memory: {why}. Give it another host, "
                "or set `on_incompatible: cold_boot`",
            )
        if landing.final:
            undecided = sum(action.state in UNDECIDED for action in parcel.actions)
            await make_ready(
                host,
                landing.unit,
                parcel,
                head,
                restored=row.sleep is not None and row.sleep == row.restored,
                tenure=next_tenure(row.tenure),
                # The replies that it waits for stay behind, so it must ask again.
                interrupted=row.interrupted or len(row.awaited_calls) > undecided,
            )
    if landing.final:
        await mark_landed(host, landing.unit, landing.instances)


def next_tenure(earlier: int) -> int:
    """The time, so that it also outranks changes of owner that were never recorded."""
    return max(earlier + 1, int(time.time()))


async def check(host: Host, unit: str, parcel: Parcel) -> Manifest | None:
    """Put its template in place, and verify its present."""
    instance = _docked(host, unit, parcel)
    vault = host.vault(instance)

    def unpack(scratch: Path) -> Manifest | None:
        bundles.install(host, parcel.bundles, dock(host, unit) / BLOBS, scratch)
        for checkpoint in parcel.checkpoints:
            snapshot = checkpoint.info.id
            vault.path(snapshot).mkdir(exist_ok=True)
            pin_markers.write(vault.path(snapshot), checkpoint.info)
            if snapshot in parcel.manifests:
                files.replace(vault.path(snapshot, MANIFEST), parcel.manifests[snapshot])
        files.sync(instance.directory / SNAPSHOTS)
        return checking.verified(host, instance, vault, parcel.head) if parcel.head else None

    try:
        with host.storage.borrowed() as scratch:
            return await asyncio.to_thread(unpack, scratch)
    except Refused:
        # So that the next try copies it anew.
        host.storage.discard(instance.directory)
        host.storage.discard(dock(host, unit) / BLOBS)
        raise


async def make_ready(
    host: Host, unit: str, parcel: Parcel, head: Manifest | None, *, restored: bool, **also: object
) -> None:
    """Its disk and its sleep come from `head`. `also` changes its row."""
    instance = _docked(host, unit, parcel)
    changes: dict[str, object] = {"state": "new", "disk": None, "sleep": None, "restored": None}
    if head:
        reason = "restore" if restored else "move"
        changes |= await rewinding.unpack(host, instance, head, reason if head.template else None)
        changes |= {"since": head.created, "restored": changes["sleep"] if restored else None}
    row = msgspec.structs.replace(instance.row, **(changes | also))
    (instance.directory / LOG_FILE).write_text(parcel.log, errors="replace")
    ready = msgspec.msgpack.encode(msgspec.structs.replace(parcel, row=row, manifests={}, log=""))
    await asyncio.to_thread(files.replace, instance.directory / _READY, ready)


async def mark_landed(host: Host, unit: str, ids: Iterable[str]) -> None:
    directory = dock(host, unit)
    directory.mkdir(parents=True, exist_ok=True)
    await asyncio.to_thread(files.replace, directory / _LANDED, " ".join(ids).encode())
    for parent in (host.storage.arriving, host.storage.root):
        await asyncio.to_thread(files.sync, parent)


async def take(host: Host, unit: str) -> None:
    """Safe to repeat."""
    async with host.reloading, host.renaming:
        if not host.owns(unit):
            if not (dock(host, unit) / _LANDED).exists():
                raise Refused(
                    "conflict",
                    f"{unit} was given to this host, and its files are gone; they are still in "
                    "`departed` in its last host's storage",
                )
            host.hand_over({unit: host.release.host.host})
            failpoints.reach("move.taken")
        await _admit(host, unit)
        await reconciling.take_stock(host, host.release)
    host.spawn(closing.resume(host))
    host.spawn(reconciling.rotate_keys(host))


async def finish(host: Host) -> None:
    """At a start, for units that were taken and not yet admitted."""
    for unit, owner in host.handovers.owners.items():
        if owner == host.release.host.host:
            await _admit(host, unit)


async def _admit(host: Host, unit: str) -> None:
    directory = dock(host, unit)
    with contextlib.suppress(FileNotFoundError):
        for instance_id in (directory / _LANDED).read_text().split():
            await _admit_one(host, directory / instance_id)
    host.storage.discard(directory)


async def _admit_one(host: Host, docked: Path) -> None:
    home = host.storage.instances / docked.name
    if docked.exists():
        docked.rename(home)
        await asyncio.to_thread(files.sync, home.parent)
        failpoints.reach("move.placed")
    if (home / _READY).exists() and host.database.instance(home.name) is None:
        parcel = _read(home / _READY)
        row = msgspec.structs.replace(parcel.row, uid=host.database.new_uid())
        await asyncio.to_thread(footprints.adopt, host, row.id, parcel.footprint)
        await host.ledger.adopt(row.id, parcel.actions, parcel.restores)
        # If it was here before, something may still refer to the object that says it has left.
        host.in_hand.pop(row.id, None)
        await host.database.save(row, *parcel.checkpoints)
        host.copy_row(host.take(row))
        journal.record(host, row, "arrive", journal.Entry(f"generation {row.generation}"))
    for name in (_READY, _EXPECTED):
        (home / name).unlink(missing_ok=True)


def _read(path: Path) -> Parcel:
    return msgspec.msgpack.decode(path.read_bytes(), type=Parcel)


def _open(host: Host, shipment: Shipment) -> Parcel:
    tenant = shipment.unit.partition("/")[0]
    if tenant not in host.keyrings:
        raise Refused("conflict", f"this host is not ready for {shipment.unit}; apply again")
    key = host.keyrings[tenant].unwrap(shipment.key, shipment.instance, "its key")
    parcel = parcels.unseal(shipment.parcel, key, shipment.instance, host)
    row = parcel.row
    agent = reconciling.agent_now(host.release, row)
    if agent is None or not f"{shipment.unit}/".startswith(f"{row.tenant}/{agent.name}/"):
        raise Refused("conflict", f"{row.name} is not of {shipment.unit}")
    return msgspec.structs.replace(parcel, row=msgspec.structs.replace(row, agent=agent.name))


def _docked(host: Host, unit: str, parcel: Parcel) -> Instance:
    row = msgspec.structs.replace(parcel.row, uid=0)
    return Instance(row, dock(host, unit) / row.id, stored=False)
