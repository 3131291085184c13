"""Deletes the blobs that no record in the bucket needs and no host has claimed.

A record lists the blobs that its export needs. A host's claims, under `uses/`, cover the time
before it writes a record, and the records of earlier releases, which list no blobs.
"""

import asyncio
from collections.abc import Iterable, Set

from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.records import BLOBS, RECORDS, USES
from fleetspec.scheduler.system.errors import OperationError

_READERS = 16


async def claim(bucket: Bucket, host: str, names: set[str]) -> None:
    """Claims blobs before a record needs them, so that no other host takes them for garbage."""
    listed = await _claims(bucket, records.of_host(USES, host))
    if not names <= listed:
        await _write_claims(bucket, host, listed | names)


class Collector:
    def __init__(self) -> None:
        # The records that kept a blob last time. Reading these first usually spares the rest.
        self._keepers: set[str] = set()

    async def collect(self, bucket: Bucket, host: str, needed: Set[str]) -> None:
        """Deletes the blobs that no record needs. Those in `needed` stay without a search."""
        own = records.of_host(USES, host)
        claimed = await _claims(bucket, own)
        unclaimed = await bucket.list(BLOBS) - needed - await _claims_of_others(bucket, own)
        doubtful = unclaimed | (claimed - needed)
        unused = await self._unused(bucket, doubtful) if doubtful else set()
        if (kept := (claimed - unused) | needed) != claimed:
            await _write_claims(bucket, host, kept)
        if unused:
            # Reading the records took time, in which another host may have claimed a blob.
            for name in (unused & unclaimed) - await _claims_of_others(bucket, own):
                await bucket.delete(f"{BLOBS}/{name}")

    async def _unused(self, bucket: Bucket, blobs: set[str]) -> set[str]:
        unused, keepers = set(blobs), set()

        async def read(ids: Iterable[str]) -> None:
            for instance_id in ids:
                if not unused:
                    return
                needs = await _needs(bucket, instance_id)
                if kept := unused & (blobs if needs is None else needs):
                    unused.difference_update(kept)
                    keepers.add(instance_id)

        recorded = await bucket.list(RECORDS)
        for batch in (iter(recorded & self._keepers), iter(recorded - self._keepers)):
            await asyncio.gather(*(read(batch) for _ in range(_READERS)))
        self._keepers = keepers
        return unused


async def _needs(bucket: Bucket, instance_id: str) -> frozenset[str] | None:
    """The blobs of one record, or None if it could need any."""
    try:
        found = await records.read(bucket, instance_id)
    except OperationError as error:
        if error.code == "unavailable":
            raise
        return None
    return found[0].blobs if found else frozenset()


async def _claims_of_others(bucket: Bucket, own: str) -> set[str]:
    names = {f"{USES}/{name}" for name in await bucket.list(USES)} - {own}
    return {blob for name in names for blob in await _claims(bucket, name)}


async def _claims(bucket: Bucket, name: str) -> set[str]:
    stored = await bucket.get(name)
    return set(stored.content.decode(errors="replace").split()) if stored else set()


async def _write_claims(bucket: Bucket, host: str, names: Set[str]) -> None:
    await bucket.put(records.of_host(USES, host), " ".join(sorted(names)).encode())
