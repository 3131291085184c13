"""`fleetspec simulate`."""

import enum
import math
import statistics
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from fleetspec.cli import display, exports, queries
from fleetspec.cli.options import AsJson, argument, flag, fleet_option, option
from fleetspec.contract.pauses import DelayBudget, PauseKind
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError

if TYPE_CHECKING:
    from fleetspec.contract.host import SuspendPolicy
    from fleetspec.simulate.forecast import Threshold
    from fleetspec.simulate.replay import Subject
    from fleetspec.simulate.report import Report

_Value = TypeVar("_Value")


class Decimal(enum.StrEnum):
    point = "point"
    comma = "comma"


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
    idle_after: Annotated[str | None, option("TIME", "Such as 30s, auto, or never.")] = None,
    waiting_after: Annotated[str | None, option("TIME", "Such as 5s, auto, or off.")] = None,
    cycle_cost: Annotated[
        str | None,
        option("TIME", "One sleep and one wake. By default, the trace's, or an estimate."),
    ] = None,
    wake_delay: Annotated[str | None, option("TIME", "The wake's part of a cycle.")] = None,
    snapshot_size: Annotated[
        str | None, option("SIZE", "What a sleeper stores. By default, all its memory.")
    ] = None,
    cycle_written: Annotated[
        str | None, option("SIZE", "What a sleep writes. By default, the whole snapshot.")
    ] = None,
    cycle_read: Annotated[str | None, option("SIZE", "What a wake reads, likewise.")] = None,
    bench: Annotated[
        Path | None, option("FILE", "Take cycles and snapshot sizes from `host bench --out`.")
    ] = None,
    tune: Annotated[bool, flag("--tune", "Recommend thresholds.")] = False,
    delay_budget: Annotated[
        str | None,
        option("LIMIT", "For --tune and auto: as 200ms for each call, 1% of busy time, or none."),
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

    Under a policy, each longer pause stays awake for its threshold plus one cycle. Perfect
    foresight sleeps in every pause that exceeds a cycle, and no policy does better. Late samples,
    memory pressure, scheduled wakes, checkpoints and open connections are not simulated.

    A name in the trace that begins with a fleet's TENANT/AGENT gets that agent's size and policy.
    Others get the default size, and the policy that all agents share or else `interactive`.

    A cycle's length comes from --cycle-cost, else from --bench, else from the trace, else from the
    snapshot's size: 350 MiB a second to seal and 890 MiB to unseal, and at least 1 s each. An agent
    that --bench did not measure gets the figures of the one with the most similar memory.

    --tune tries thresholds from 1 s to 24 h, and recommends the cheapest pair within the delay
    budget. That budget is a mean, so a woken caller still waits a whole wake. Tune on a typical
    week. `auto` runs the scheduler's own code, which sees only the pauses that have ended.

    Spreadsheets' files work: any usual separator, decimal commas, UTF-8, UTF-16 or UTF-32, extra
    columns, remarks, and up to 50 lines above the header. Names that differ only in spacing or
    accents' encoding are one agent. A code page, a row of totals or an ambiguous number is refused
    by its line.
    """
    from fleetspec.simulate import benchmarks, forecast, page, replay, tuning
    from fleetspec.simulate import report as reports
    from fleetspec.simulate import trace as traces
    from fleetspec.spec.model.prices import complete, missing_rents
    from fleetspec.spec.model.quantities import parse_delay_budget, parse_size

    exports.require_apart(trace=trace, bench=bench, html=html)
    budget = _parsed("--delay-budget", parse_delay_budget, delay_budget or None)
    given: dict[PauseKind, str | None] = {"idle": idle_after, "waiting": waiting_after}
    thresholds = {
        kind: _parsed(f"--{kind}-after", _threshold, text)
        for kind, text in given.items()
        if text is not None
    }
    assumed = forecast.Assumptions(
        fleet=queries.load_if_any(fleet),
        agent=agent,
        policy=policy,
        thresholds=thresholds,
        delay_budget=(budget,) if delay_budget else None,
        written=_parsed("--cycle-written", parse_size, cycle_written),
        read=_parsed("--cycle-read", parse_size, cycle_read),
        snapshot_size=_parsed("--snapshot-size", parse_size, snapshot_size or None),
        cycle_cost=_parsed("--cycle-cost", _seconds, cycle_cost),
        wake_delay=_parsed("--wake-delay", _seconds, wake_delay),
        bench=benchmarks.read(bench) if bench else None,
    )
    played = traces.read(trace, decimal.value if decimal else None)
    subjects, prices = assumed.subjects(played), assumed.fleet.prices if assumed.fleet else None
    simulator = replay.Simulator(complete(prices))
    report = forecast.forecast(f"What suspending saves on {trace.name}", simulator, subjects)
    policies = list(dict.fromkeys(subject.policy for subject in subjects.values()))
    report.notes += _described(report, policies, subjects.values())
    if cycle_cost is None and assumed.bench:
        report.notes.append(f"That cycle was measured on {assumed.bench.host}.")
    elif cycle_cost is None and (unmeasured := len(subjects.keys() - played.cycles.keys())):
        report.notes.append(
            f"For {counted(unmeasured, 'agent')}, that cycle is estimated from the snapshot's size."
        )
    report.notes += reports.about_prices(prices)
    more: dict[str, object] = {
        "policies": [_plain(each) for each in policies],
        **_mean_cycle(subjects.values()),
        "missing_prices": missing_rents(prices),
        "calls": sum(subject.activity.calls for subject in subjects.values()),
    }
    if tune or delay_budget or html:
        report.frontier = tuning.frontier(simulator, subjects.values())
    if tune or delay_budget:
        limit = budget if delay_budget else forecast.USUAL_BUDGET
        more["recommended"] = _recommend(report, limit, subjects.values())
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
    report: "Report", budget: DelayBudget | None, subjects: "Collection[Subject]"
) -> dict[str, object]:
    from fleetspec.simulate import tuning
    from fleetspec.simulate.report import budget_text, duration, thresholds

    allowed, limit = math.inf, "With no limit on delay"
    if budget:
        allowed = sum(
            budget.for_each_call * one.activity.calls + budget.of_busy_time * one.activity.busy
            for one in subjects
        )
        basis = "of the time spent busy" if budget.of_busy_time else "for each call"
        limit = f"For a delay of at most {budget_text(budget)} {basis} ({duration(allowed)} in all)"
    policy, outcome = tuning.within(report.frontier, allowed)
    report.strategies = {"policy": report.outcome, "recommended": outcome, **report.strategies}
    best = "cheapest policy" if report.priced else "policy with the least time awake"
    report.notes.append(f"{limit}, the {best} is {thresholds(policy)}.")
    seconds = round(allowed, 6) if budget else None
    return {**_plain(policy), "delay_budget_seconds": seconds, **report.figures(outcome)}


def _plain(policy: "SuspendPolicy") -> dict[str, object]:
    auto = {f"{kind}_after": "auto" for kind in policy.auto}
    return {"idle_after": policy.idle_after, "waiting_after": policy.waiting_after, **auto}


def _parsed(name: str, parse: Callable[[str], _Value | None], text: str | None) -> _Value | None:
    try:
        return None if text is None else parse(text.strip())
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _seconds(text: str) -> float:
    from fleetspec.spec.model.quantities import parse_duration

    return 0.0 if text == "0" else parse_duration(text)


def _threshold(text: str) -> "Threshold":
    if text.lower() == "auto":
        return "auto"
    return None if text.lower() in ("never", "off") else _seconds(text)
