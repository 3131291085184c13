"""Tries thresholds, to find the cheapest for each amount of delay."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetspec.contract.host import SuspendPolicy
from fleetspec.simulate import activity
from fleetspec.simulate.outcome import Outcome
from fleetspec.simulate.replay import Simulator, Subject

_SECONDS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 45)
_MINUTES = (1, 1.5, 2, 3, 5, 10, 15, 20, 30, 60, 120, 240, 480, 1440)
THRESHOLDS = (None, *(60.0 * m for m in reversed(_MINUTES)), *map(float, reversed(_SECONDS)))


class Choice(NamedTuple):
    policy: SuspendPolicy
    outcome: Outcome


def frontier(simulator: Simulator, subjects: Iterable[Subject]) -> list[Choice]:
    """Return the policies that no other beats in both delay and cost, by increasing delay."""
    alike, tried = _pooled(subjects), []
    for idle, waiting in itertools.product(THRESHOLDS, repeat=2):
        policy = SuspendPolicy(idle_after=idle, waiting_after=waiting)
        outcomes = (simulator.under(policy, one) for one in alike)
        tried.append(Choice(policy, sum(outcomes, Outcome())))
    best, lowest = [], (math.inf, math.inf)
    for choice in sorted(tried, key=lambda one: (one.outcome.delay, _expense(one.outcome))):
        if _expense(choice.outcome) < lowest:
            best.append(choice)
            lowest = _expense(choice.outcome)
    return best


def within(choices: Sequence[Choice], delay: float) -> Choice:
    """Return the cheapest choice within the delay. One exists, as never sleeping adds none."""
    return [choice for choice in choices if choice.outcome.delay <= delay][-1]


def _expense(outcome: Outcome) -> tuple[float, float]:
    return outcome.cost, outcome.awake


def _pooled(subjects: Iterable[Subject]) -> list[Subject]:
    groups = defaultdict(list)
    for subject in subjects:
        stored, moved = (subject.stored, subject.snapshot), (subject.written, subject.read)
        groups[subject.size, subject.cycle, stored, moved].append(subject)
    return [
        dataclasses.replace(
            own[0],
            activity=activity.pooled(one.activity for one in own),
            models=sum((one.models for one in own), Outcome()),
        )
        for own in groups.values()
    ]
