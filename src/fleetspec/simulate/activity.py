"""An agent's spans, reduced to what an idle policy acts on: its work and its pauses."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fleetspec.simulate.trace import Span

State = Literal["working", "waiting", "idle"]


class Pauses:
    """Sorted pause lengths with running sums, so that a threshold is tried without a scan."""

    def __init__(self, lengths: Iterable[float]) -> None:
        self.lengths = sorted(lengths)
        self._sums = [0.0, *itertools.accumulate(self.lengths)]

    def __len__(self) -> int:
        return len(self.lengths)

    def total(self, start: int = 0, stop: int = -1) -> float:
        return self._sums[stop] - self._sums[start]


@dataclass(frozen=True)
class Activity:
    working: float
    idle: Pauses
    waits: Pauses
    dormant: float = 0.0  # of instances that were never used, and so never woke
    course: Sequence[tuple[State, float]] = ()  # of one agent: each state and its length, in order

    @functools.cached_property
    def present(self) -> float:
        return self.busy + self.idle.total() + self.dormant

    @property
    def busy(self) -> float:
        return self.working + self.waits.total()

    @property
    def calls(self) -> int:
        """The number of calls. Each ends a pause, and might find the agent asleep."""
        return len(self.idle) + len(self.waits)


def of(spans: Iterable[Span]) -> Activity:
    lengths: dict[str, list[float]] = {"working": [], "waiting": [], "idle": []}
    course = [(state, end - start) for start, end, state in _stretches(spans)]
    for state, length in course:
        lengths[state].append(length)
    idle, waits = Pauses(lengths["idle"]), Pauses(lengths["waiting"])
    return Activity(sum(lengths["working"]), idle, waits, course=course)


def pooled(parts: Iterable[Activity]) -> Activity:
    parts = list(parts)
    return Activity(
        sum(part.working for part in parts),
        Pauses(length for part in parts for length in part.idle.lengths),
        Pauses(length for part in parts for length in part.waits.lengths),
        sum(part.dormant for part in parts),
    )


def without_overlap(spans: Iterable[Span]) -> list[Span]:
    """Return the same activity as sorted spans that do not overlap."""
    spans = list(spans)
    flat: list[Span] = []
    for start, end, state in _stretches(spans):
        if state == "working" and flat and flat[-1][1:] == (start, state):
            flat[-1] = flat[-1]._replace(end=end)
        elif state != "idle":
            flat.append(Span(start, end, state))
    # A request too quick to have a length still ends a pause.
    return sorted({*flat, *(span for span in spans if span.start == span.end)})


def _stretches(spans: Iterable[Span]) -> Iterator[tuple[float, float, State]]:
    """Work overrides a wait. Any span's edge ends a pause, since the agent runs at that moment."""
    edges = sorted(
        edge for start, end, state in spans for edge in ((start, 1, state), (end, -1, state))
    )
    open_spans = {"working": 0, "waiting": 0}
    for (at, step, state), (following, _, _) in itertools.pairwise(edges):
        open_spans[state] += step
        if following == at:
            continue
        if open_spans["working"]:
            yield at, following, "working"
        else:
            yield at, following, "waiting" if open_spans["waiting"] else "idle"
