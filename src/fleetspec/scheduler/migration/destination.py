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
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import (
    pin_markers,
    reconciliation,
    restore,
    shutdown,
    verification,
)
from fleetspec.scheduler.lifecycle.instance import LOG_FILE, Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.migration.exports import Parcel
from fleetspec.scheduler.snapshots.vault import KEY, MANIFEST, PACKS, SNAPSHOTS
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit

BLOBS = "blobs"

_EXPECTED = "expected"  # in an instance's directory: its parcel, as it came
_READY = "ready"  # and the same with the row that it is to have here
_LANDED = "landed"  # in a unit's: the ids that are ready


def dock(manager: InstanceManager, unit: str) -> Path:
    return manager.storage.arriving / fingerprint(unit)


def place_of(manager: InstanceManager, unit: str, instance_id: str, item: str) -> Path:
    """For a file of the instance's, or a blob."""
    if exports.ID.fullmatch(instance_id) and exports.FILE.fullmatch(item):
        return dock(manager, unit) / instance_id / item
    if item.isalnum():
        return dock(manager, unit) / BLOBS / item
    raise OperationError("invalid", "that is no part of an instance")


async def expect(manager: InstanceManager, shipment: Shipment) -> list[str]:
    """Gives what must be copied here before `land`."""
    if manager.registry.owns(shipment.unit):
        raise OperationError("conflict", f"{shipment.unit} is this host's already; apply again")
    parcel = _open(manager, shipment)
    row, directory = parcel.row, dock(manager, shipment.unit) / shipment.instance
    if manager.database.instance(row.id) or manager.database.named(row.tenant, row.agent, row.key):
        raise OperationError(
            "conflict", f"an earlier {row.name} is still here; erase it, and apply again"
        )
    manager.require_space(f"taking {row.name}", manager.reserve() + row.stored_bytes)

    def prepare() -> list[str]:
        (directory.parent / _LANDED).unlink(missing_ok=True)
        for part in (SNAPSHOTS, PACKS, f"../{BLOBS}"):
            directory.mkdir(parents=True, exist_ok=True)
            (directory / part).mkdir(exist_ok=True)
        files.replace(directory / KEY, shipment.key)
        files.replace(directory / _EXPECTED, msgspec.msgpack.encode(parcel), durable=False)
        blobs = bundles.missing(manager, parcel.bundles)
        lacking = [name for name in blobs if not (directory.parent / BLOBS / name).exists()]
        return lacking + exports.missing_files(parcel, directory)

    return await asyncio.to_thread(prepare)


def expected(manager: InstanceManager, unit: str, instance_id: str) -> Parcel:
    if not exports.ID.fullmatch(instance_id):
        raise OperationError("invalid", "that is no instance's id")
    return _read(dock(manager, unit) / instance_id / _EXPECTED)


def docked_rows(manager: InstanceManager) -> dict[Path, InstanceRow]:
    """By directory, all that is on its way in."""
    rows = {}
    for path in manager.storage.arriving.glob(f"*/*/{_EXPECTED}"):
        with contextlib.suppress(OSError, ValueError):
            rows[path.parent] = _read(path).row
    return rows


async def land(manager: InstanceManager, landing: Landing) -> None:
    """For a move. It is refused if an instance would arrive and not be able to wake."""
    for instance_id in landing.instances:
        parcel = expected(manager, landing.unit, instance_id)
        row, head = parcel.row, await check(manager, landing.unit, parcel)
        why = head and verification.incompatibility(manager, head)
        was_usable = head and head.template and head.template.platform == parcel.platform
        config = manager.release.agents[row.tenant, row.agent].config
        if why and was_usable and config.on_incompatible == "refuse":
            raise OperationError(
                "conflict",
                f"{row.name} could not wake here with its memory: {why}. Give it another host, "
                "or set `on_incompatible: cold_boot`",
            )
        if landing.final:
            undecided = sum(action.state in UNDECIDED for action in parcel.actions)
            await make_ready(
                manager,
                landing.unit,
                parcel,
                head,
                restored=row.sleep is not None and row.sleep == row.restored,
                tenure=next_tenure(row.tenure),
                # The replies that it waits for stay behind, so it must ask again.
                interrupted=row.interrupted or len(row.awaited_calls) > undecided,
            )
    if landing.final:
        await mark_landed(manager, landing.unit, landing.instances)


def next_tenure(earlier: int) -> int:
    """The time, so that it also outranks changes of owner that were never recorded."""
    return max(earlier + 1, int(time.time()))


async def check(manager: InstanceManager, unit: str, parcel: Parcel) -> Manifest | None:
    """Put its template in place, and verify its present."""
    instance = _docked(manager, unit, parcel)
    vault = instance.vault()

    def unpack(scratch: Path) -> Manifest | None:
        bundles.install(manager, parcel.bundles, dock(manager, unit) / BLOBS, scratch)
        for checkpoint in parcel.checkpoints:
            snapshot = checkpoint.info.id
            vault.path(snapshot).mkdir(exist_ok=True)
            pin_markers.write(vault.path(snapshot), checkpoint.info)
            if snapshot in parcel.manifests:
                files.replace(vault.path(snapshot, MANIFEST), parcel.manifests[snapshot])
        files.sync(instance.directory / SNAPSHOTS)
        return verification.verified(manager, instance, vault, parcel.head) if parcel.head else None

    try:
        with manager.storage.borrowed() as scratch:
            return await asyncio.to_thread(unpack, scratch)
    except OperationError:
        # So that the next try copies it anew.
        manager.storage.discard(instance.directory)
        manager.storage.discard(dock(manager, unit) / BLOBS)
        raise


