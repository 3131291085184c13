"""The report that `simulate` and `cost` share: one outcome, compared with other strategies."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetspec.contract.host import SuspendPolicy
from fleetspec.contract.pauses import DelayBudget
from fleetspec.contract.prices import Prices
from fleetspec.policy.pricing import GIB, HOUR
from fleetspec.simulate import overheads
from fleetspec.simulate.outcome import Outcome
from fleetspec.simulate.overheads import Overhead
from fleetspec.simulate.replay import EVERY_CALL, Simulator, Subject
from fleetspec.simulate.tuning import Choice
from fleetspec.spec.model import prices as model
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


class Line(NamedTuple):
    """An agent's outcome, or a tenant's."""

    outcome: Outcome
    always_on: Outcome


def summed(lines: Collection[Line]) -> Line:
    return Line(total(line.outcome for line in lines), total(line.always_on for line in lines))


@dataclass
class Report:
    title: str
    prices: Prices | None
    agents: Mapping[str, Line]
    strategies: dict[str, Outcome]  # by the keys of LABELS; the first is the subject
    notes: list[str] = field(default_factory=list)
    frontier: Sequence[Choice] = ()
    overheads: Mapping[str, Overhead] = field(default_factory=dict)

    @property
    def priced(self) -> bool:
        return self.prices is not None

    @property
    def currency(self) -> str | None:
        return self.prices.currency or None if self.prices else None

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
        return (*HEADINGS, *self._costs(self.outcome), "OF ALWAYS ON")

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
        return (
            duration(outcome.awake),
            "-" if ratio is None else f"{ratio:.3f}",
            f"{outcome.wakes:,}",
            duration(outcome.delay),
            *map(self.money, self._costs(outcome).values()),
            "-" if share is None else f"{share:.1%}",
        )

    def figures(
        self, outcome: Outcome, always_on: Outcome | None = None
    ) -> dict[str, float | None]:
        """Return the fields for JSON and CSV. Costs are None without prices."""
        costs = {
            "running_cost": outcome.running_cost,
            "snapshot_cost": outcome.snapshot_cost + outcome.transfer_cost,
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
            "snapshot_written_bytes": round(outcome.written),
            "snapshot_read_bytes": round(outcome.read),
            "tokens": outcome.tokens,
            "token_cost": outcome.token_cost if self.priced else None,
        }
        # Ten digits hide the order in which floats were added.
        return {k: float(f"{v:.10g}") if isinstance(v, float) else v for k, v in figures.items()}

    def as_json(self) -> dict[str, object]:
        strategies = {name: self.figures(outcome) for name, outcome in self.strategies.items()}
        return {**self.figures(self.outcome), "currency": self.currency, "strategies": strategies}

    def _costs(self, outcome: Outcome) -> dict[str, float]:
        """Return the amounts of a row, by their headings."""
        costs = {
            "RUNNING": outcome.running_cost,
            "SNAPSHOTS": outcome.snapshot_cost + outcome.transfer_cost,
            "STORAGE": outcome.storage_cost,
            **({"MODELS": outcome.token_cost} if self.outcome.tokens else {}),
            "COST": outcome.cost,
        }
        return costs if self.priced else {}


def about_prices(given: model.Prices | None) -> list[str]:
    """Return the note that names the currency, or says why no cost is shown."""
    if given is None:
        return ["With `prices` in a fleet, this would also show cost."]
    if names := " and ".join(f"`{name}`" for name in model.missing_rents(given)):
        return [f"No cost is shown, because `prices` lacks {names}. Write 0 for what is free."]
    return [f"Costs are in {given.currency}."] if given.currency else []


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
    keys = {
        "idle_after": "never" if policy.idle_after is None else format_duration(policy.idle_after)
    }
    if policy.waiting_after is not None:
        keys["waiting_after"] = format_duration(policy.waiting_after)
    keys |= {f"{kind}_after": "auto" for kind in policy.auto}
    keys |= {"delay_budget": budget_text(policy.delay_budget)} if policy.auto else {}
    return "{" + ", ".join(f"{key}: {text}" for key, text in keys.items()) + "}"


def budget_text(budget: DelayBudget | None) -> str:
    if budget is None:
        return "none"
    if budget.of_busy_time:
        return f"{budget.of_busy_time * 100:g}%"
    seconds = budget.for_each_call
    return f"{seconds * 1000:g}ms" if seconds < 1 else format_duration(seconds)


def duration(seconds: float) -> str:
    if seconds >= HOUR:
        return f"{seconds / HOUR:,.1f}h"
    return f"{seconds / 60:.1f}m" if seconds >= 120 else f"{seconds:.1f}s"
