"""Keeps an instance's place in its write log, through snapshots, restores and forks."""

from __future__ import annotations

import asyncio
import bisect
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fleetspec.contract.write_log import Jump, Mark
from fleetspec.policy import log_history
from fleetspec.scheduler.lifecycle import states
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.snapshots.log_files import Batch
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


def end(instance: Instance) -> int:
    """Return the last index that an entry or a restore has taken."""
    row = instance.row
    return max(instance.write_log.last, row.log_index, *(each.index for each in row.log_jumps[-1:]))


def mark(instance: Instance, reported: int | None = None) -> Mark:
    """Return the place of a snapshot. `reported` is what a frozen guest says that it has."""
    last = end(instance)
    return Mark(
        index=instance.row.log_index if reported is None else min(reported, last), last=last
    )


def is_kept(instance: Instance, after: int, last: int) -> bool:
    """Return whether the log still has the entries that lead from one index to the other."""
    return all(
        map(instance.write_log.has, log_history.between(after, last, instance.row.log_jumps))
    )


def restored(instance: Instance, saved: Mark, to: int) -> states.Changes:
    """Return the changes after which a checkpoint's agent is owed the entries up to `to` alone."""
    last, jumps = end(instance), instance.row.log_jumps
    if to != last:
        jumps = (*jumps, Jump(index=last + 1, to=to, at=time.time()))
    return {"log_index": saved.index, "log_jumps": jumps}


def owed(instance: Instance, after: int, last: int) -> Iterator[Batch]:
    """Yield the entries that lead from one index to the other, or raise at a gap. It blocks."""
    key = instance.vault().key
    for part in log_history.between(after, last, instance.row.log_jumps):
        expected = part.start
        for batch in instance.write_log.read(part.start - 1, key):
            if batch.first > expected or expected == part.stop:
                break
            entries = batch.entries[expected - batch.first : part.stop - batch.first]
            yield replace(batch, first=expected, entries=entries)
            expected += len(entries)
        if expected < part.stop:
            message = f"entry {expected} of its write log is missing; restore a checkpoint"
            raise OperationError("damaged", message)


def index_at(instance: Instance, moment: float, after: int) -> int:
    """Return the log's end as it was at a moment, if that is above `after`. It blocks."""
    jumps = instance.row.log_jumps
    before = bisect.bisect_right(jumps, moment, key=lambda jump: jump.at)
    found = max(after, jumps[before - 1].index if before else 0)
    for batch in instance.write_log.read(found, instance.vault().key):
        if batch.at > moment:
            break
        found = batch.last
    return found


async def inherit(copy: LockedInstance, saved: Mark, batches: list[Batch]) -> None:
    """Give a fork or a drill its checkpoint's place, and the entries that were owed then."""
    jumps, last = [], saved.index
    for batch in batches:
        if batch.first > last + 1:
            jumps.append(Jump(index=batch.first - 1, to=last, at=batch.at))
        last = batch.last
    if last:
        await asyncio.to_thread(copy.write_log.add, batches, copy.vault().key)
        await copy.commit(log_index=saved.index, log_jumps=tuple(jumps))


async def trim(manager: InstanceManager, instance: LockedInstance) -> None:
    """Drop the entries and the restores that are older than every checkpoint."""
    row, log = instance.row, instance.write_log
    if not (log.last or row.log_jumps) or instance.quarantined:
        return
    saved = (checkpoint.log.index for checkpoint in manager.database.checkpoints(row.id))
    oldest = min([row.log_index, *saved])
    async with log.lock:
        if await asyncio.to_thread(log.trim, oldest):
            manager.database.notify(row.id)
    if (jumps := tuple(each for each in row.log_jumps if each.index > oldest)) != row.log_jumps:
        await instance.commit(log_jumps=jumps)
