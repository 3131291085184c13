"""An export holds all that another host needs of an instance, and lists its large files."""

import asyncio
import contextlib
import re
from pathlib import Path

import msgspec

from fleetspec.contract.actions import Action
from fleetspec.contract.control import FOR_BACKUP, FOR_MOVE, SnapshotInfo
from fleetspec.contract.manifest import Platform
from fleetspec.contract.record import Record
from fleetspec.policy.timeline import Restore
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import checkpoints, garbage
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles
from fleetspec.scheduler.migration.bundles import Bundle
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.layers import LAYERS
from fleetspec.scheduler.snapshots.log_files import LOG
from fleetspec.scheduler.snapshots.vault import KEY, MANIFEST, PACKS, SNAPSHOTS
from fleetspec.scheduler.state.itemization import Spent
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow
from fleetspec.scheduler.system.errors import OperationError

FORMAT = 2  # Format 1 has no layers.
ID = re.compile(r"[0-9a-f]{16}")
FILE = re.compile(
    rf"(({SNAPSHOTS}/{ID.pattern}|{PACKS}|{LAYERS}|{LOG}|{garbage.ACTIONS})/|tools-)\w[\w.-]*",
    re.ASCII,
)


class Export(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    fleet: str
    platform: Platform
    row: InstanceRow
    head: str | None  # the checkpoint of its current state; None if it has never run
    checkpoints: tuple[CheckpointRow, ...] = ()
    manifests: dict[str, bytes] = msgspec.field(default_factory=dict)
    files: tuple[str, ...] = ()  # sealed and immutable, by path in its directory
    bundles: dict[str, Bundle] = msgspec.field(default_factory=dict)
    actions: tuple[Action, ...] = ()
    restores: tuple[Restore, ...] = ()
    inventory: bytes = msgspec.field(default=b"", name="footprint")  # of its stores
    log: str = ""
    log_last: int = 0  # the last entry of its write log that `files` have
    spent: Spent | None = None  # A fork's is in the export of its first ancestor.


async def bring_up_to_date(manager: InstanceManager, instance: LockedInstance, reason: str) -> None:
    """Checkpoint the instance's current state, without waking it."""
    row, newest = instance.row, _newest(manager, instance.row, reason)
    for_backup = reason == FOR_BACKUP
    # A move must lose nothing, so it trusts no clock.
    is_saved = row.owes_restore or row.cold or (for_backup and is_current(row, newest))
    if row.state == "new" or is_saved:
        return
    saved = await checkpoints.create(manager, instance, reason, salvage=for_backup, whole=True)
    replaced = (FOR_BACKUP, FOR_MOVE) if for_backup else (FOR_MOVE,)
    infos = (each.info for each in manager.database.checkpoints(row.id))
    older = {info.id for info in infos if info.reason in replaced and not info.pinned}
    await checkpoints.prune(manager, instance, older - {saved.id})


async def pack(manager: InstanceManager, instance: Instance, reason: str) -> Export:
    row, vault = instance.row, instance.vault()
    saved, head = manager.database.checkpoints(row.id), _newest(manager, row, reason)
    ledger_since = row.ledger_since or manager.ledger.origin
    export = Export(
        fleet=manager.release.host.fleet,
        platform=manager.vmm.platform,
        row=msgspec.structs.replace(row, used=instance.used, ledger_since=ledger_since),
        head=head.id if head else None,
        checkpoints=tuple(saved),
        actions=manager.ledger.all_of(row.id),
        restores=tuple(manager.ledger.restores(row.id)),
        spent=None if row.forked_from else manager.metering.meter.users.spent(row.id),
    )

    def read() -> Export:
        manifests = {}
        for snapshot in (checkpoint.info.id for checkpoint in saved):
            with contextlib.suppress(FileNotFoundError):  # The copy then has the same damage.
                manifests[snapshot] = vault.path(snapshot, MANIFEST).read_bytes()
        names = {name for checkpoint in saved for name in checkpoint.artifacts}
        instance.write_log.merge(vault.key)
        names.update(instance.write_log.names)
        for pattern in ("tools-*[!l]", f"{garbage.ACTIONS}/*"):  # not *.partial
            found = instance.directory.glob(pattern)
            names.update(str(path.relative_to(instance.directory)) for path in found)
        return msgspec.structs.replace(
            export,
            manifests=manifests,
            files=tuple(sorted(name for name in names if (instance.directory / name).exists())),
            bundles=bundles.describe(manager, row, saved),
            inventory=store_inventory.export(manager, row.id),
            log=instance.log.marked() if reason == FOR_MOVE else "",
            log_last=instance.write_log.last,
        )

    async with instance.write_log.lock:
        return await asyncio.to_thread(read)


def wrapped_key(instance: Instance) -> bytes:
    return (instance.directory / KEY).read_bytes()


def seal(export: Export, key: bytes) -> bytes:
    return frames.seal_small(msgspec.msgpack.encode(export), key)


def unseal(sealed: bytes, key: bytes, instance_id: str, manager: InstanceManager) -> Export:
    """Open and validate an export. Another host wrote it, so no path in it may escape."""
    try:
        export = msgspec.msgpack.decode(frames.unseal_small(sealed, key), type=Export)
    except ValueError as error:
        message = f"the export of {instance_id} does not open: {error}"
        raise OperationError("damaged", message) from None
    if export.format > FORMAT:
        message = f"{export.row.name} is from a later fleetspec; apply with that"
        raise OperationError("conflict", message)
    ids = (instance_id, *export.manifests, *(each.info.id for each in export.checkpoints))
    owners = {export.row.id, *(checkpoint.instance_id for checkpoint in export.checkpoints)}
    owners.update(action.instance_id for action in export.actions)
    if not (
        (export.fleet, owners) == (manager.release.host.fleet, {instance_id})
        and all(map(ID.fullmatch, ids))
        and all(map(FILE.fullmatch, export.files))
        and bundles.are_confined(export.bundles)
    ):
        message = f"the export of {instance_id} is malformed or misplaced"
        raise OperationError("damaged", message)
    return export


def missing_files(export: Export, directory: Path) -> list[str]:
    return [name for name in export.files if not (directory / name).exists()]


def is_current(row: InstanceRow, saved: SnapshotInfo | None) -> bool:
    if saved is None or row.state == "awake":
        return False
    return saved.generation == row.generation and saved.created >= row.since


def _newest(manager: InstanceManager, row: InstanceRow, reason: str) -> SnapshotInfo | None:
    """Find the head checkpoint. A backup's must include the stores, which a move leaves alone."""
    infos = [checkpoint.info for checkpoint in manager.database.checkpoints(row.id)]
    if present := row.cold or row.owes_restore:
        return next((info for info in infos if info.id == present), None)
    if reason == FOR_MOVE:
        return next((info for info in reversed(infos) if info.reason == FOR_MOVE), None)
    return next((info for info in reversed(infos) if not info.leaves_out_stores), None)
