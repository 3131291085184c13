"""Keeps a host's records of cost in the bucket, so that they outlive the host.

A meter is a file of such records: the host's own, or its copy of another host's. Each has a
directory `costs/HOST/METER` in the bucket, with these objects:

- `DAY` has the records of one finished day, and is uploaded once.
- `DAY.TIME` has the records from the start of that day until that time.
- `key` has the key that seals the others, wrapped once by each of the host's tenants.
"""

import asyncio
import functools
import logging
import math
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from fleetspec.contract.host import fingerprint
from fleetspec.contract.metering import KEPT_DAYS
from fleetspec.contract.record import Record
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.state import meter_pieces, meter_queries
from fleetspec.scheduler.state.itemization import DAY
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import PROBE_TENANT

log = logging.getLogger(__name__)

COSTS = "costs"

_FORMAT = 1
_KEY = "key"
_LAST_PIECE = re.compile(r"(\d+)\.(\d+)")  # the day, and the time in milliseconds
_LATE_SECONDS = 3600  # A day counts as finished only this much later, since rows are written late.
_QUIET_SECONDS = 3600  # While nothing is awake only storage is counted, so uploads are this rare.


class _Key(Record, frozen=True, kw_only=True):
    format: int = _FORMAT
    wrapped: dict[str, bytes]  # by the id of a tenant's key
    meter: bytes  # its name, sealed


async def upload(manager: InstanceManager, bucket: Bucket) -> None:
    if not _keyrings(manager):
        return  # Without a tenant, there is no key to seal with.
    meter, now = manager.metering.meter, time.time()
    await manager.metering.write()
    own = manager.metering.meter_name
    await _upload(manager, bucket, own, meter.path, now)
    for name in set(meter.copies()) - {own}:
        path = meter.path_of_copy(name)
        await _upload(manager, bucket, name, path, await meter_queries.copied(path))


async def recover(manager: InstanceManager, bucket: Bucket, lost: str) -> None:
    """Keep a copy of each meter that the host had. `cost` reports any that does not open."""
    prefix = records.of_host(COSTS, lost)
    own = fingerprint(manager.metering.meter_name)
    for digest in {name.partition("/")[0] for name in await bucket.list(prefix)} - {own}:
        directory = f"{prefix}/{digest}"
        try:
            await _recover(manager, bucket, directory)
        except OperationError as error:
            if error.code == "unavailable":
                raise
            log.error("%s's records of cost in %s were not recovered: %s", lost, directory, error)


async def forget_old(bucket: Bucket) -> None:
    """Delete expired pieces of every host, because a lost host cannot delete its own."""
    oldest, names = time.time() // DAY - KEPT_DAYS - 1, await bucket.list(COSTS)
    days = {name: int(m[1]) for name in names if (m := re.search(r"/(\d+)(\.\d+)?$", name))}
    expired = {name for name, day in days.items() if day < oldest}
    emptied = {*map(os.path.dirname, expired)} - {*map(os.path.dirname, days.keys() - expired)}
    for name in (*(f"{directory}/{_KEY}" for directory in emptied), *expired):
        await bucket.delete(f"{COSTS}/{name}")


