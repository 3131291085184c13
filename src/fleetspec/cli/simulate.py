"""`fleetspec simulate`."""

import enum
import statistics
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

import typer

from fleetspec.cli import display, exports, queries
from fleetspec.cli.options import AsJson, argument, flag, fleet_option, option
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError

if TYPE_CHECKING:
    from fleetspec.contract.host import SuspendPolicy
    from fleetspec.simulate.replay import Subject
    from fleetspec.simulate.report import Report

_USUAL_BUDGET = "1%"
_Value = TypeVar("_Value")


class Decimal(enum.StrEnum):
    point = "point"
    comma = "comma"


class _Budget(NamedTuple):
    """The delay that wakes may add. One of the two numbers is zero."""

    text: str
    for_each_call: float = 0.0
    of_busy_time: float = 0.0

    def seconds(self, subjects: "Collection[Subject]") -> float:
        return sum(
            self.for_each_call * one.activity.calls + self.of_busy_time * one.activity.busy
            for one in subjects
        )


def register(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    trace: Annotated[Path, argument("TRACE", "CSV of agent,start_s,end_s,state; or -.")],
    fleet: Annotated[
        Path | None,
        fleet_option("For its policies, sizes and prices. By default, the one here, if any."),
    ] = None,
    policy: Annotated[str | None, option("NAME", "A suspend policy, built in or not.")] = None,
    agent: Annotated[str | None, option("TENANT/AGENT", "Take its policy and size.")] = None,
    idle_after: Annotated[str | None, option("TIME", "Such as 30s, or never.")] = None,
    waiting_after: Annotated[str | None, option("TIME", "Such as 5s, or off.")] = None,
    cycle_cost: Annotated[
        str | None,
        option("TIME", "One sleep and one wake. By default, the trace's, or an estimate."),
    ] = None,
    wake_delay: Annotated[str | None, option("TIME", "The wake's part of a cycle.")] = None,
    snapshot_size: Annotated[
        str | None, option("SIZE", "What a sleeper stores. By default, all its memory.")
    ] = None,
    bench: Annotated[
        Path | None, option("FILE", "Take cycles and snapshot sizes from `host bench --out`.")
    ] = None,
    tune: Annotated[bool, flag("--tune", "Recommend thresholds.")] = False,
    delay_budget: Annotated[
        str | None,
        option("LIMIT", "For --tune: a mean for each call, as 200ms, or of busy time, as 1%."),
    ] = None,
    decimal: Annotated[
        Decimal | None, typer.Option(help="The trace's decimal mark, if that is in doubt.")
    ] = None,
    html: exports.HtmlFile = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace of activity through the idle policy, and show what suspending saves.

    Without --policy or --agent, --idle-after is a whole policy, in which waits stay awake.
    --wake-delay defaults to half of --cycle-cost, and --delay-budget to 1%. The page plots the
    2,000 busiest agents, and loads nothing.

    The figures of --bench outrank the trace's, and the other flags outrank both. An agent that was
    not measured gets those of the measured one with the most similar memory.

    Spreadsheets' files work: any usual separator, decimal commas, UTF-8, UTF-16 or UTF-32, extra
    columns, remarks, and up to 50 lines above the header. Names that differ only in spacing or
    accents' encoding are one agent. A code page, a row of totals or an ambiguous number is refused
    by its line.
    """
    from fleetspec.simulate import benchmarks, forecast, page, rents, replay, tuning
    from fleetspec.simulate import trace as traces
    from fleetspec.spec.model.quantities import parse_size

    exports.require_apart(trace=trace, bench=bench, html=html)
    budget = _parsed("--delay-budget", _budget, delay_budget or _USUAL_BUDGET)
    given = {"idle_after": idle_after, "waiting_after": waiting_after}
    assumed = forecast.Assumptions(
        fleet=queries.load_if_any(fleet),
        agent=agent,
        policy=policy,
        thresholds={
            key: _parsed(f"--{key.replace('_', '-')}", _threshold, text)
            for key, text in given.items()
            if text is not None
        },
        snapshot_size=_parsed("--snapshot-size", parse_size, snapshot_size or None),
        cycle_cost=_parsed("--cycle-cost", _seconds, cycle_cost),
        wake_delay=_parsed("--wake-delay", _seconds, wake_delay),
        bench=benchmarks.read(bench) if bench else None,
    )
    played = traces.read(trace, decimal.value if decimal else None)
    subjects, prices = assumed.subjects(played), assumed.fleet.prices if assumed.fleet else None
    simulator = replay.Simulator(rents.of(prices))
    report = forecast.forecast(f"What suspending saves on {trace.name}", simulator, subjects)
    policies = list(dict.fromkeys(subject.policy for subject in subjects.values()))
    report.notes += _described(report, policies, subjects.values())
    if cycle_cost is None and assumed.bench:
        report.notes.append(f"That cycle was measured on {assumed.bench.host}.")
    elif cycle_cost is None and (unmeasured := len(subjects.keys() - played.cycles.keys())):
        report.notes.append(
            f"For {counted(unmeasured, 'agent')}, that cycle is estimated from the snapshot's size."
        )
    if not report.priced:
        report.notes.append(rents.why_unpriced(prices))
    more: dict[str, object] = {
        "policies": [_plain(each) for each in policies],
        **_mean_cycle(subjects.values()),
        "missing_prices": rents.missing(prices),
        "calls": sum(subject.activity.calls for subject in subjects.values()),
    }
    if tune or delay_budget or html:
        report.frontier = tuning.frontier(simulator, subjects.values())
    if budget and (tune or delay_budget):
        more["recommended"] = _recommend(report, budget, subjects.values())
    if html:
        exports.write(html, page.render(report))
    if as_json:
        agents = [
            {"agent": name, **report.figures(*line), **_mean_cycle([subjects[name]])}
            for name, line in report.agents.items()
        ]
        display.print_json({**report.as_json(), **more, "agents": agents})
    else:
        print_strategies(report)


def print_strategies(report: "Report") -> None:
    from fleetspec.simulate.report import LABELS

    rows = ((LABELS[name], *report.cells(outcome)) for name, outcome in report.strategies.items())
    display.print_table(("STRATEGY", *report.headings), rows)
    print("\n" + display.inert("\n".join(report.notes)))


def _described(
    report: "Report", policies: list["SuspendPolicy"], subjects: "Collection[Subject]"
) -> list[str]:
    from fleetspec.simulate.report import cycle_times, duration, thresholds

    calls, outcome = sum(one.activity.calls for one in subjects), report.outcome
    spelled = " or ".join(map(thresholds, policies))
    mean = outcome.delay / (calls or 1)
    return [
        f"{counted(len(subjects), 'agent')} over {duration(outcome.present)} in all, "
        f"under {'the policy' if len(policies) == 1 else 'their own policies:'} {spelled}.",
        f"{cycle_times(subjects)}: on average {mean:.3f}s for each of {counted(calls, 'call')}.",
    ]


def _mean_cycle(subjects: "Collection[Subject]") -> dict[str, float]:
    return {
        "cycle_cost": round(statistics.fmean(one.cycle.cost for one in subjects), 6),
        "wake_delay": round(statistics.fmean(one.cycle.wake for one in subjects), 6),
    }


def _recommend(
    report: "Report", budget: _Budget, subjects: "Collection[Subject]"
) -> dict[str, object]:
    from fleetspec.simulate import tuning
    from fleetspec.simulate.report import duration, thresholds

    allowed = budget.seconds(subjects)
    policy, outcome = tuning.within(report.frontier, allowed)
    report.strategies = {"policy": report.outcome, "recommended": outcome, **report.strategies}
    best = "cheapest policy" if report.priced else "policy with the least time awake"
    report.notes.append(
        f"For a delay of at most {budget.text} ({duration(allowed)} in all), "
        f"the {best} is {thresholds(policy)}."
    )
    return {**_plain(policy), "delay_budget_seconds": round(allowed, 6), **report.figures(outcome)}


def _plain(policy: "SuspendPolicy") -> dict[str, float | None]:
    return {"idle_after": policy.idle_after, "waiting_after": policy.waiting_after}


def _parsed(name: str, parse: Callable[[str], _Value], text: str | None) -> _Value | None:
    try:
        return None if text is None else parse(text.strip())
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _seconds(text: str) -> float:
    from fleetspec.spec.model.quantities import parse_duration

    return 0.0 if text == "0" else parse_duration(text)


def _threshold(text: str) -> float | None:
    return None if text.lower() in ("never", "off") else _seconds(text)


def _budget(text: str) -> _Budget:
    from fleetspec.spec.model.quantities import parse_percentage

    if "%" in text:
        return _Budget(f"{text} of the time spent busy", of_busy_time=parse_percentage(text))
    return _Budget(f"{text} for each call", for_each_call=_seconds(text))
