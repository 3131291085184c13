"""When a scheduled checkpoint is due, and when the default policy has room for one."""

import zlib
from dataclasses import dataclass

from fleetspec.contract.control import State

# The default policy leaves the rest of a tenant's `budget.storage` to its users and actions.
BUDGET_SHARE = 0.8
# It also leaves this many times the host's reserve free, since new instances need the reserve.
RESERVES = 2

_SETTLING_SECONDS = 3600


@dataclass(frozen=True)
class History:
    """The times of one instance that decide its next checkpoint."""

    id: str
    state: State
    created: float
    since: float  # when it entered its state
    checkpointed: float


def is_due(history: History, every: float, now: float, adopted: float | None = None) -> bool:
    """`adopted` is when the agent got the default policy on this host, if it has that policy.

    A whole fleet gets that policy at one upgrade. So only a run after `adopted` counts, and the
    first checkpoints are spread over one period by the instances' ids.
    """
    covered = history.checkpointed
    if adopted is not None:
        share = zlib.crc32(history.id.encode()) / 2**32
        if now < adopted + _SETTLING_SECONDS + share * every:
            return False
        covered = max(covered, adopted)
    has_run = history.state == "awake" or (history.state != "new" and history.since > covered)
    return has_run and now - max(history.checkpointed, history.created) >= every


def shortage(stored: int, budget: int | None, free: int, reserve: int) -> str | None:
    """Say why the default policy has no room for a tenant's checkpoints, if it has none."""
    if budget is not None and stored >= budget * BUDGET_SHARE:
        return f"it has used {BUDGET_SHARE:.0%} of its `budget.storage` here; raise that budget"
    if free < RESERVES * reserve:
        return f"less than {RESERVES} times `storage.reserve` is free; grow the volume"
    return None
