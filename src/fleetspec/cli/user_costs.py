"""`fleetspec cost --by user`."""

from typing import TYPE_CHECKING

from fleetspec.cli import display, exports
from fleetspec.contract import control
from fleetspec.contract.metering import HostSpending, HostUse, SpendingQuery

if TYPE_CHECKING:
    from fleetspec.client import Answers, HostClient
    from fleetspec.simulate.coverage import Coverage
    from fleetspec.simulate.report import Report
    from fleetspec.simulate.users import User
    from fleetspec.spec import Fleet

_SECONDS = 600
_COSTS = ("running_cost", "snapshot_cost", "storage_cost", "token_cost", "cost")


def fetch(
    fleet: "Fleet", covered: "Coverage", answers: "Answers[HostUse]", tenant: str | None
) -> list["User"]:
    """Read the same records as the totals. A host that fails is added to `answers.failures`."""
    from fleetspec.client import ask_hosts
    from fleetspec.simulate import users
    from fleetspec.spec.model import prices

    since, until = min(u.since for u in covered.uses), max(u.until for u in covered.uses)
    tenants = (tenant,) if tenant else ()
    query = SpendingQuery(since=since, until=until, tenants=tenants, by_user=True)
    hosts = [fleet.hosts[name] for name in answers.results]
    asked = ask_hosts(hosts, lambda client: client.call(control.SPENDING, query, timeout=_SECONDS))
    counted = {(source.holder, source.use.meter) for source in covered.sources}
    meters = ((host, own) for host, reply in asked.results.items() for own in reply.meters)
    lines = [line for host, own in meters if (host, own.meter) in counted for line in own.lines]
    keys = {user: key for reply in asked.results.values() for user, key in reply.keys.items()}
    answers.failures.update(asked.failures)
    # A user who has moved since the period is on a host that has no records of it.
    if len(hosts) > 1 and (unnamed := tuple({line.user for line in lines} - keys.keys())):

        def name(client: "HostClient") -> HostSpending:
            return client.call(control.SPENDING, SpendingQuery(since=until, until=0, users=unnamed))

        named = ask_hosts(hosts, name)
        keys |= {user: key for reply in named.results.values() for user, key in reply.keys.items()}
        answers.failures.update(named.failures)
    return users.of(lines, keys, fleet.renames, prices.complete(fleet.prices))


def print_csv(found: list["User"]) -> None:
    from fleetspec.simulate.users import FIELDS

    print(exports.as_csv([FIELDS, *(tuple(user.as_row().values()) for user in found)]), end="")


def print_table(found: list["User"], report: "Report") -> None:
    from fleetspec.simulate.report import duration

    def row(user: "User") -> tuple[str, ...]:
        figures, key = user.figures, f"(gone) {user.id}" if user.key is None else user.key
        use = (duration(figures["awake_seconds"] or 0), f"{figures['wakes']:,}")
        costs = (report.money(figures[name] or 0) for name in _COSTS if report.priced)
        return (user.tenant, user.agent, key, *use, f"{figures['tokens']:,}", *costs)

    costs = ("RUNNING", "SNAPSHOTS", "STORAGE", "MODELS", "COST") if report.priced else ()
    heads = ("TENANT", "AGENT", "USER", "AWAKE", "WAKES", "TOKENS", *costs)
    print(display.table(heads, map(row, found)), end="\n\n")
