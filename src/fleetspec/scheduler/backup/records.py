"""Each instance's record in the bucket. Writes are conditional, so one of two rivals fails."""

from collections.abc import Callable

import msgspec

from fleetspec.contract.actions import Action
from fleetspec.contract.host import fingerprint
from fleetspec.contract.record import Record
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError

FORMAT = 1
RECORDS = "records"
BLOBS = "blobs"
USES = "uses"

_TRIES = 8


class Entry(Record, frozen=True, kw_only=True):
    """The part of a record that anyone with access to the bucket can read."""

    format: int = FORMAT
    tenure: int  # the ownership epoch, which rises at each change of owner
    host: str  # a digest of the owner's name
    tenant: str  # a digest of the tenant's name
    key: bytes  # wrapped
    contents: bytes  # sealed
    blobs: frozenset[str] | None = None  # those that its export needs; None if that is unknown


class Contents(Record, frozen=True, kw_only=True):
    row: InstanceRow
    export: str | None = msgspec.field(default=None, name="parcel")  # the object's name
    actions: tuple[Action, ...] = ()  # those replicated since the export was packed
    serial: int = 0  # rises with each export of one owner


class Superseded(OperationError):
    def __init__(self, name: str) -> None:
        super().__init__("conflict", f"the bucket says that another host owns {name}")


def objects_of(instance_id: str) -> str:
    return f"instances/{instance_id}"


def of_host(kind: str, host: str) -> str:
    return f"{kind}/{fingerprint(host)}"


async def read(bucket: Bucket, instance_id: str) -> tuple[Entry, str] | None:
    """Return an instance's record and its version."""
    if (stored := await bucket.get(f"{RECORDS}/{instance_id}")) is None:
        return None
    try:
        entry = msgspec.msgpack.decode(stored.content, type=Entry)
    except ValueError:
        message = f"{RECORDS}/{instance_id} in the bucket is damaged"
        raise OperationError("damaged", message) from None
    if entry.format > FORMAT:
        message = "a later fleetspec wrote to the bucket; apply with that one"
        raise OperationError("conflict", message)
    return entry, stored.version


def contents_of(entry: Entry, key: bytes) -> Contents:
    try:
        return msgspec.msgpack.decode(frames.unseal_small(entry.contents, key), type=Contents)
    except ValueError:
        raise OperationError("damaged", "a record in the bucket does not open") from None


async def change(
    bucket: Bucket,
    host: str,
    row: InstanceRow,
    keys: tuple[bytes, bytes],
    edit: Callable[[Contents], Contents],
    blobs: frozenset[str] | None = None,
) -> Contents:
    """Edit a record, or take it over with a higher ownership epoch.

    `keys` is the instance's key, plain and wrapped. An edit that names a new export passes `blobs`.
    """
    for _ in range(_TRIES):
        entry, version = await read(bucket, row.id) or (None, None)
        if entry and entry.tenure >= row.tenure + (entry.host == fingerprint(host)):
            raise Superseded(row.name)
        contents = edit(contents_of(entry, keys[0]) if entry else Contents(row=row))
        sealed = frames.seal_small(msgspec.msgpack.encode(contents), keys[0])
        listed = entry.blobs if entry else frozenset()
        new = Entry(
            tenure=row.tenure,
            host=fingerprint(host),
            tenant=fingerprint(row.tenant),
            key=keys[1],
            contents=sealed,
            blobs=listed if blobs is None else blobs,
        )
        if await bucket.swap(f"{RECORDS}/{row.id}", msgspec.msgpack.encode(new), version):
            return contents
    raise OperationError("unavailable", f"the record of {row.name} keeps changing; try again")


async def erase(bucket: Bucket, instance_id: str, tenure: int) -> None:
    """Erase a backup. The record goes first, because it holds the bucket's only copy of the key."""
    found = await read(bucket, instance_id)
    if found is None or found[0].tenure <= tenure:
        await bucket.delete(f"{RECORDS}/{instance_id}")
        for name in await bucket.list(objects_of(instance_id)):
            await bucket.delete(f"{objects_of(instance_id)}/{name}")
