"""Chooses an instance's `auto` thresholds from its own past pauses.

It takes the threshold that would have cost least over those pauses, with recent ones weighing most.
A delay budget gives the instance credit as it works, and each wake spends some. The less credit is
left, the dearer a wake is taken to be. With too little for one, the longest threshold applies.
"""

import bisect
import itertools
import math
from typing import NamedTuple

from msgspec.structs import replace

from fleetspec.contract.host import SuspendPolicy
from fleetspec.contract.pauses import (
    LONGEST_THRESHOLD,
    THRESHOLDS,
    Cycle,
    DelayBudget,
    History,
    PauseKind,
)
from fleetspec.contract.prices import Prices
from fleetspec.policy import pricing

# A shorter pause, as between streamed tokens, is no call and teaches nothing.
_SHORTEST_PAUSE = 0.5
_LENGTHS = tuple(math.sqrt(a * b) for a, b in itertools.pairwise((_SHORTEST_PAUSE, *THRESHOLDS)))
_FADING = 0.98  # of the weights, at each pause
_CYCLE_WEIGHT = 0.25  # of the latest measurement
# Every length also has this weight, so that a few pauses cannot decide alone.
_PRIOR = 0.2
# With credit for N wakes, a wake costs as much more as this many seconds awake, divided by N.
_LAST_WAKE_SECONDS = 120.0
# It may owe this many wakes, so that an instance that is used once need not earn its first sleep.
_WAKES_AHEAD = 3
# Credit and debt both end at this many wakes, so that the budget holds over any longer stretch.
_MOST_WAKES = 100


class Situation(NamedTuple):
    """Without prices, only time awake counts."""

    prices: Prices | None
    vcpus: int
    memory: int
    snapshot: float  # the bytes that it stores while it sleeps


def threshold(
    history: History, kind: PauseKind, budget: DelayBudget | None, situation: Situation
) -> float:
    cycle = history.cycle or Cycle()
    penalty = _cycle_seconds(cycle, situation)
    if budget and cycle.wake:
        if (wakes_left := history.credit / cycle.wake + _WAKES_AHEAD) < 1:
            return LONGEST_THRESHOLD
        penalty += _LAST_WAKE_SECONDS / wakes_left
    weights = [weight + _PRIOR for weight in _weights(history, kind)]
    awake, longer, best = 0.0, sum(weights), (math.inf, LONGEST_THRESHOLD)
    for seconds, length, weight in zip(THRESHOLDS, _LENGTHS, weights, strict=False):
        awake, longer = awake + weight * length, longer - weight
        if (cost := awake + longer * (seconds + penalty)) < best[0]:
            best = (cost, float(seconds))
    return best[1]


def resolved(policy: SuspendPolicy, history: History, situation: Situation) -> SuspendPolicy:
    """Return the policy with a number for each `auto` threshold."""
    chosen = {
        f"{kind}_after": threshold(history, kind, policy.delay_budget, situation)
        for kind in policy.auto
    }
    return replace(policy, auto=(), **chosen)


def after_work(history: History, seconds: float, budget: DelayBudget | None) -> History:
    return _credited(history, budget.of_busy_time * seconds) if budget else history


def after_pause(
    history: History, kind: PauseKind, seconds: float, budget: DelayBudget | None
) -> History:
    if kind == "waiting":  # Its caller's request is under way meanwhile.
        history = after_work(history, seconds, budget)
    if seconds < _SHORTEST_PAUSE:
        return history
    weights = [weight * _FADING for weight in _weights(history, kind)]
    weights[bisect.bisect_left(THRESHOLDS, seconds)] += 1
    history = replace(history, **{kind: tuple(weights)})
    return _credited(history, budget.for_each_call) if budget else history


def after_delay(history: History, seconds: float) -> History:
    return _credited(history, -seconds)


def after_measuring(history: History, **measured: float) -> History:
    """The keywords are fields of Cycle. The first measurement of each stands alone."""
    cycle, mixed = history.cycle or Cycle(sleep=0, wake=0), {}
    for key, now in measured.items():
        was = getattr(cycle, key) or now
        mixed[key] = was + _CYCLE_WEIGHT * (now - was)
    return replace(history, cycle=replace(cycle, **mixed))


def _weights(history: History, kind: PauseKind) -> tuple[float, ...]:
    return (history.idle if kind == "idle" else history.waiting) or (0.0,) * (len(THRESHOLDS) + 1)


def _credited(history: History, seconds: float) -> History:
    most = _MOST_WAKES * max(1.0, history.cycle.wake if history.cycle else 0)
    return replace(history, credit=max(-most, min(most, history.credit + seconds)))


def _cycle_seconds(cycle: Cycle, situation: Situation) -> float:
    """Return how long a sleep must last to pay for its cycle."""
    seconds, prices = cycle.sleep + cycle.wake, situation.prices
    if prices is None:
        return seconds
    rate = pricing.of_second_awake(prices, situation.vcpus, situation.memory)
    cost = seconds * rate + pricing.of_transfers(prices, cycle.written, cycle.read)
    saving = rate - pricing.of_storage(prices, situation.snapshot)
    return cost / saving if saving > 0 else math.inf
