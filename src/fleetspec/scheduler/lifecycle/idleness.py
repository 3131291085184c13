"""How long a running agent has been idle, with the disk and network work that the host sees."""

import contextlib
import time

from fleetspec.policy import idle
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run


def seconds(instance: Instance, run: Run) -> float:
    now = time.monotonic()
    return now - idle.last_busy(_io(instance, run), _worked_at(run), now)


def seconds_under_pressure(instance: Instance, run: Run) -> float:
    """The same for an early sleep, which must not fall between two steps of a background job."""
    if idle.is_mid_job(_io(instance, run), run.callers.ended_at, time.monotonic()):
        return 0.0
    return seconds(instance, run)


def did_io(instance: Instance, run: Run, within: float) -> bool:
    """Whether disk or network work made the agent busy in the last `within` seconds."""
    now = time.monotonic()
    return idle.last_io(_io(instance, run), _worked_at(run), now) > now - within


def _worked_at(run: Run) -> float:
    """A request can begin and reach its wait between two looks, so its start counts too."""
    return max(run.last_busy, run.callers.began_at)


def _io(instance: Instance, run: Run) -> idle.Io:
    traffic, flows = run.egress.traffic, run.egress.flows()
    in_use = any(flow.used_at >= run.callers.began_at for flow in flows)
    return idle.Io(
        written_at=_written_at(instance),
        transferred_at=traffic.transferred_at,
        touched_at=traffic.touched_at,
        awaits_reply=any(flow.awaits_reply for flow in flows),
        waits_with_connection=in_use and bool(instance.awaited),
    )


def _written_at(instance: Instance) -> float:
    """Firecracker passes each of the guest's writes to the disk's file, which sets its mtime."""
    with contextlib.suppress(FileNotFoundError):
        if instance.row.disk:
            modified = instance.disk.stat().st_mtime
            # The age is negative if the host's clock was set back since.
            if (age := time.time() - modified) >= 0:
                return time.monotonic() - age
    return idle.NEVER
