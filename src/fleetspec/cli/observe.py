"""`fleetspec status` and `fleetspec audit`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from fleetspec.cli import diagnosis, display, exports, host_names, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, Limit, flag, option
from fleetspec.cli.provision import Hosts
from fleetspec.contract import control
from fleetspec.contract.releases import SideReport
from fleetspec.contract.risk import TIERS
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.policy import releases

if TYPE_CHECKING:
    from fleetspec.spec import Fleet, Host

_STATES: tuple[control.State, ...] = ("awake", "waking", "asleep", "stopped", "new")
_BUDGETED: dict[str, Callable[[int], str]] = {
    "instances": str,
    "awake": str,
    "memory": display.size,
    "storage": display.size,
}
_SIDE_HEADS = ("AGENT", "SIDE", "SEEN", "FAILED", "REQUESTS", "ERRORS", "CRASHES", "P50", "P95")
_OUTCOMES: dict[str | None, control.Outcome | None] = {None: None, "ok": "ok", "failed": "failed"}


def register(app: typer.Typer) -> None:
    app.command()(status)
    app.command()(audit)


def status(
    limit: Hosts = None,
    bundle: Annotated[
        Path | None, option("FILE", "Instead, write a .tar.gz for a bug report.")
    ] = None,
    agent_output: Annotated[
        bool, flag("--agent-output", "With --bundle: add failing agents' logs, with users' data.")
    ] = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Show each host, and what needs attention. Exits 1 if a host does not answer.

    A bundle has the versions, the resolved spec and the lock. For each host, it has facts about the
    machine, the units, the scheduler's last 3,000 journal entries, the kernel's warnings, the
    status, and 200 instances, with the failing ones among them. Of a hung or crashed guest's
    console, it has only the kernel's complaints and function names. What could not be had is
    printed and listed in `missing.txt`, and the command then exits 1. The beginning of a file is
    cut to keep it within 1 MiB, and all within 32 MiB.

    Every secret that the host or this machine has is masked, if it has four characters or more.
    Ids stand for users' keys. The bundle leaves out agents' output, callers' addresses, the paths
    of calls, all of a URL but its server, and the spec's variables, `env` values, commands'
    arguments and other free text. It keeps the names of hosts, tenants, agents and operators, and
    the hosts' addresses.
    """
    from fleetspec.client import ask_schedulers

    if agent_output and not bundle:
        raise UsageError("--agent-output goes only with --bundle FILE")
    if bundle or limit:
        chosen = host_names.limited(loaded := queries.load(fleet), limit)
        if bundle:
            return _write_bundle(bundle, loaded, chosen, agent_output=agent_output, as_json=as_json)
        answers = ask_schedulers(chosen, lambda client: client.call(control.STATUS))
    else:
        answers = queries.ask_all(fleet, lambda client: client.call(control.STATUS))
    hosts = list(answers.results.values())
    if as_json:
        failed = {host: str(error) for host, error in answers.failures.items()}
        display.print_json({"hosts": hosts, "failed": failed})
    elif hosts:
        notes = [f"PROBLEM  {host.host}: {text}" for host in hosts for text in host.problems]
        notes += [f"warning  {host.host}: {text}" for host in hosts for text in host.warnings]
        states = (state.upper() for state in _STATES)
        heads = ("HOST", "RELEASE", "FIRECRACKER", *states, "FREE", "MEMORY FREE")
        heads += ("BACKUP BEHIND",) * any(host.backup for host in hosts)
        display.print_table(heads, (_row(host)[: len(heads)] for host in hosts))
        if tenants := list(_tenant_rows(hosts)):
            print()
            display.print_table(("TENANT", *(key.upper() for key in _BUDGETED)), tenants)
        if cold := [f"{host.host} {host.cold_instances}" for host in hosts if host.cold_instances]:
            print(f"\nCold instances, which are in the bucket alone: {', '.join(cold)}")
        if sides := releases.merged(side for host in hosts for side in host.canaries):
            print()
            display.print_table(_SIDE_HEADS, map(_side_row, sides))
        diagnosis.print_crashed(hosts)
        if notes or not answers.failures:
            print("\n" + display.inert("\n".join(notes) or "Nothing needs attention."))
    return queries.end_with(answers.failures)


def _write_bundle(
    path: Path, loaded: "Fleet", hosts: "list[Host]", *, agent_output: bool, as_json: bool
) -> None:
    from fleetspec.troubleshooting import bug_report

    report = bug_report.gather(loaded, hosts, agent_output=agent_output)
    exports.write(path, content := report.archive(), private=True)
    summary = {"bundle": str(path), "files": sorted(report.files), "missing": report.gaps}
    size = f"{counted(len(report.files), 'file')}, {display.size(len(content))}"
    advice = "It has agents' output, so read it" if agent_output else "Look through it"
    display.print_result(as_json, summary, f"Wrote {path} ({size}). {advice} before you share it.")
    if report.gaps:
        raise FleetspecError(display.inert("\n  ".join(["The bundle lacks:", *report.gaps])))


def _row(host: control.HostStatus) -> tuple[object, ...]:
    counts = (host.instances.get(state, 0) for state in _STATES)
    release = host.health.digest[:12]
    free = map(display.size, (host.free_bytes, host.available_memory_bytes))
    return (host.host, release, host.firecracker_version, *counts, *free, _behind(host))


