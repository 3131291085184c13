"""Receives instances. A unit is staged apart from this host's instances, and joins all at once."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fleetspec.contract.actions import UNDECIDED
from fleetspec.contract.host import fingerprint
from fleetspec.contract.manifest import Manifest
from fleetspec.contract.names import split_name
from fleetspec.contract.transit import Landing, Shipment
from fleetspec.policy import compatibility
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import (
    pin_markers,
    reconciliation,
    restore,
    shutdown,
    verification,
)
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.migration.exports import Export
from fleetspec.scheduler.snapshots.layers import LAYERS
from fleetspec.scheduler.snapshots.vault import KEY, MANIFEST, PACKS, SNAPSHOTS
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit

BLOBS = "blobs"

_EXPECTED = "expected"  # a file in an instance's staging directory: its export, as received
_READY = "ready"  # the same export, with the row that the instance will have here
COMPLETE = "landed"  # a file in a unit's staging directory: the ids that are ready


def staging(manager: InstanceManager, unit: str) -> Path:
    return manager.storage.arriving / fingerprint(unit)


def incoming_path(manager: InstanceManager, unit: str, instance_id: str, item: str) -> Path:
    """Return where to store an incoming blob, or an incoming file of an instance."""
    if exports.ID.fullmatch(instance_id) and exports.FILE.fullmatch(item):
        return staging(manager, unit) / instance_id / item
    if item.isalnum():
        return staging(manager, unit) / BLOBS / item
    raise OperationError("invalid", "the item is neither a blob nor a file of an instance")


async def expect(manager: InstanceManager, shipment: Shipment) -> list[str]:
    """Stage an export, and return the files and blobs that must be copied before `land`."""
    if manager.registry.owns(shipment.unit):
        raise OperationError("conflict", f"{shipment.unit} is this host's already; apply again")
    export = open_shipment(manager, shipment)
    row, directory = export.row, staging(manager, shipment.unit) / shipment.instance
    if manager.database.instance(row.id) or manager.database.named(row.tenant, row.agent, row.key):
        message = f"an earlier {row.name} is still here; erase it, and apply again"
        raise OperationError("conflict", message)
    manager.require_space(f"taking {row.name}", manager.reserve() + row.stored_bytes)

    def prepare() -> list[str]:
        (directory.parent / COMPLETE).unlink(missing_ok=True)
        directory.mkdir(parents=True, exist_ok=True)
        for part in (SNAPSHOTS, PACKS, LAYERS, f"../{BLOBS}"):
            (directory / part).mkdir(exist_ok=True)
        files.replace(directory / KEY, shipment.key)
        files.replace(directory / _EXPECTED, msgspec.msgpack.encode(export), durable=False)
        blobs = bundles.missing(manager, export.bundles)
        lacking = [name for name in blobs if not (directory.parent / BLOBS / name).exists()]
        return lacking + exports.missing_files(export, directory)

    return await asyncio.to_thread(prepare)


def expected(manager: InstanceManager, unit: str, instance_id: str) -> Export:
    if not exports.ID.fullmatch(instance_id):
        raise OperationError("invalid", "the instance's id is malformed")
    return _read(staging(manager, unit) / instance_id / _EXPECTED)


def staged_rows(manager: InstanceManager) -> dict[Path, InstanceRow]:
    """Return the rows of all incoming instances, by directory."""
    rows = {}
    for path in manager.storage.arriving.glob(f"*/*/{_EXPECTED}"):
        with contextlib.suppress(OSError, ValueError):
            rows[path.parent] = _read(path).row
    return rows


async def land(manager: InstanceManager, landing: Landing) -> None:
    """Verify the staged instances of a move, and refuse any that could not wake here."""
    for instance_id in landing.instances:
        export = expected(manager, landing.unit, instance_id)
        row, head = export.row, await check(manager, landing.unit, export)
        why = head and verification.incompatibility(manager, head)
        saved = head.template if head else None
        was_usable = saved and not compatibility.incompatibility(saved.platform, export.platform)
        config = manager.release.agents[row.tenant, row.agent].config
        if why and was_usable and config.on_incompatible == "refuse":
            raise OperationError(
                "conflict",
                f"{row.name} could not wake here with its memory: {why}. Give it another host, "
                "or set `on_incompatible: cold_boot`",
            )
        if landing.final:
            undecided = sum(action.state in UNDECIDED for action in export.actions)
            # The replies that it waits for stay behind, so it must ask again.
            interrupted = row.interrupted or len(row.awaited_calls) > undecided
            also = {"tenure": next_epoch(row.tenure), "interrupted": interrupted}
            restored = row.sleep is not None and row.sleep == row.restored
            await make_ready(manager, landing.unit, export, head, restored=restored, **also)
    if landing.final:
        await mark_complete(manager, landing.unit, landing.instances)


def next_epoch(earlier: int) -> int:
    """Return a higher ownership epoch. As a time, it also outranks unrecorded changes of owner."""
    return max(earlier + 1, int(time.time()))


async def check(manager: InstanceManager, unit: str, export: Export) -> Manifest | None:
    """Install an export's templates and manifests, and verify its head checkpoint."""
    instance = staged_instance(manager, unit, export)
    vault = instance.vault()

    def unpack(scratch: Path) -> Manifest | None:
        bundles.install(manager, export.bundles, staging(manager, unit) / BLOBS, scratch)
        write_manifests(instance, export)
        return verification.verified(manager, instance, vault, export.head) if export.head else None

    try:
        with manager.storage.temporary_directory() as scratch:
            return await asyncio.to_thread(unpack, scratch)
    except OperationError:
        # The next attempt must copy the files again.
        manager.storage.discard(instance.directory)
        manager.storage.discard(staging(manager, unit) / BLOBS)
        raise


