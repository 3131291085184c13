"""When an agent may sleep."""

from dataclasses import dataclass

import msgspec

from fleetspec.contract.host import SuspendPolicy

# Of one CPU. An event loop's timers stay well under it; real work does not.
BUSY_CPU_SHARE = 0.05


@dataclass(frozen=True)
class Observed:
    open_requests: int
    holds: int
    cpu_share: float
    work: int = 0  # holds that give way to a wait
    waits: int = 0  # calls to the gateway that each account for a request, and for such a hold


def is_busy(observed: Observed | None) -> bool:
    """Not knowing counts as busy."""
    if observed is None:
        return True
    working = max(observed.open_requests, observed.work) > observed.waits
    return working or observed.holds > 0 or observed.cpu_share > BUSY_CPU_SHARE


def excused(policy: SuspendPolicy, waits: int) -> int:
    """How many calls to the gateway may each stand for an open request."""
    return 0 if policy.waiting_after is None else waits


def while_waiting(policy: SuspendPolicy) -> SuspendPolicy:
    """For an agent with a call to the gateway. Without `waiting_after`, a wait is as idleness."""
    if policy.waiting_after is None:
        return policy
    return msgspec.structs.replace(policy, idle_after=policy.waiting_after)


def should_sleep(policy: SuspendPolicy, idle_for: float) -> bool:
    return policy.idle_after is not None and idle_for >= policy.idle_after


def sampling_interval(policy: SuspendPolicy) -> float:
    """How often to look. An agent sleeps at most two of these later than `idle_after`."""
    return 5.0 if policy.idle_after is None else min(5.0, max(0.5, policy.idle_after / 10))


def next_look(policy: SuspendPolicy, idle_for: float) -> float:
    """Each look runs the guest, and hundreds may be awake, so one that is long idle gets few."""
    left = float("inf") if policy.idle_after is None else policy.idle_after - idle_for
    return max(sampling_interval(policy), min(30.0, idle_for, left))
