"""Deletes the blobs that no record in the bucket needs and no host has claimed.

A record lists the blobs that its export needs. A host's claims, under `uses/`, cover the time
before it writes a record, and the records of earlier releases, which list no blobs. A host
writes its claims daily, so those of a host that was removed or lost expire.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Set

from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.records import BLOBS, RECORDS, USES
from fleetspec.scheduler.system.errors import OperationError

_READERS = 16
_RENEWAL_SECONDS = 86400
_CLAIM_SECONDS = 7 * 86400


async def claim(bucket: Bucket, host: str, names: set[str]) -> None:
    """Claims blobs before a record needs them, so that no other host takes them for garbage."""
    listed = await _claims(bucket, records.of_host(USES, host))
    if not names <= listed:
        await _write_claims(bucket, host, listed | names)


class Collector:
    def __init__(self) -> None:
        # For each blob, a record that needed it. Reading these first usually spares the rest.
        self._keepers: dict[str, str] = {}
        self._renewed = -math.inf
        self.claimed: set[str] = set()  # as of the last collection

    def note(self, instance_id: str, blobs: Iterable[str]) -> None:
        self._keepers |= dict.fromkeys(blobs, instance_id)

    async def collect(self, bucket: Bucket, host: str, needed: Set[str]) -> None:
        """Deletes the blobs that no record needs. Those in `needed` stay without a search."""
        own = records.of_host(USES, host)
        claimed = await _claims(bucket, own)
        unclaimed = await bucket.list(BLOBS) - needed - await _claims_of_others(bucket, own)
        doubtful = unclaimed | (claimed - needed)
        unused = await self._unused(bucket, doubtful) if doubtful else set()
        kept = (claimed - unused) | needed
        is_due = time.monotonic() > self._renewed + _RENEWAL_SECONDS
        if kept != claimed or (kept and is_due):
            await _write_claims(bucket, host, kept)
            self._renewed = time.monotonic()
        self.claimed = kept
        if unused:
            # Reading the records took time, in which another host may have claimed a blob.
            for name in (unused & unclaimed) - await _claims_of_others(bucket, own):
                await bucket.delete(f"{BLOBS}/{name}")

    async def _unused(self, bucket: Bucket, blobs: set[str]) -> set[str]:
        unused = set(blobs)

        async def read(ids: Iterable[str]) -> None:
            for instance_id in ids:
                if not unused:
                    return
                needs = await _needs(bucket, instance_id)
                if kept := unused & (blobs if needs is None else needs):
                    unused.difference_update(kept)
                    self.note(instance_id, kept)

        async def read_all(ids: Iterable[str]) -> None:
            remaining = iter(ids)
            await asyncio.gather(*(read(remaining) for _ in range(_READERS)))

        await read_all(sorted({self._keepers[blob] for blob in blobs & self._keepers.keys()}))
        pages = bucket.pages(RECORDS)
        while unused and (page := await anext(pages, None)):
            await read_all(each.name for each in page)
        for blob in unused:
            self._keepers.pop(blob, None)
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
    written = {f"{USES}/{e.name}": e.written async for page in bucket.pages(USES) for e in page}
    now, blobs = written.pop(own, 0), set[str]()  # Only the store's own times are compared.
    for name, at in written.items():
        if at < now - _CLAIM_SECONDS:
            await bucket.delete(name)
        else:
            blobs |= await _claims(bucket, name)
    return blobs


async def _claims(bucket: Bucket, name: str) -> set[str]:
    stored = await bucket.get(name)
    return set(stored.content.decode(errors="replace").split()) if stored else set()


async def _write_claims(bucket: Bucket, host: str, names: Set[str]) -> None:
    await bucket.put(records.of_host(USES, host), " ".join(sorted(names)).encode())
