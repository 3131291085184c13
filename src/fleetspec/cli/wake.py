"""`fleetspec agent wake`, for one instance or for all stranded sleepers."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fleetspec.cli import completion, display, host_names, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag, option
from fleetspec.cli.provision import Hosts
from fleetspec.contract import control
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import Answers, HostClient
    from fleetspec.client.stranded import Outcome, Sleeper
    from fleetspec.spec import Fleet

_AT_ONCE = 4
_NAMED_FAILURES = 20


def wake(
    name: Annotated[
        str | None,
        argument(
            "[ID]",
            "An instance: TENANT/AGENT or TENANT/AGENT/KEY. With --stranded, also a whole tenant "
            "or agent, or nothing for all.",
            completion.instances,
        ),
    ] = None,
    cold: Annotated[
        bool, flag("--cold", "Take a checkpoint, then start from the disk alone.")
    ] = False,
    stranded: Annotated[
        bool, flag("--stranded", "With --cold: every sleeper whose memory cannot run on its host.")
    ] = False,
    limit: Hosts = None,
    parallel: Annotated[
        int | None,
        option("N", f"Sleepers that a host starts at once; {_AT_ONCE} by default.", min=1, max=32),
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Only list the stranded sleepers.")] = False,
    yes: Yes = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Wake the agent now, or start it for the first time.

    `--cold --stranded` is for a change of CPU or of kernel series. It lists the sleepers whose
    memory cannot run, asks, and starts those from their disks. Each goes back to sleep before the
    next starts, unless it was awake when its host went down. The command leaves out an instance
    that has started in the meantime, a quarantined one, and the rest of an agent's after three have
    failed in a row. It names those that failed and exits 1. It is safe to interrupt and to repeat.
    """
    queries.require_text(name)
    if stranded and not cold:
        raise UsageError("--stranded gives up memory, so it needs --cold too")
    if stranded:
        loaded, found = _list_stranded(fleet, name, limit)
        listing = {s.info.name: s.why for own in found.results.values() for s in own}
        if dry_run and as_json:
            display.print_json({"stranded": listing})
        elif listing:
            print(_table(found), file=sys.stderr if as_json else sys.stdout, flush=True)
        elif found.results and not as_json:
            print("No sleeper is stranded.")
        if dry_run:
            return queries.end_with(found.failures)
        if listing:
            question = f"Start {counted(len(listing), 'instance')} from the disk, without memory?"
            queries.confirm(question, yes)
        return _cold_start(loaded, found, parallel or _AT_ONCE, as_json)
    if limit or parallel or dry_run:
        raise UsageError("--limit, --parallel and --dry-run go only with --cold --stranded")
    if name is None:
        raise UsageError("give an instance's ID, or --cold --stranded for all that need it")
    request = control.Wake(instance=name, cold=cold)
    return report(queries.ask_owner(fleet, name, control.WAKE, request), as_json)


def report(instance: control.InstanceInfo, as_json: bool) -> None:
    state = {
        "awake": f"awake, in generation {instance.generation}: booted and coherent",
        "asleep": f"asleep, in {display.size(instance.memory_bytes)} of saved memory",
    }.get(instance.state, "not running, and has no memory to save")
    display.print_result(as_json, instance, f"{instance.name} is {state}")


def _list_stranded(
    fleet: Path, under: str | None, limit: list[str] | None
) -> "tuple[Fleet, Answers[list[Sleeper]]]":
    from fleetspec.client import ask_hosts, stranded

    loaded = queries.load(fleet)
    queries.require_known(loaded, under)
    hosts = host_names.limited(loaded, limit)
    return loaded, ask_hosts(hosts, lambda client: stranded.find(client, under, queries.PATIENCE))


def _table(found: "Answers[list[Sleeper]]") -> str:
    rows = ((s.info.name, host, s.why) for host, own in found.results.items() for s in own)
    return display.table(("INSTANCE", "HOST", "WHY"), sorted(rows))


def _cold_start(
    loaded: "Fleet", found: "Answers[list[Sleeper]]", at_once: int, as_json: bool
) -> None:
    from fleetspec.client import ask_hosts, stranded

    total = sum(map(len, found.results.values()))
    ended: dict[Outcome, dict[str, str]] = {"started": {}, "skipped": {}, "failed": {}}

    def note(name: str, outcome: "Outcome", cause: str) -> None:
        ended[outcome][name] = cause
        if not as_json:
            line = f"{sum(map(len, ended.values()))}/{total} {outcome} {name}"
            sys.stdout.write(display.inert(f"{line}: {cause}" if cause else line) + "\n")
            sys.stdout.flush()

    def start(client: "HostClient") -> None:
        own = found.results[client.host.name]
        stranded.cold_start(client, own, note, at_once=at_once, timeout=queries.PATIENCE + 60)

    done = ask_hosts([loaded.hosts[host] for host, own in found.results.items() if own], start)
    if as_json:
        display.print_json({**ended, "started": sorted(ended["started"])})
    problems = [display.inert(f"{name}: {why}") for name, why in ended["failed"].items()]
    if more := len(problems[_NAMED_FAILURES:]):
        problems[_NAMED_FAILURES:] = [f"and {more:,} more"]
    problems += map(str, (found.failures | done.failures).values())
    if problems:
        raise FleetspecError("\n".join([*problems, "Fix that, and run this command again."]))
