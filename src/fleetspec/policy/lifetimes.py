"""What may be deleted while several lifetimes apply: only what each of them would delete."""

import math
from collections.abc import Iterable, Sequence

from fleetspec.contract.control import VM_ALONE, SnapshotInfo
from fleetspec.contract.host import SnapshotPolicy
from fleetspec.contract.lifetimes import Lifetime
from fleetspec.policy import retention

# Of the checkpoints that risk tiers take, and that no written `keep` governs.
ACTION_CHECKPOINTS_KEPT = 50


def expire_after(lifetimes: Iterable[Lifetime]) -> float:
    """Return how long an instance may stay unused, which is infinite if it never expires."""
    return max(lifetime.expire_after or math.inf for lifetime in lifetimes)


def to_prune(infos: Sequence[SnapshotInfo], lifetimes: Iterable[Lifetime], now: float) -> set[str]:
    """Return the ids of the checkpoints to prune, among those of one instance."""
    by_each = (
        retention.to_prune(infos, each.snapshots, now) | surplus_of_actions(infos, each.snapshots)
        for each in lifetimes
    )
    return set.intersection(*by_each)


def expires_sooner(new: Lifetime, earlier: Iterable[Lifetime]) -> bool:
    return expire_after([new]) < expire_after(earlier)


def may_prune_more(new: Lifetime, earlier: Iterable[Lifetime]) -> bool:
    def keeps_less_than(old: Lifetime) -> bool:
        now, was = new.snapshots.keep, old.snapshots.keep
        if now is None:
            return _has_written_keep(old.snapshots)
        if was is None or old.snapshots.implicit != new.snapshots.implicit:
            return True
        return now.within < was.within or now.daily < was.daily or now.weekly < was.weekly

    return any(map(keeps_less_than, earlier))


def _has_written_keep(policy: SnapshotPolicy) -> bool:
    return policy.keep is not None and not policy.implicit


def surplus_of_actions(infos: Iterable[SnapshotInfo], policy: SnapshotPolicy) -> set[str]:
    reasons = (VM_ALONE,) if _has_written_keep(policy) else (VM_ALONE, "action")
    own = (info for info in infos if info.reason in reasons and not info.pinned)
    oldest_first = sorted(own, key=lambda info: info.created)
    return {info.id for info in oldest_first[:-ACTION_CHECKPOINTS_KEPT]}
