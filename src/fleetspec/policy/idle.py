"""When an agent may sleep."""

from dataclasses import dataclass

import msgspec

from fleetspec.contract.host import SuspendPolicy

# A share of one CPU. An event loop's timers stay well under it, and real work does not.
BUSY_CPU_SHARE = 0.05
# How long weak signs of work, which an idle connection pool also gives, keep an agent awake.
CONNECTION_GRACE_SECONDS = 15 * 60
NEVER = float("-inf")

# Traffic this soon after a request is taken for that request's own.
_TRAILING_SECONDS = 1.0
_JOB_STEP_SECONDS = 30.0


@dataclass(frozen=True)
class Observed:
    open_requests: int
    holds: int
    cpu_share: float
    work: int = 0  # holds that give way to a wait
    waits: int = 0  # calls to the gateway that each account for a request, and for such a hold


@dataclass(frozen=True)
class Io:
    """What the host sees of an agent's disk and egress. All times are on one clock."""

    written_at: float = NEVER
    transferred_at: float = NEVER  # traffic that is more than a keep-alive probe
    touched_at: float = NEVER  # any traffic, lookup or attempt to connect
    awaits_reply: bool = False
    # It waits on the gateway, and a connection that its latest request used is still open.
    waits_with_connection: bool = False


def is_busy(observed: Observed | None) -> bool:
    """An agent that could not be observed counts as busy."""
    if observed is None:
        return True
    working = max(observed.open_requests, observed.work) > observed.waits
    return working or observed.holds > 0 or observed.cpu_share > BUSY_CPU_SHARE


def last_io(io: Io, worked_at: float, now: float) -> float:
    """Return when I/O last counted as busy. `worked_at` is the last time other work did.

    Writes and transfers always count. The weaker signs count only for a while after real work.
    """
    certain = max(io.written_at, io.transferred_at)
    possible = now if io.awaits_reply or io.waits_with_connection else io.touched_at
    return max(certain, min(possible, max(certain, worked_at) + CONNECTION_GRACE_SECONDS))


def last_busy(io: Io, worked_at: float, now: float) -> float:
    return max(worked_at, last_io(io, worked_at, now))


def is_mid_job(io: Io, request_ended_at: float, now: float) -> bool:
    """Return whether the agent recently transferred data after its last request had ended."""
    return io.transferred_at > max(request_ended_at + _TRAILING_SECONDS, now - _JOB_STEP_SECONDS)


def excused(policy: SuspendPolicy, waits: int) -> int:
    """Return how many open requests are explained by waiting on the gateway."""
    return 0 if policy.waiting_after is None else waits


def while_waiting(policy: SuspendPolicy) -> SuspendPolicy:
    """Return the policy during a gateway call. Without `waiting_after`, waiting counts as idle."""
    if policy.waiting_after is None:
        return policy
    return msgspec.structs.replace(policy, idle_after=policy.waiting_after)


def should_sleep(policy: SuspendPolicy, idle_for: float) -> bool:
    return policy.idle_after is not None and idle_for >= policy.idle_after


def sampling_interval(policy: SuspendPolicy) -> float:
    """Return the sampling interval. An agent sleeps at most two intervals after `idle_after`."""
    return 5.0 if policy.idle_after is None else min(5.0, max(0.5, policy.idle_after / 10))


def next_look(policy: SuspendPolicy, idle_for: float) -> float:
    """Return the time to the next sample. Sampling runs the guest, so long-idle agents get less."""
    left = float("inf") if policy.idle_after is None else policy.idle_after - idle_for
    return max(sampling_interval(policy), min(30.0, idle_for, left))