async def _upload(
    manager: InstanceManager, bucket: Bucket, name: str, source: Path, ended: float
) -> None:
    directory = f"{records.of_host(COSTS, manager.release.host.host)}/{fingerprint(name)}"
    key = await _renew_key(manager, bucket, directory, name)
    present, is_own = await bucket.list(directory), source == manager.metering.meter.path

    async def send(piece_name: str, since: float, until: float = math.inf) -> None:
        with manager.storage.temporary_directory() as scratch:
            piece, sealed = scratch / "piece", scratch / "sealed"
            await asyncio.to_thread(meter_pieces.cut, source, piece, since, until)
            if is_own and until == math.inf:
                await asyncio.to_thread(meter_pieces.mark_as_backup, piece, ended)
            await asyncio.to_thread(_seal, piece, sealed, key)
            await bucket.upload(f"{directory}/{piece_name}", sealed)

    open_day, moment = int((ended - _LATE_SECONDS) // DAY), int(ended * 1000)
    for day in await _days_before(open_day, source):
        if str(day) not in present:
            await send(str(day), day * DAY, (day + 1) * DAY)
    earlier = _last_pieces(present)
    if earlier and earlier[-1][1] == moment:
        return
    if is_own and earlier and 0 < ended - (uploaded := earlier[-1][1] / 1000) < _QUIET_SECONDS:
        query = "SELECT 1 FROM spans WHERE kind = 'awake' AND ended > :since LIMIT 1"
        if not await meter_queries.read(source, query, since=uploaded):
            return
    await send(f"{open_day}.{moment}", open_day * DAY)
    for day, at in earlier:
        await bucket.delete(f"{directory}/{day}.{at}")


async def _recover(manager: InstanceManager, bucket: Bucket, directory: str) -> None:
    stored, present = await _read_key(bucket, directory), await bucket.list(directory)
    opened = stored and _unwrap(manager, stored, directory)
    if not (opened and (last := _last_pieces(present))):
        raise OperationError("damaged", "they are incomplete, or under another tenant's key")
    (name, key), (open_day, at) = opened, last[-1]
    with manager.storage.temporary_directory() as scratch:
        copy, piece, sealed = scratch / "copy", scratch / "piece", scratch / "sealed"

        async def fetch(piece_name: str, target: Path) -> None:
            await bucket.download(f"{directory}/{piece_name}", sealed)
            await asyncio.to_thread(_unseal, sealed, target, key)
            sealed.unlink()

        await fetch(f"{open_day}.{at}", copy)
        await asyncio.to_thread(meter_pieces.begin_copy, copy, time.time())
        for day in await _days_before(open_day, copy):
            await fetch(str(day), piece)
            await asyncio.to_thread(meter_pieces.add, copy, piece)
        await asyncio.to_thread(meter_pieces.finish_copy, copy)
        await manager.metering.meter.keep_copy(name, copy)


async def _renew_key(manager: InstanceManager, bucket: Bucket, directory: str, name: str) -> bytes:
    """Return a directory's key, once each tenant's newest key wraps it, and no other does."""
    stored = await _read_key(bucket, directory)
    if opened := stored and _unwrap(manager, stored, directory):
        key = opened[1]
    else:
        stored, key = None, os.urandom(32)
        for unreadable in await bucket.list(directory):
            await bucket.delete(f"{directory}/{unreadable}")
    newest = {ring.newest.id: ring.newest for ring in _keyrings(manager)}
    if not stored or stored.wrapped.keys() != newest.keys():
        wrapped = {key_id: each.wrap(key, directory) for key_id, each in newest.items()}
        renewed = _Key(wrapped=wrapped, meter=frames.seal_small(name.encode(), key))
        await bucket.put(f"{directory}/{_KEY}", msgspec.msgpack.encode(renewed))
    return key


async def _read_key(bucket: Bucket, directory: str) -> _Key | None:
    found = await bucket.get(f"{directory}/{_KEY}")
    try:
        stored = msgspec.msgpack.decode(found.content if found else b"", type=_Key)
    except ValueError:
        return None
    records.require_known_format(stored.format, _FORMAT)
    return stored


def _unwrap(manager: InstanceManager, stored: _Key, directory: str) -> tuple[str, bytes] | None:
    """Return the meter's name and the key, if a key of one of this host's tenants opens them."""
    for keyring in _keyrings(manager):
        for key_id in keyring.by_id.keys() & stored.wrapped.keys():
            try:
                key = keyring.unwrap(stored.wrapped[key_id], directory, directory)
                return frames.unseal_small(stored.meter, key).decode(), key
            except (OperationError, ValueError):
                log.error("%s/%s in the bucket is damaged", directory, _KEY)
    return None


def _keyrings(manager: InstanceManager) -> list[Keyring]:
    """The probe's keyring is left out, because no other scheduler has it."""
    return [ring for name, ring in manager.registry.keyrings.items() if name != PROBE_TENANT]


async def _days_before(open_day: int, meter: Path) -> range:
    ((began,),) = await meter_queries.read(meter, "SELECT began FROM meter")
    return range(int(max(began, meter_queries.ago(KEPT_DAYS)) // DAY), open_day)


def _last_pieces(names: Collection[str]) -> list[tuple[int, int]]:
    """There are several if a round ended before it had deleted the earlier ones."""
    return sorted((int(m[1]), int(m[2])) for m in map(_LAST_PIECE.fullmatch, names) if m)


def _seal(piece: Path, sealed: Path, key: bytes) -> None:
    with piece.open("rb") as file:
        frames.seal(sealed, key, iter(functools.partial(file.read, files.CHUNK), b""))


def _unseal(sealed: Path, piece: Path, key: bytes) -> None:
    with piece.open("wb") as file:
        file.writelines(frames.unseal(sealed, key))