async def make_ready(
    manager: InstanceManager,
    unit: str,
    parcel: Parcel,
    head: Manifest | None,
    *,
    restored: bool,
    **also: object,
) -> None:
    """Its disk and its sleep come from `head`. `also` changes its row."""
    instance = _docked(manager, unit, parcel)
    changes: dict[str, object] = {
        "state": "new",
        "disk": None,
        "sleep": None,
        "sleep_bytes": 0,
        "restored": None,
    }
    if head:
        reason = "restore" if restored else "move"
        changes |= await restore.unpack(manager, instance, head, reason if head.template else None)
        changes["state"] = "asleep" if changes["sleep"] else "stopped"
        changes |= {"since": head.created, "restored": changes["sleep"] if restored else None}
    row = msgspec.structs.replace(instance.row, **(changes | also))
    (instance.directory / LOG_FILE).write_text(parcel.log, errors="replace")
    ready = msgspec.msgpack.encode(msgspec.structs.replace(parcel, row=row, manifests={}, log=""))
    await asyncio.to_thread(files.replace, instance.directory / _READY, ready)


async def mark_landed(manager: InstanceManager, unit: str, ids: Iterable[str]) -> None:
    directory = dock(manager, unit)
    directory.mkdir(parents=True, exist_ok=True)
    await asyncio.to_thread(files.replace, directory / _LANDED, " ".join(ids).encode())
    for parent in (manager.storage.arriving, manager.storage.root):
        await asyncio.to_thread(files.sync, parent)


async def take(manager: InstanceManager, unit: str) -> None:
    """Safe to repeat."""
    registry = manager.registry
    async with manager.reload_lock:
        with registry.pausing_lookups([_agent_of(unit)]):
            if not registry.owns(unit):
                if not (dock(manager, unit) / _LANDED).exists():
                    raise OperationError(
                        "conflict",
                        f"{unit} was given to this host, and its files are gone; they are still "
                        "in `departed` in its last host's storage",
                    )
                registry.hand_over({unit: manager.release.host.host})
                failpoints.reach("move.taken")
            await _admit(manager, unit)
            async with reconciliation.renaming(manager, manager.release):
                pass
        await reconciliation.find_misfits(manager)
    manager.tasks.spawn(shutdown.resume(manager))


async def settle(manager: InstanceManager) -> None:
    """Forget the transfers, once the release itself names the new owners."""
    registry = manager.registry
    async with manager.reload_lock:
        with registry.pausing_lookups(list(map(_agent_of, registry.handovers.owners))):
            await finish(manager)
            registry.handovers.commit({})
            async with reconciliation.renaming(manager, registry.as_applied):
                registry.serve(registry.as_applied)
        await reconciliation.find_misfits(manager)


async def finish(manager: InstanceManager) -> None:
    """At a start, for units that were taken and not yet admitted."""
    for unit, owner in manager.registry.handovers.owners.items():
        if owner == manager.release.host.host:
            await _admit(manager, unit)


async def _admit(manager: InstanceManager, unit: str) -> None:
    directory = dock(manager, unit)
    with contextlib.suppress(FileNotFoundError):
        for instance_id in (directory / _LANDED).read_text().split():
            await _admit_one(manager, directory / instance_id)
    manager.storage.discard(directory)


async def _admit_one(manager: InstanceManager, docked: Path) -> None:
    home = manager.storage.instances / docked.name
    if docked.exists():
        docked.rename(home)
        await asyncio.to_thread(files.sync, home.parent)
        failpoints.reach("move.placed")
    if (home / _READY).exists() and manager.database.instance(home.name) is None:
        parcel = _read(home / _READY)
        row = msgspec.structs.replace(parcel.row, uid=manager.database.new_uid())
        await asyncio.to_thread(store_inventory.adopt, manager, row.id, parcel.footprint)
        await manager.ledger.adopt(row.id, parcel.actions, parcel.restores)
        # If it was here before, something may still refer to the object that says it has left.
        manager.registry.loaded.pop(row.id, None)
        await manager.database.save(row, *parcel.checkpoints)
        manager.registry.load(row).copy_row()
        manager.audit.record(row, "arrive", audit.Entry(f"generation {row.generation}"))
    for name in (_READY, _EXPECTED):
        (home / name).unlink(missing_ok=True)


def _read(path: Path) -> Parcel:
    return msgspec.msgpack.decode(path.read_bytes(), type=Parcel)


def _open(manager: InstanceManager, shipment: Shipment) -> Parcel:
    tenant = shipment.unit.partition("/")[0]
    if tenant not in manager.registry.keyrings:
        raise OperationError("conflict", f"this host is not ready for {shipment.unit}; apply again")
    key = manager.registry.keyrings[tenant].unwrap(shipment.key, shipment.instance, "its key")
    parcel = exports.unseal(shipment.parcel, key, shipment.instance, manager)
    row = parcel.row
    agent = reconciliation.agent_now(manager.release, row)
    if agent is None or not f"{shipment.unit}/".startswith(f"{row.tenant}/{agent.name}/"):
        raise OperationError("conflict", f"{row.name} is not of {shipment.unit}")
    return msgspec.structs.replace(parcel, row=msgspec.structs.replace(row, agent=agent.name))


def _docked(manager: InstanceManager, unit: str, parcel: Parcel) -> Instance:
    row = msgspec.structs.replace(parcel.row, uid=0)
    return Instance(manager.registry, row, dock(manager, unit) / row.id, stored=False)


def _agent_of(unit: str) -> tuple[str, str]:
    tenant, agent, *_ = unit.split("/")
    return tenant, agent
