"""The past pauses and cycles from which `auto` chooses thresholds. Instances' rows store them."""

from typing import Literal

from fleetspec.contract.record import Record

PauseKind = Literal["idle", "waiting"]

# The thresholds that `auto` chooses from. They also divide a History's weights, so never edit them.
THRESHOLDS = (1, 2, 3, 5, 8, 12, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1800)
LONGEST_THRESHOLD = float(THRESHOLDS[-1])


class DelayBudget(Record, frozen=True, kw_only=True):
    """The seconds that wakes may add. One of the two is zero."""

    for_each_call: float = 0.0
    of_busy_time: float = 0.0  # a share


class Cycle(Record, frozen=True, kw_only=True):
    """One sleep and one wake: their seconds, and the bytes of snapshot that they move."""

    sleep: float = 1.0
    wake: float = 1.0
    written: float = 0.0
    read: float = 0.0


class History(Record, frozen=True, kw_only=True):
    # The weight of the pauses up to each threshold, and last of the longer ones.
    idle: tuple[float, ...] = ()
    waiting: tuple[float, ...] = ()
    credit: float = 0.0  # the seconds of delay that its budget has left
    cycle: Cycle | None = None  # a moving average
    snapshot: float = 0.0  # the bytes that its last sleep stored
    asleep_in: tuple[PauseKind, float] | None = None  # the pause of its last sleep, and its start
