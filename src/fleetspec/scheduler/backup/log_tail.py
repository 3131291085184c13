"""The entries of a write log that the bucket has beyond an instance's export.

Each batch is the object `tail/LAST-TENURE`. It counts once the instance's record has its last
index, so a host that has lost the instance acknowledges nothing.
"""

import asyncio
import itertools
import re
from collections.abc import Iterable

import msgspec

from fleetspec.contract.write_log import Jump
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.records import Contents
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.log_files import Batch
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.tasks import for_each

_NAME = re.compile(r"tail/(\d+)-(\d+)")
_AT_ONCE = 8


async def add(
    manager: InstanceManager, bucket: Bucket, instance: Instance, batch: Batch, known: int | None
) -> None:
    """Add a batch, after any earlier ones that only the host has."""
    row, key = instance.row, instance.vault().key
    if known is None:
        found = await records.read(bucket, row.id)
        known = records.contents_of(found[0], key).log_last if found else 0

    async def send(each: Batch) -> None:
        name = f"{records.objects_of(row.id)}/tail/{each.last}-{row.tenure}"
        await bucket.put(name, frames.seal_small(msgspec.msgpack.encode(each), key))

    def edit(contents: Contents) -> Contents:
        instance.refuse_if_gone()
        return msgspec.structs.replace(contents, log_last=batch.last)

    earlier = instance.write_log.read(known, key)
    await for_each(
        itertools.chain(earlier, [batch]), send, 1 if known == batch.previous else _AT_ONCE
    )
    await records.change(bucket, manager, row, (key, exports.wrapped_key(instance)), edit)


def is_beyond(name: str, last: int) -> bool:
    """Return whether an instance's object is a batch with an entry above `last`."""
    named = _NAME.fullmatch(name)
    return named is not None and int(named[1]) > last


async def restore(
    bucket: Bucket, instance: Instance, present: Iterable[str], after: int, last: int
) -> tuple[Jump, ...]:
    """Add the batches up to `last` to a recovered instance's log, and return its row's jumps.

    A restore after the backup is lost with the host, so the entries on both sides of it count.
    """
    found = sorted((int(m[1]), int(m[2]), m[0]) for m in map(_NAME.fullmatch, present) if m)
    names = {end: name for end, _, name in found if after < end <= last}  # the latest owner's
    key, prefix, batches = instance.vault().key, records.objects_of(instance.row.id), {}

    async def read(end: int) -> None:
        stored = await bucket.get(f"{prefix}/{names[end]}")
        try:
            content = frames.unseal_small(stored.content if stored else b"", key)
            batches[end] = msgspec.msgpack.decode(content, type=Batch)
        except ValueError:
            return  # The check below reports it, unless it is not needed.

    await for_each(names, read, _AT_ONCE)
    chain, jumps = list[Batch](), {jump.index: jump for jump in instance.row.log_jumps}
    while last > max(after, instance.row.log_index):
        if (batch := batches.get(last)) is None:
            message = f"entry {last} of its write log is damaged or missing in the bucket"
            raise OperationError("damaged", message)
        for index in range(max(batch.previous, instance.row.log_index) + 1, batch.first):
            jumps.setdefault(index, Jump(index=index, to=index - 1, at=batch.at))
        chain.append(batch)
        last = batch.previous
    await asyncio.to_thread(instance.write_log.add, reversed(chain), key)
    return tuple(jumps[index] for index in sorted(jumps))