def write_manifests(instance: Instance, export: Export) -> None:
    """It blocks."""
    vault = instance.vault()
    for checkpoint in export.checkpoints:
        snapshot = checkpoint.info.id
        vault.path(snapshot).mkdir(exist_ok=True)
        pin_markers.write(vault.path(snapshot), checkpoint.info)
        if snapshot in export.manifests:
            files.replace(vault.path(snapshot, MANIFEST), export.manifests[snapshot])
    files.sync(instance.directory / SNAPSHOTS)


async def make_ready(
    manager: InstanceManager,
    unit: str,
    export: Export,
    head: Manifest | None,
    *,
    restored: bool,
    **also: object,
) -> None:
    """Unpack the disk and the memory from `head`, and stage the row with the changes in `also`."""
    instance = staged_instance(manager, unit, export)
    changes: dict[str, object] = {"state": "new", "disk": None, "sleep": None, "sleep_bytes": 0}
    changes |= {"restored": None, "cold": None}
    if head:
        reason = "restore" if restored else "move"
        changes |= await restore.unpack(manager, instance, head, reason if head.template else None)
        changes["state"] = "asleep" if changes["sleep"] else "stopped"
        changes |= {"since": head.created, "restored": changes["sleep"] if restored else None}
    row = msgspec.structs.replace(instance.row, **(changes | also))
    instance.log.path.write_text(export.log, errors="replace")
    ready = msgspec.msgpack.encode(msgspec.structs.replace(export, row=row, manifests={}, log=""))
    await asyncio.to_thread(files.replace, instance.directory / _READY, ready)


async def mark_complete(manager: InstanceManager, unit: str, ids: Iterable[str]) -> None:
    directory = staging(manager, unit)
    directory.mkdir(parents=True, exist_ok=True)
    await asyncio.to_thread(files.replace, directory / COMPLETE, " ".join(ids).encode())
    for parent in (manager.storage.arriving, manager.storage.root):
        await asyncio.to_thread(files.sync, parent)


def is_complete(manager: InstanceManager, unit: str) -> bool:
    return (staging(manager, unit) / COMPLETE).exists()


