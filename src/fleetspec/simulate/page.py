"""A report as one HTML page, which loads nothing and runs no script."""

import math
from dataclasses import dataclass

import jinja2

from fleetspec import resources
from fleetspec.simulate import report as reports
from fleetspec.simulate.outcome import Outcome
from fleetspec.simulate.report import Report

MOST_AGENTS = 2000

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 860, 16, 340
_DELAY_UNITS = {1: "s", 60: "m", 3600: "h", 86400: "d"}


@dataclass(frozen=True)
class _Axes:
    """Delays differ by orders of magnitude and one is zero, so that axis is log(1 + x)."""

    least_delay: float
    most_delay: float
    most_share: float

    def x(self, delay: float) -> float:
        width = math.log1p(self.most_delay / self.least_delay)
        place = math.log1p(delay / self.least_delay) / width
        return round(_LEFT + 14 + place * (_RIGHT - _LEFT - 28), 1)

    def y(self, share: float | None) -> float:
        return round(_BOTTOM - (share or 0.0) / self.most_share * (_BOTTOM - _TOP), 1)

    def delay_ticks(self) -> list[tuple[float, str]]:
        steps = [(1, 1), (10, 1), (1, 60), (10, 60), (1, 3600), (6, 3600)]
        steps += [(10**power, 86400) for power in range(6)]
        return [(self.x(0), "0")] + [
            (self.x(count * unit), f"{count}{_DELAY_UNITS[unit]}")
            for count, unit in steps
            if self.least_delay <= count * unit <= self.most_delay
        ]

    def share_ticks(self) -> list[tuple[float, str]]:
        step = 0.2 * math.ceil(self.most_share / 1.6)
        shares = (step * number for number in range(int(self.most_share / step) + 1))
        return [(self.y(share), f"{share:.0%}") for share in shares]


def render(report: Report) -> str:
    outcomes = [*report.strategies.values(), *(choice.outcome for choice in report.frontier)]
    most_delay = max(10.0, *(outcome.delay for outcome in outcomes))
    most_share = max(1.0, *(report.share(outcome) or 0.0 for outcome in outcomes))
    agents = sorted(report.agents.items(), key=lambda entry: (-entry[1].outcome.awake, entry[0]))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.shipped("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.j2").render(
        report=report,
        axes=_Axes(max(1.0, most_delay / 3000), most_delay, most_share * 1.06),
        frame={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        agents=[(name, line, _bar(line.outcome)) for name, line in agents[:MOST_AGENTS]],
        left_out=len(agents[MOST_AGENTS:]),
        labels=reports.LABELS,
        duration=reports.duration,
        thresholds=reports.thresholds,
    )


def _bar(outcome: Outcome) -> dict[str, float]:
    """Return the percentage of time in each state."""
    parts = {
        "running": outcome.awake - outcome.snapshot_work,
        "snapshots": outcome.snapshot_work,
        "asleep": outcome.asleep,
    }
    return {name: round(100 * part / (sum(parts.values()) or 1), 2) for name, part in parts.items()}
