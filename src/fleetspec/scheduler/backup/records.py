"""Each instance's record in the bucket. Writes are conditional, so one of two rivals fails."""

from collections.abc import Callable

import msgspec

from fleetspec.contract.actions import Action
from fleetspec.contract.host import fingerprint
from fleetspec.contract.record import Record
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.keys import TenantKey
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError

FORMAT = 1
RECORDS = "records"
BLOBS = "blobs"
USES = "uses"
NAMES = "names"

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
    name: str = ""  # its directory under `names/`, if it has one


class Contents(Record, frozen=True, kw_only=True):
    row: InstanceRow
    export: str | None = msgspec.field(default=None, name="parcel")  # the object's name
    actions: tuple[Action, ...] = ()  # those replicated since the export was packed
    serial: int = 0  # rises with each export of one owner
    log_last: int = 0  # the last entry of its write log that the bucket has
    inventory: bytes = b""  # of its stores, until it has an export


class Superseded(OperationError):
    def __init__(self, name: str) -> None:
        super().__init__("conflict", f"the bucket says that another host owns {name}")


def objects_of(instance_id: str) -> str:
    return f"instances/{instance_id}"


def of_host(kind: str, host: str) -> str:
    return f"{kind}/{fingerprint(host)}"


def name_directory(key: TenantKey, name: str) -> str:
    """An empty object there, named by an id, lets a new owner find an instance without a search."""
    digest = key.sign(b"name\0" + name.encode())
    return f"{NAMES}/{digest[:32]}"


async def read(bucket: Bucket, instance_id: str) -> tuple[Entry, str] | None:
    """Return an instance's record and its version."""
    if (stored := await bucket.get(f"{RECORDS}/{instance_id}")) is None:
        return None
    try:
        entry = msgspec.msgpack.decode(stored.content, type=Entry)
    except ValueError:
        message = f"{RECORDS}/{instance_id} in the bucket is damaged"
        raise OperationError("damaged", message) from None
    require_known_format(entry.format, FORMAT)
    return entry, stored.version


def require_known_format(found: int, newest: int) -> None:
    if found > newest:
        message = "a later fleetspec wrote to the bucket; apply with that one"
        raise OperationError("conflict", message)


def contents_of(entry: Entry, key: bytes) -> Contents:
    try:
        return msgspec.msgpack.decode(frames.unseal_small(entry.contents, key), type=Contents)
    except ValueError:
        raise OperationError("damaged", "a record in the bucket does not open") from None


async def change(
    bucket: Bucket,
    manager: InstanceManager,
    row: InstanceRow,
    keys: tuple[bytes, bytes],
    edit: Callable[[Contents], Contents],
    blobs: frozenset[str] | None = None,
) -> Contents:
    """Edit a record, or take it over with a higher ownership epoch.

    `keys` is the instance's key, plain and wrapped. An edit that names a new export passes `blobs`.
    """
    host, name = manager.release.host.host, ""
    if manager.release.host.failover:
        name = name_directory(manager.registry.keyrings[row.tenant].newest, row.name)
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
            name=name,
        )
        named = entry.name if entry else ""
        if name and name != named:
            await bucket.put(f"{name}/{row.id}", b"")
        if await bucket.swap(f"{RECORDS}/{row.id}", msgspec.msgpack.encode(new), version):
            if named and named != name:
                await bucket.delete(f"{named}/{row.id}")
            return contents
    raise OperationError("unavailable", f"the record of {row.name} keeps changing; try again")


async def erase(bucket: Bucket, instance_id: str, tenure: int) -> None:
    """Erase a backup. The record goes before the files, as it has the bucket's only key to them."""
    found = await read(bucket, instance_id)
    if found is None or found[0].tenure <= tenure:
        if found and found[0].name:
            await bucket.delete(f"{found[0].name}/{instance_id}")
        await bucket.delete(f"{RECORDS}/{instance_id}")
        for name in await bucket.list(objects_of(instance_id)):
            await bucket.delete(f"{objects_of(instance_id)}/{name}")