async def take(manager: InstanceManager, unit: str) -> None:
    """Become the owner of a staged unit, and admit its instances. This is safe to repeat."""
    registry = manager.registry
    async with manager.reload_lock:
        with registry.pausing_lookups([_agent_of(unit)]):
            if not registry.owns(unit):
                if not is_complete(manager, unit):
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
        await reconciliation.follow_release(manager)
    manager.tasks.spawn(shutdown.resume(manager))


async def settle(manager: InstanceManager, failovers: int) -> None:
    """Forget the transfers, once the release itself names the new owners."""
    registry = manager.registry
    async with manager.reload_lock:
        with registry.pausing_lookups(list(map(_agent_of, registry.handovers.owners))):
            await finish(manager)
            if registry.failovers != failovers:
                raise OperationError("conflict", "a failover has just happened; apply again")
            registry.handovers.commit({})
            async with reconciliation.renaming(manager, registry.as_applied):
                registry.serve(registry.as_applied)
        await reconciliation.follow_release(manager)


async def finish(manager: InstanceManager) -> None:
    """Admit the units that this host took before it was interrupted."""
    for unit, owner in manager.registry.handovers.owners.items():
        if owner == manager.release.host.host:
            await _admit(manager, unit)


async def _admit(manager: InstanceManager, unit: str) -> None:
    directory = staging(manager, unit)
    with contextlib.suppress(FileNotFoundError):
        for instance_id in (directory / COMPLETE).read_text().split():
            await _admit_one(manager, directory / instance_id)
    manager.storage.discard(directory)


async def _admit_one(manager: InstanceManager, staged: Path) -> None:
    home = manager.storage.instances / staged.name
    if staged.exists():
        staged.rename(home)
        await asyncio.to_thread(files.sync, home.parent)
        failpoints.reach("move.placed")
    if (home / _READY).exists() and manager.database.instance(home.name) is None:
        await enter(manager, _read(home / _READY))
    for name in (_READY, _EXPECTED):
        (home / name).unlink(missing_ok=True)


async def enter(manager: InstanceManager, export: Export) -> None:
    """Store the rows of an instance whose directory is in place."""
    row = msgspec.structs.replace(export.row, uid=manager.database.new_uid())
    await asyncio.to_thread(store_inventory.adopt, manager, row.id, export.inventory)
    await manager.ledger.adopt(row.id, export.actions, export.restores)
    if export.spent:
        manager.metering.meter.users.carry_over(row.id, export.spent)
    # If it was here before, something may still refer to the object that says it has left.
    manager.registry.loaded.pop(row.id, None)
    await manager.database.save(row, *export.checkpoints)
    manager.registry.load(row).copy_row()
    manager.audit.record(row, "arrive", audit.Entry(f"generation {row.generation}"))


def _read(path: Path) -> Export:
    return msgspec.msgpack.decode(path.read_bytes(), type=Export)


def open_shipment(manager: InstanceManager, shipment: Shipment) -> Export:
    tenant = shipment.unit.partition("/")[0]
    if tenant not in manager.registry.keyrings:
        raise OperationError("conflict", f"this host is not ready for {shipment.unit}; apply again")
    key = manager.registry.keyrings[tenant].unwrap(shipment.key, shipment.instance, "its key")
    export = exports.unseal(shipment.parcel, key, shipment.instance, manager)
    row = export.row
    agent = reconciliation.agent_now(manager.release, row)
    if agent is None or not f"{shipment.unit}/".startswith(f"{row.tenant}/{agent.name}/"):
        raise OperationError("conflict", f"{row.name} does not belong to {shipment.unit}")
    return msgspec.structs.replace(export, row=msgspec.structs.replace(row, agent=agent.name))


def staged_instance(manager: InstanceManager, unit: str, export: Export) -> Instance:
    row = msgspec.structs.replace(export.row, uid=0)
    return Instance(manager.registry, row, staging(manager, unit) / row.id, stored=False)


def _agent_of(unit: str) -> tuple[str, str]:
    return split_name(unit)[:2]