def _side_row(side: SideReport) -> tuple[object, ...]:
    errors = f"{side.errors} ({side.errors / side.requests:.1%})" if side.requests else "0"
    bounds = (releases.latency_bound(side, share) for share in (0.5, 0.95))
    latencies = (f"{seconds * 1000:.0f}ms" if seconds else "" for seconds in bounds)
    counts = (side.instances, side.failed_instances, side.requests, errors, side.crashes)
    return (side.agent, side.side, *counts, *latencies)


def _behind(host: control.HostStatus) -> str:
    if host.backup is None:
        return "-"
    return "none yet" if host.backup.behind is None else display.age(host.backup.behind)


def _tenant_rows(hosts: list[control.HostStatus]) -> Iterator[tuple[str, ...]]:
    """Yield each tenant's use of its budget, summed over the hosts that answered."""
    shares = defaultdict(list)
    for host in hosts:
        for share in host.tenants:
            shares[share.name].append(share)
    for name, own in sorted(shares.items()):
        cells = []
        for key, spell in _BUDGETED.items():
            used = spell(sum(getattr(share.usage, key) for share in own))
            limits = [getattr(share.budget, key) for share in own]
            cells.append(used if None in limits else f"{used} of {spell(sum(limits))}")
        yield (name, *cells)


def audit(
    tenant: Annotated[str | None, option("NAME", "Only this tenant.")] = None,
    instance: Annotated[str | None, option("ID", "An instance, or TENANT/AGENT for all.")] = None,
    actor: Annotated[str | None, option("WHO", "USER@MACHINE, operator:NAME or scheduler.")] = None,
    action: Annotated[str | None, option("WHAT", "Such as wake or restore.")] = None,
    outcome: Annotated[str | None, option("ok|failed", "Only this outcome.")] = None,
    tier: Annotated[str | None, option("|".join(TIERS), "Only actions of this risk tier.")] = None,
    since: Annotated[str | None, option("TIME", "A time, or 2h for 2h ago.")] = None,
    until: Annotated[str | None, option("TIME", "By default, now.")] = None,
    limit: Limit = 200,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Search who did what to which instance. No payload is opened.

    A TIME is ISO 8601, in UTC unless it names a zone, or a duration ago.

    Lifecycle actions: `start`, `wake`, `scheduled-wake`, `cold-start`, `restart`, `go-back` (a
    rollback), `sleep`, `displace`, `lose-memory`, `clock`, `exec`, `file`, `quarantine`, `release`,
    `rename`, `erase`.

    Snapshot actions: `checkpoint`, `restore`, `fork`, `drill`, `diff`, `accept`, `verify`, `scrub`
    (damage found), `pin`, `unpin`, `prune`, `rotate-key`, `evict` and `fetch` (to and from the
    cold tier).

    Host actions: `reload`, `bake`, `probe`, `bench`, `try-out`, `reindex`, `depart`, `arrive`,
    `recover`, `fence`, `vouch`, `forget-bucket`, and in a failover `take-over`, `give-up` and
    `rejoin`.

    Gateway actions: `call`, `action`, `announce`.
    """
    queries.require_text(tenant, instance, actor, action)
    if outcome not in _OUTCOMES:
        raise UsageError(f"--outcome: there is no outcome {outcome!r}; write ok or failed")
    wanted = next((name for name in TIERS if name == tier), None)
    if tier != wanted:
        raise UsageError(f"--tier: there is no tier {tier!r}; write one of {', '.join(TIERS)}")
    query = control.AuditQuery(
        tenant=tenant,
        instance=instance,
        actor=actor,
        action=action,
        outcome=_OUTCOMES[outcome],
        tier=wanted,
        since=display.parse_moment(since, "--since") if since else None,
        until=display.parse_moment(until, "--until") if until else None,
        limit=limit + 1,  # the extra one tells whether there are more
    )
    if instance and instance.count("/") > 1:
        # A host that the instance has left knows it only by its id.
        newest = control.AuditQuery(instance=instance, limit=1)
        known = queries.ask_all(fleet, lambda client: client.call(control.AUDIT, newest)).results
        last_events = (event for found in known.values() for event in found)
        latest = max(last_events, key=lambda event: event.at, default=None)
        query = msgspec.structs.replace(query, instance_id=(latest and latest.instance_id) or None)
    answers = queries.ask_all(fleet, lambda client: client.call(control.AUDIT, query))
    events = sorted((e for found in answers.results.values() for e in found), key=lambda e: e.at)
    if len(events) > limit:
        display.warn(f"these are the newest {limit}; raise --limit or narrow the search for more")
    events = events[-limit:]
    if as_json:
        display.print_json(events)
    elif answers.results:
        header = ("TIME", "HOST", "ACTOR", "ACTION", "INSTANCE", "OUTCOME", "DETAIL")
        display.print_table(header, map(_event_row, events))
    queries.end_with(answers.failures)


def _event_row(event: control.AuditEvent) -> tuple[str, ...]:
    detail = f"{event.tier}: {event.detail}" if event.tier else event.detail
    when = display.moment(event.at)
    return (when, event.host, event.actor, event.action, event.instance, event.outcome, detail)
