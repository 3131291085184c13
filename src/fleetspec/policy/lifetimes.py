"""What may be deleted while several lifetimes apply: only what each of them would delete."""

import math
from collections.abc import Iterable, Sequence

from fleetspec.contract.control import SnapshotInfo
from fleetspec.contract.lifetimes import Lifetime
from fleetspec.policy import retention


def expire_after(lifetimes: Iterable[Lifetime]) -> float:
    """Return how long an instance may stay unused, which is infinite if it never expires."""
    return max(lifetime.expire_after or math.inf for lifetime in lifetimes)


def to_prune(infos: Sequence[SnapshotInfo], lifetimes: Iterable[Lifetime], now: float) -> set[str]:
    return set.intersection(*(retention.to_prune(infos, each.snapshots, now) for each in lifetimes))


def expires_sooner(new: Lifetime, earlier: Iterable[Lifetime]) -> bool:
    return expire_after([new]) < expire_after(earlier)


def may_prune_more(new: Lifetime, earlier: Iterable[Lifetime]) -> bool:
    def keeps_less_than(old: Lifetime) -> bool:
        now, was = new.snapshots.keep, old.snapshots.keep
        if now is None:
            return False
        if was is None or old.snapshots.implicit != new.snapshots.implicit:
            return True
        return now.within < was.within or now.daily < was.daily or now.weekly < was.weekly

    return any(map(keeps_less_than, earlier))
