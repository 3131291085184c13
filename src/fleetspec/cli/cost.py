"""`fleetspec cost`."""

import dataclasses
import enum
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli import display, exports, queries, user_costs
from fleetspec.cli.options import HERE, AsJson, FleetPath, flag, option
from fleetspec.cli.simulate import print_strategies
from fleetspec.contract import control
from fleetspec.contract.metering import ACTIVITY_DAYS, ActivityQuery, ActivitySpan, HostUse, Period
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError

if TYPE_CHECKING:
    from fleetspec.client import Answers, HostClient
    from fleetspec.simulate.coverage import Coverage
    from fleetspec.simulate.ownership import Owning
    from fleetspec.simulate.report import Report
    from fleetspec.spec import Fleet

MOST_SPANS = 1_500_000


class By(enum.StrEnum):
    agent = "agent"
    user = "user"


def register(app: typer.Typer) -> None:
    app.command()(cost)


def cost(
    since: Annotated[str, option("TIME", "A time, or 7d for 7d ago.")] = "30d",
    until: Annotated[str | None, option("TIME", "By default, now.")] = None,
    tenant: Annotated[str | None, option("NAME", "Only this tenant.")] = None,
    by: Annotated[By, typer.Option(help="What a row is for.")] = By.agent,
    as_csv: Annotated[bool, flag("--csv", "Print the rows as CSV.")] = False,
    trace: Annotated[
        Path | None, option("FILE", "Also write the activity, for `simulate`.")
    ] = None,
    html: exports.HtmlFile = None,
    path: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Show what each tenant, agent or user cost, from what the hosts recorded.

    --tenant leaves out the storage that tenants share. JSON and CSV give times in seconds. CSV also
    has a row for each overhead, and its notes go to standard error.

    With --by user, a row is an instance with its forks, and the dearest come first. The rows add up
    to the agents' costs, without the overheads. An erased user is shown by its instance's id.
    """
    from fleetspec.simulate import coverage, overheads, ownership, page, recorded, tuning
    from fleetspec.simulate import report as reports
    from fleetspec.simulate import trace as traces
    from fleetspec.spec.model import prices

    if as_csv and as_json:
        raise UsageError("--csv and --json both print the report; choose one")
    exports.require_apart(fleet=path, trace=trace, html=html)
    period, fleet = _period(since, until), queries.load(path)
    answers = queries.ask_living(fleet, lambda client: client.call(control.USE, period))
    if not answers.results:
        return queries.end_with(answers.failures)
    covered = coverage.of(fleet, answers.results, answers.failures)
    uses = [use for host in covered.uses for use in host.agents]
    _require_tenant(tenant, {*fleet.tenants, *(use.tenant for use in uses)})
    obstacle = _why_no_activity(covered.uses)
    if obstacle and trace:
        raise UsageError(f"--trace: {obstacle}")
    compare = not obstacle and bool(trace or html or not (as_csv or by == By.user))
    spans = _activity(fleet, covered, answers) if compare else []
    users = user_costs.fetch(fleet, covered, answers, tenant) if by == By.user else None
    records = recorded.Records(
        fleet,
        (use for use in uses if tenant in (None, use.tenant)),
        (span for span in spans if tenant in (None, span.tenant)),
    )
    report = records.report(f"What {tenant or fleet.name} cost")
    covered = coverage.of(fleet, answers.results, answers.failures)  # More may have failed.
    report.notes += _covered(covered)
    if compare:
        simulator, subjects = records.simulator(), records.subjects()
        report.strategies |= reports.alternatives(simulator, subjects)
        report.frontier = tuning.frontier(simulator, subjects) if html else ()
        if subjects:
            cycles = reports.cycle_times(subjects)
            report.notes.append(f"Other strategies replay that activity. {cycles}.")
    elif obstacle:
        report.notes.append(f"No other strategy is replayed: {obstacle}.")
    extra = overheads.of(covered.uses, tenant, report.prices)
    # The bucket costs the same whether the hosts are owned or rented.
    on_hosts = (each.costs for name, each in extra.items() if name != "bucket")
    used = sum(on_hosts, report.outcome)
    report.add_overheads(extra)
    owned = None if tenant or covered.retired else ownership.compare(fleet, answers.results, used)
    if tenant:
        report.notes.append("Templates, images and the bucket are shared, so they are left out.")
    report.notes += reports.about_prices(fleet.prices)
    if unpriced := records.unpriced_models():
        names = ", ".join(unpriced)
        report.notes.append(f"Not whole: `prices.models` has no price for the tokens of {names}.")
    if report.priced and covered.retired and not tenant:
        report.notes.append("Owning is not compared, because a retired host's price is unknown.")
    report.notes += _verdict(owned, report.money)

    if trace:
        exports.write(trace, exports.as_csv(traces.lines(records.trace())))
    if html:
        exports.write(html, page.render(report))
    if as_json:
        missing = {
            "missing_prices": prices.missing_rents(fleet.prices),
            "unpriced_models": unpriced,
        }
        rows_of_users = {} if users is None else {"users": [user.as_row() for user in users]}
        display.print_json(_json(report, covered, answers, owned) | missing | rows_of_users)
    elif as_csv and users is not None:
        user_costs.print_csv(users)
        display.warn(*report.notes)
    elif as_csv:
        heads = ("tenant", "agent", *report.figures(report.outcome))
        rows = [tuple(row.values()) for row in _agents(report)]
        for name, each in extra.items():
            figures = report.figures(each.outcome, each.outcome)
            rows.append(("", f"({overheads.LABELS[name]})", *figures.values()))
        print(exports.as_csv([heads, *rows]), end="")
        display.warn(*report.notes)
    else:
        if users is None:
            print(display.table(("TENANT", "AGENT", *report.headings), _table(report)), end="\n\n")
        else:
            user_costs.print_table(users, report)
        headings, *lines = report.overhead_table()
        print(display.table(headings, lines), end="\n\n")
        print_strategies(report)
    return queries.end_with(answers.failures)


def _period(since: str, until: str | None) -> Period:
    period = Period(
        since=display.parse_moment(since, "--since"),
        until=display.parse_moment(until, "--until") if until else None,
    )
    if period.since >= min(time.time(), period.until or time.time()):
        raise UsageError("--since: it is not before the period's end; choose an earlier time")
    return period


def _require_tenant(tenant: str | None, known: set[str]) -> None:
    from fleetspec.spec.problems import shown, suggest

    if tenant is not None and tenant not in known:
        raise UsageError(f"--tenant: there is no tenant {shown(tenant)}; {suggest(tenant, known)}")


def _why_no_activity(hosts: Collection[HostUse]) -> str | None:
    if not all(host.activity_is_whole for host in hosts):
        return f"hosts keep activity for {ACTIVITY_DAYS} days; choose a later --since"
    if (spans := sum(host.activity_spans for host in hosts)) > MOST_SPANS:
        return f"{spans:,} spans of activity are more than {MOST_SPANS:,}; choose a shorter period"
    return None


def _activity(
    fleet: "Fleet", covered: "Coverage", answers: "Answers[HostUse]"
) -> list[ActivitySpan]:
    """Fetch the spans of activity. A host that fails is added to `answers.failures`."""
    from fleetspec.client import ask_hosts

    active = [source for source in covered.sources if source.use.activity_spans]

    def fetch(client: "HostClient") -> list[ActivitySpan]:
        uses = (use for holder, use in active if holder == client.host.name)
        return [span for use in uses for span in _spans(client, use)]

    holders = dict.fromkeys(source.holder for source in active)
    fetched = ask_hosts([fleet.hosts[name] for name in holders], fetch)
    answers.failures.update(fetched.failures)
    return [span for spans in fetched.results.values() for span in spans]


def _spans(client: "HostClient", use: HostUse) -> Iterator[ActivitySpan]:
    """Yield the spans of activity in the period that `use` covers."""
    after: int | None = 0
    copy = use.meter if use.copied else ""
    while after is not None:
        query = ActivityQuery(since=use.since, until=use.until, after=after, copy=copy)
        page = client.call(control.ACTIVITY, query)
        yield from page.spans
        after = page.next


def _bounds(hosts: Collection[HostUse]) -> tuple[str, str]:
    since, until = min(host.since for host in hosts), max(host.until for host in hosts)
    return display.moment(since), display.moment(until)


def _covered(covered: "Coverage") -> Iterator[str]:
    since, until = _bounds(covered.uses)
    yield f"From {since} to {until}, on {counted(len(covered.uses), 'host')}."
    for use in covered.retired:
        fate = "lost" if use.recovered else "drained"
        yield f"The {fate} host {use.host} is counted until {display.moment(use.until)}."
    yield from (f"Not whole: {gap}." for gap in covered.gaps)


def _verdict(owned: "Owning | None", money: Callable[[float], str]) -> list[str]:
    if owned is None:
        return []
    used = f"The hosts' utilisation was {owned.utilisation:.1%}."
    if owned.owning_cost is None:
        return [
            f"{used} At that, owning beats renting if a host costs under "
            f"{owned.break_even_host_month:,.2f} a month. Set `prices.host_month` to compare."
        ]
    return [
        f"{used} Owning them beats renting above {owned.break_even_utilisation:.1%}: it cost "
        f"{money(owned.owning_cost)}, and renting would have cost {money(owned.renting_cost)}."
    ]


def _agents(report: "Report") -> Iterator[dict[str, object]]:
    for name, line in report.agents.items():
        tenant, _, agent = name.partition("/")
        yield {"tenant": tenant, "agent": agent, **report.figures(*line)}


def _table(report: "Report") -> Iterator[tuple[str, ...]]:
    for tenant, total, own in report.tenants():
        for agent, line in (("(all)", total), *own.items()):
            yield (tenant, agent, *report.cells(*line))


def _json(
    report: "Report", covered: "Coverage", answers: "Answers[HostUse]", owned: "Owning | None"
) -> dict[str, object]:
    return {
        **dict(zip(("since", "until"), _bounds(covered.uses), strict=True)),
        **report.as_json(),
        "owning": dataclasses.asdict(owned) if owned else None,
        "tenants": [
            {"tenant": name, **report.figures(*line)} for name, line, _ in report.tenants()
        ],
        "agents": list(_agents(report)),
        "overheads": {
            name: {
                "awake_seconds": each.outcome.awake,
                "mean_bytes": round(each.mean_bytes),
                "cost": each.outcome.cost if report.priced else None,
            }
            for name, each in report.overheads.items()
        },
        "retired": [use.host for use in covered.retired],
        "gaps": covered.gaps,
        "failed": {host: str(error) for host, error in answers.failures.items()},
    }
