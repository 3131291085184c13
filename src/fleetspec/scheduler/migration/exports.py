"""All that another host needs to have an instance, apart from its large files, which it lists."""

import asyncio
import contextlib
import re
from pathlib import Path

import msgspec

from fleetspec.contract.actions import Action
from fleetspec.contract.control import FOR_BACKUP, FOR_MOVE, SnapshotInfo
from fleetspec.contract.host import Record
from fleetspec.contract.manifest import Platform
from fleetspec.policy.timeline import Restore
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import checkpoints, garbage
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles
from fleetspec.scheduler.migration.bundles import Bundle
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.vault import KEY, MANIFEST, PACKS, SNAPSHOTS
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow
from fleetspec.scheduler.system.errors import OperationError

FORMAT = 1
ID = re.compile(r"[0-9a-f]{16}")
FILE = re.compile(
    rf"(({SNAPSHOTS}/{ID.pattern}|{PACKS}|{garbage.ACTIONS})/|tools-)\w[\w.-]*", re.ASCII
)


class Parcel(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    fleet: str
    platform: Platform
    row: InstanceRow
    head: str | None  # the checkpoint that is its present; None if it has never run
    checkpoints: tuple[CheckpointRow, ...] = ()
    manifests: dict[str, bytes] = msgspec.field(default_factory=dict)
    files: tuple[str, ...] = ()  # sealed already, and never changed: by path in its directory
    bundles: dict[str, Bundle] = msgspec.field(default_factory=dict)
    actions: tuple[Action, ...] = ()
    restores: tuple[Restore, ...] = ()
    footprint: bytes = b""
    log: str = ""


async def bring_up_to_date(manager: InstanceManager, instance: LockedInstance, reason: str) -> None:
    """Take a checkpoint of its present. A sleeper is not woken."""
    row, newest = instance.row, _newest(manager, instance.row, reason)
    for_backup = reason == FOR_BACKUP
    # A move must lose nothing, so it trusts no clock.
    if row.state == "new" or row.owes_restore or (for_backup and _is_present(row, newest)):
        return
    saved = await checkpoints.create(manager, instance, reason, salvage=for_backup, whole=True)
    replaced = (FOR_BACKUP, FOR_MOVE) if for_backup else (FOR_MOVE,)
    infos = (each.info for each in manager.database.checkpoints(row.id))
    older = {info.id for info in infos if info.reason in replaced and not info.pinned}
    await checkpoints.prune(manager, instance, older - {saved.id})


async def pack(manager: InstanceManager, instance: Instance, reason: str) -> Parcel:
    row, vault = instance.row, instance.vault()
    saved, head = manager.database.checkpoints(row.id), _newest(manager, row, reason)
    parcel = Parcel(
        fleet=manager.release.host.fleet,
        platform=manager.vmm.platform,
        row=msgspec.structs.replace(
            row, used=instance.used, ledger_since=row.ledger_since or manager.ledger.origin
        ),
        head=head.id if head else None,
        checkpoints=tuple(saved),
        actions=manager.ledger.all_of(row.id),
        restores=tuple(manager.ledger.restores(row.id)),
    )

    def read() -> Parcel:
        manifests = {}
        for checkpoint in saved:
            with contextlib.suppress(FileNotFoundError):  # as damaged there as it is here
                manifests[checkpoint.info.id] = vault.path(
                    checkpoint.info.id, MANIFEST
                ).read_bytes()
        names = {name for checkpoint in saved for name in checkpoint.artifacts}
        for pattern in ("tools-*[!l]", f"{garbage.ACTIONS}/*"):  # not *.partial
            found = instance.directory.glob(pattern)
            names.update(str(path.relative_to(instance.directory)) for path in found)
        return msgspec.structs.replace(
            parcel,
            manifests=manifests,
            files=tuple(sorted(name for name in names if (instance.directory / name).exists())),
            bundles=bundles.describe(manager, row, saved),
            footprint=store_inventory.export(manager, row.id),
            log=instance.read_log() if reason == FOR_MOVE else "",
        )

    return await asyncio.to_thread(read)


def wrapped_key(instance: Instance) -> bytes:
    return (instance.directory / KEY).read_bytes()


def seal(parcel: Parcel, key: bytes) -> bytes:
    return frames.seal_small(msgspec.msgpack.encode(parcel), key)


def unseal(sealed: bytes, key: bytes, instance_id: str, manager: InstanceManager) -> Parcel:
    """Another host wrote it, so no name in it may lead out of its place."""
    try:
        parcel = msgspec.msgpack.decode(frames.unseal_small(sealed, key), type=Parcel)
    except ValueError as error:
        raise OperationError(
            "damaged", f"the parcel of {instance_id} does not open: {error}"
        ) from None
    if parcel.format > FORMAT:
        raise OperationError(
            "conflict", f"{parcel.row.name} is from a later fleetspec; apply with that"
        )
    ids = (instance_id, *parcel.manifests, *(each.info.id for each in parcel.checkpoints))
    owners = {parcel.row.id, *(checkpoint.instance_id for checkpoint in parcel.checkpoints)}
    owners.update(action.instance_id for action in parcel.actions)
    if not (
        (parcel.fleet, owners) == (manager.release.host.fleet, {instance_id})
        and all(map(ID.fullmatch, ids))
        and all(map(FILE.fullmatch, parcel.files))
        and bundles.are_confined(parcel.bundles)
    ):
        raise OperationError(
            "damaged", f"the parcel of {instance_id} is not its own, or is malformed"
        )
    return parcel


def missing_files(parcel: Parcel, directory: Path) -> list[str]:
    return [name for name in parcel.files if not (directory / name).exists()]


def _is_present(row: InstanceRow, saved: SnapshotInfo | None) -> bool:
    if saved is None or row.state == "awake":
        return False
    return saved.generation == row.generation and saved.created >= row.since


def _newest(manager: InstanceManager, row: InstanceRow, reason: str) -> SnapshotInfo | None:
    """A backup needs the stores too. In a move they stay where they are."""
    infos = [checkpoint.info for checkpoint in manager.database.checkpoints(row.id)]
    if row.owes_restore:
        return next((info for info in infos if info.id == row.owes_restore), None)
    if reason == FOR_MOVE:
        return next((info for info in reversed(infos) if info.reason == FOR_MOVE), None)
    return next((info for info in reversed(infos) if not info.leaves_out_stores), None)
