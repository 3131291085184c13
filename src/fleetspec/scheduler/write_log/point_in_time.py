"""Finds the checkpoint and the entries that bring an instance to how it was at a moment."""

import asyncio
import time
from typing import NamedTuple

from fleetspec.policy import log_history
from fleetspec.scheduler.lifecycle import checkpoints, log_places
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError


class Route(NamedTuple):
    checkpoint: str
    to: int  # the index at which the replay ends
    entries: int


async def find(
    manager: InstanceManager, instance: Instance, moment: float, named: str | None
) -> Route:
    """Start from the checkpoint of that name, or else from the newest that leads there."""
    row, config = instance.row, instance.agent.config
    if config.write_log is None:
        message = f"{row.name} has no `write_log` to replay; name a checkpoint, or use --before"
        raise OperationError("conflict", message)
    if moment > time.time():
        raise OperationError(
            "invalid", "that time has not come yet on the host; give an earlier one"
        )
    saved = manager.database.checkpoints(row.id)
    if named:
        saved = [checkpoints.find(manager, instance, named)]
    elif config.group:
        saved = [each for each in saved if not each.info.leaves_out_stores]
    async with instance.write_log.lock:
        for checkpoint in reversed([each for each in saved if each.info.created <= moment]):
            start = checkpoint.log
            end = await asyncio.to_thread(log_places.index_at, instance, moment, start.last)
            if not log_history.leads_to(start.last, end, row.log_jumps):
                continue  # A restore went back to before it.
            # Trimmed entries have no times, so any of them may be from before the moment.
            whole = max(end, min(start.last + 1, log_places.end(instance)))
            if not log_places.is_kept(instance, start.index, whole):
                message = f"the write log of {row.name} no longer reaches back to that time"
                raise OperationError("conflict", f"{message}; restore a checkpoint instead")
            return Route(
                checkpoint.info.id, end, log_history.count(start.index, end, row.log_jumps)
            )
    message = f"{named or 'no checkpoint'} of {row.name} {'does not lead' if named else 'leads'}"
    raise OperationError("unknown", f"{message} to that time; see `fleetspec snapshot list`")
