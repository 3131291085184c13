"""Which checkpoints to keep."""

from collections.abc import Iterable
from dataclasses import dataclass

from fleetspec.contract.host import Retention

_DAY = 86400
_EPOCH_TO_MONDAY = 3  # 1970 began on a Thursday


@dataclass(frozen=True)
class Checkpoint:
    id: str
    created: float
    pinned: bool = False


def expired(checkpoints: Iterable[Checkpoint], keep: Retention, now: float) -> set[str]:
    """Days and weeks are UTC, and count only when they have a checkpoint.

    So an agent that slept for a year still has its history. The newest one always stays.
    """
    newest_first = sorted(checkpoints, key=lambda c: (c.created, c.id), reverse=True)
    days: dict[int, str] = {}
    weeks: dict[int, str] = {}
    for checkpoint in newest_first:
        day = int(checkpoint.created // _DAY)
        days.setdefault(day, checkpoint.id)
        weeks.setdefault((day + _EPOCH_TO_MONDAY) // 7, checkpoint.id)
    kept = {*list(days.values())[: keep.daily], *list(weeks.values())[: keep.weekly]}
    return {
        checkpoint.id
        for checkpoint in newest_first[1:]
        if not (
            checkpoint.pinned or checkpoint.id in kept or now - checkpoint.created <= keep.within
        )
    }
