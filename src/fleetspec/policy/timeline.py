"""Which moments of an instance's past its restores have undone."""

from collections.abc import Sequence
from typing import NamedTuple


class Restore(NamedTuple):
    at: float
    to: float  # when its checkpoint was taken


def is_undone(moment: float, restores: Sequence[Restore]) -> bool:
    """`restores` is oldest first. Undoing a restore brings back what that had undone."""
    cursor = float("inf")
    for restore in reversed(restores):
        if restore.at <= cursor:
            if moment > restore.at:
                return False
            if moment > restore.to:
                return True
            cursor = restore.to
    return False
