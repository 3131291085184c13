"""Which checkpoints a snapshot policy prunes."""

from collections.abc import Iterable, Sequence

from fleetspec.contract.control import BY_AGENT, FOR_BACKUP, FOR_MOVE, VM_ALONE, SnapshotInfo
from fleetspec.contract.host import Retention, SnapshotPolicy

_DAY = 86400
_EPOCH_TO_MONDAY = 3  # 1970 began on a Thursday

# A checkpoint with one of these reasons is the only copy of the state that was then replaced.
UNDO_REASONS = ("restart", "before-restore")
UNDO_SECONDS = 14 * _DAY


def to_prune(infos: Iterable[SnapshotInfo], policy: SnapshotPolicy, now: float) -> set[str]:
    """Return the ids that `policy` prunes from the snapshots of one instance.

    The list may come from any scheduler, in any order, and may include the sleep snapshot.
    """
    if policy.keep is None:
        return set()
    governed = [
        info
        for info in sorted(infos, key=lambda info: (info.created, info.id), reverse=True)
        if info.kind == "checkpoint"
        and counts_as_history(info.reason, policy)
        and (info.under_default or not policy.implicit)
    ]
    # An undo checkpoint often holds the very state that the operator wanted to leave, so the
    # other checkpoints also get their days and weeks as if there were no undo checkpoints.
    ordinary = [info for info in governed if info.reason not in UNDO_REASONS]
    quiesced = [info for info in ordinary if info.consistency == "application"]
    kept = _by_calendar(governed, policy.keep) | _by_calendar(ordinary, policy.keep)
    kept.update(info.id for info in (*governed[:1], *ordinary[:1], *quiesced[:1]))
    return {
        info.id
        for info in governed
        if not (info.pinned or info.id in kept)
        and now - info.created > max(policy.keep.within, _least_seconds(info, policy))
    }


def counts_as_history(reason: str, policy: SnapshotPolicy) -> bool:
    """Say whether such a checkpoint falls under `keep`, and puts off the next scheduled one.

    The code that takes the other checkpoints also prunes them.
    """
    if reason == "action":
        return not policy.implicit
    return reason not in (VM_ALONE, FOR_MOVE, FOR_BACKUP)


def _least_seconds(info: SnapshotInfo, policy: SnapshotPolicy) -> float:
    # An operator who wrote no `keep` does not expect a manual checkpoint to go the same day.
    manual = policy.implicit and info.reason in ("asked", BY_AGENT)
    return UNDO_SECONDS if manual or info.reason in UNDO_REASONS else 0


def _by_calendar(newest_first: Sequence[SnapshotInfo], keep: Retention) -> set[str]:
    """Return the newest checkpoint of each kept day and week.

    Days and weeks are UTC, and count only when they have a checkpoint, so an agent that slept
    for a year still has its history.
    """
    days: dict[int, str] = {}
    weeks: dict[int, str] = {}
    for info in newest_first:
        day = int(info.created // _DAY)
        days.setdefault(day, info.id)
        weeks.setdefault((day + _EPOCH_TO_MONDAY) // 7, info.id)
    return {*list(days.values())[: keep.daily], *list(weeks.values())[: keep.weekly]}
