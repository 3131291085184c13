"""The report that `simulate` and `cost` share: one outcome, compared with other strategies."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetspec.contract.host import SuspendPolicy
from fleetspec.simulate import overheads
from fleetspec.simulate.outcome import GIB, HOUR, Outcome
from fleetspec.simulate.overheads import Overhead
from fleetspec.simulate.replay import EVERY_CALL, Simulator, Subject
from fleetspec.simulate.tuning import Choice
from fleetspec.spec.model.quantities import format_duration

LABELS = {
    "policy": "the policy",
    "recorded": "as recorded",
    "recommended": "recommended",
    "always_on": "always on",
    "every_call": "sleep after every call",
    "foresight": "perfect foresight",
}
HEADINGS = ("AWAKE", "AWAKE RATIO", "WAKES", "DELAY")
COST_HEADINGS = ("RUNNING", "SNAPSHOTS", "STORAGE", "COST")


class Line(NamedTuple):
    """An agent's outcome, or a tenant's."""

    outcome: Outcome
    always_on: Outcome


def summed(lines: Collection[Line]) -> Line:
    return Line(total(line.outcome for line in lines), total(line.always_on for line in lines))


@dataclass
class Report:
    title: str
    priced: bool
    agents: Mapping[str, Line]
    strategies: dict[str, Outcome]  # by the keys of LABELS; the first is the subject
    notes: list[str] = field(default_factory=list)
    frontier: Sequence[Choice] = ()
    overheads: Mapping[str, Overhead] = field(default_factory=dict)

    def add_overheads(self, found: Mapping[str, Overhead]) -> None:
        """Add the overheads to every strategy. Call this after all strategies have been added."""
        self.overheads, costs = found, total(each.costs for each in found.values())
        self.strategies = {name: outcome + costs for name, outcome in self.strategies.items()}
        self.frontier = [Choice(policy, outcome + costs) for policy, outcome in self.frontier]

    def tenants(self) -> list[tuple[str, Line, dict[str, Line]]]:
        """Return each tenant's name, its total, and the lines of its agents."""
        tenants: dict[str, dict[str, Line]] = {}
        for name, line in self.agents.items():
            tenant, _, agent = name.partition("/")
            tenants.setdefault(tenant, {})[agent] = line
        return [(name, summed(own.values()), own) for name, own in tenants.items()]

    def overhead_table(self) -> list[tuple[str, ...]]:
        """Return the headings, followed by the rows."""
        rows = [("OVERHEAD", "AWAKE", "MEAN SIZE", "COST")]
        for name, (outcome, mean_bytes) in self.overheads.items():
            awake = duration(outcome.awake) if outcome.awake else "-"
            size = f"{mean_bytes / GIB:,.2f}GiB" if mean_bytes else "-"
            rows.append((overheads.LABELS[name], awake, size, self.money(outcome.cost)))
        return [row if self.priced else row[:-1] for row in rows]

    @property
    def outcome(self) -> Outcome:
        return next(iter(self.strategies.values()))

    @property
    def headings(self) -> tuple[str, ...]:
        return (*HEADINGS, *(COST_HEADINGS if self.priced else ()), "OF ALWAYS ON")

    def share(self, outcome: Outcome, always_on: Outcome | None = None) -> float | None:
        """Return the cost as a share of never sleeping. Without prices, compare time awake."""
        whole = always_on or self.strategies["always_on"]
        if self.priced:
            return outcome.cost / whole.cost if whole.cost else None
        return outcome.awake / whole.awake if whole.awake else None

    def money(self, amount: float) -> str:
        """Format an amount. All amounts get the same decimals, enough for a small total."""
        whole = self.strategies["always_on"].cost or 1.0
        return f"{amount:,.{min(8, max(2, 4 - math.floor(math.log10(whole))))}f}"

    def cells(self, outcome: Outcome, always_on: Outcome | None = None) -> tuple[str, ...]:
        ratio, share = outcome.awake_ratio, self.share(outcome, always_on)
        costs = (outcome.running_cost, outcome.snapshot_cost, outcome.storage_cost, outcome.cost)
        return (
            duration(outcome.awake),
            "-" if ratio is None else f"{ratio:.3f}",
            f"{outcome.wakes:,}",
            duration(outcome.delay),
            *(map(self.money, costs) if self.priced else ()),
            "-" if share is None else f"{share:.1%}",
        )

    def figures(
        self, outcome: Outcome, always_on: Outcome | None = None
    ) -> dict[str, float | None]:
        """Return the fields for JSON and CSV. Costs are None without prices."""
        costs = {
            "running_cost": outcome.running_cost,
            "snapshot_cost": outcome.snapshot_cost,
            "storage_cost": outcome.storage_cost,
            "cost": outcome.cost,
            "always_on_cost": (always_on or self.strategies["always_on"]).cost,
        }
        figures = {
            "awake_ratio": outcome.awake_ratio,
            "always_on_seconds": outcome.present,
            "awake_seconds": outcome.awake,
            "asleep_seconds": outcome.asleep,
            "snapshot_seconds": outcome.snapshot_work,
            "wakes": outcome.wakes,
            "delay_seconds": outcome.delay,
            **(costs if self.priced else dict.fromkeys(costs)),
        }
        # Ten digits hide the order in which floats were added.
        return {k: float(f"{v:.10g}") if isinstance(v, float) else v for k, v in figures.items()}

    def as_json(self) -> dict[str, object]:
        strategies = {name: self.figures(outcome) for name, outcome in self.strategies.items()}
        return {**self.figures(self.outcome), "strategies": strategies}


def alternatives(simulator: Simulator, subjects: Sequence[Subject]) -> dict[str, Outcome]:
    return {
        "every_call": total(simulator.under(EVERY_CALL, one) for one in subjects),
        "foresight": total(map(simulator.with_foresight, subjects)),
    }


def total(outcomes: Iterable[Outcome]) -> Outcome:
    return sum(outcomes, Outcome())


def cycle_times(subjects: Collection[Subject]) -> str:
    """Describe the cycle times, as a range if the agents differ. The caller ends the sentence."""

    def spread(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{round(v, 2):g}s" for v in (min(values), max(values))))

    cost, wake = spread([s.cycle.cost for s in subjects]), spread([s.cycle.wake for s in subjects])
    return f"A sleep and a wake take {cost}, of which callers wait {wake}"


def thresholds(policy: SuspendPolicy) -> str:
    """Format the policy as it is written in a spec."""
    idle = "never" if policy.idle_after is None else format_duration(policy.idle_after)
    if policy.waiting_after is None:
        return f"{{idle_after: {idle}}}"
    return f"{{idle_after: {idle}, waiting_after: {format_duration(policy.waiting_after)}}}"


def duration(seconds: float) -> str:
    if seconds >= HOUR:
        return f"{seconds / HOUR:,.1f}h"
    return f"{seconds / 60:.1f}m" if seconds >= 120 else f"{seconds:.1f}s"
