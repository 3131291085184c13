"""`fleetspec agent`, the commands that act on instances."""

import sys
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

import typer

from fleetspec.cli import diagnosis, display, queries, wake, workspace
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag, option
from fleetspec.cli.queries import InstanceName
from fleetspec.contract import control
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import Scheduler

commands = typer.Typer(help="Talk to instances, and put them to sleep.", no_args_is_help=True)


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="agent")


@commands.command("list")
def list_(
    under: Annotated[str | None, argument("[TENANT[/AGENT]]", "Only these instances.")] = None,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """List every instance and its state."""
    answers = queries.ask_all(fleet, lambda client: client.call(control.INSTANCES))
    found = (instance for listed in answers.results.values() for instance in listed)
    instances = sorted((i for i in found if not under or i.is_under(under)), key=lambda i: i.name)
    if as_json:
        display.print_json(instances)
    elif answers.results:
        header = ("INSTANCE", "HOST", "STATE", "GENERATION", "PID", "SAVED", "SINCE", "NOTE")
        display.print_table(header, map(_row, instances))
    queries.end_with(answers.failures)


def _row(instance: control.InstanceInfo) -> tuple[object, ...]:
    notes = (
        "quarantined" if instance.quarantined else None,
        "canary" if instance.canary else None,
        "waits on a service or a person" if instance.waiting else None,
        "its pins differ from the spec's" if instance.pins_differ else None,
        instance.problem,
        instance.notice,
        "restarts at its next wake" if instance.restart_pending else None,
        f"fork of {instance.forked_from}" if instance.forked_from else None,
    )
    return (
        instance.name,
        instance.host,
        instance.state,
        instance.generation,
        instance.pid or "",
        display.size(instance.memory_bytes) if instance.memory_bytes else "",
        display.moment(instance.since) if instance.since else "",
        "; ".join(filter(None, notes)),
    )


@commands.command()
def call(
    name: InstanceName,
    path: Annotated[str, argument("[PATH]", "The path and query, such as /notes?all=1.")] = "/",
    data: Annotated[str | None, option("TEXT", "The body. Implies POST.", "--data", "-d")] = None,
    method: Annotated[str | None, option("METHOD", "GET by default.", "--method", "-X")] = None,
    header: Annotated[
        list[str] | None, option("'NAME: VALUE'", "A header. Repeatable.", "--header", "-H")
    ] = None,
    fleet: FleetPath = HERE,
) -> None:
    """Send a request, waking the agent if need be, and print the reply's body.

    It exits 1 for a status of 400 or more.
    """
    headers = {}
    for line in header or ():
        key, colon, value = line.partition(":")
        if not colon:
            raise UsageError("--header has no colon; write it as 'Name: value'")
        headers[key.strip()] = value.strip()
    body = None if data is None else data.encode(errors="surrogateescape")
    verb = (method or ("GET" if body is None else "POST")).upper()

    def send(client: "Scheduler") -> int:
        target = path if path.startswith("/") else f"/{path}"
        reply = client.request(name, verb, target, headers, body, timeout=queries.PATIENCE)
        if notice := reply.headers.get(control.NOTICE_HEADER):
            display.warn(f"{name}: {unquote(notice)}")
        last = b"\n"
        for last in reply.chunks():
            display.write_output(last)
        if sys.stdout.isatty() and not last.endswith(b"\n"):
            print()
        return reply.status

    if (status := queries.with_owner(fleet, name, send)) >= 400:
        raise FleetspecError(f"{name} answered with status {status}")


commands.command("exec")(workspace.exec_)
commands.command()(workspace.shell)
commands.command()(workspace.cp)
commands.command()(workspace.port_forward)
commands.command()(diagnosis.show)
commands.command()(diagnosis.logs)


@commands.command()
def sleep(name: InstanceName, fleet: FleetPath = HERE, as_json: AsJson = False) -> None:
    """Snapshot the agent now, and end its process.

    It is refused if a request is still open after 10 s.
    """
    target = control.Target(instance=name)
    wake.report(queries.ask_owner(fleet, name, control.SLEEP, target), as_json)


commands.command()(wake.wake)


@commands.command()
def fork(
    name: InstanceName,
    count: Annotated[int, option("N", "How many copies.", min=1, max=control.MAX_FORKS)] = 1,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Copy an instance with its memory and disk, and print the new ids."""
    forks = queries.ask_owner(fleet, name, control.FORK, control.Fork(instance=name, count=count))
    display.print_result(as_json, forks, *(copy.name for copy in forks))


@commands.command()
def erase(
    name: InstanceName, yes: Yes = False, fleet: FleetPath = HERE, as_json: AsJson = False
) -> None:
    """Delete an instance's memory, disk, checkpoints, forks and key, for good.

    A declared instance is then `new` again.
    """
    from fleetspec.client import erasure, owners

    owners.split_name(name)
    queries.confirm(f"Erase {name!r} with its checkpoints and forks, for good?", yes)
    loaded = queries.reach(fleet)
    queries.warn_of_lost(loaded)
    outcome = erasure.erase(loaded, name, queries.PATIENCE)
    erased, unreached = outcome.names, outcome.unreached
    lines = (f"erased {each}" for each in erased)
    display.print_result(as_json, {"erased": erased, "unreached": unreached}, *lines)
    if unreached:
        lines = (f"not reached: {display.inert(what)}" for what in unreached)
        raise FleetspecError("\n".join([*lines, "Fix that, and run it again."]))
    if not erased:
        advice = "see `fleetspec agent list`"
        if getattr(loaded, "backup", None) and len(loaded.living_hosts) < len(loaded.hosts):
            advice += ". If it was on a lost host, run `fleetspec host recover` and erase it again"
        raise UsageError(f"there is no instance {name!r}; {advice}")


@commands.command()
def quarantine(
    name: InstanceName,
    release: Annotated[bool, flag("--release", "End the quarantine.")] = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Stop an instance at once, refuse its traffic, and keep its memory and disk as evidence."""
    request = control.Quarantine(instance=name, release=release)
    instance = queries.ask_owner(fleet, name, control.QUARANTINE, request)
    state = "not quarantined, and wakes at its next request"
    if instance.quarantined:
        state = "quarantined; `snapshot list` shows the pinned evidence"
    display.print_result(as_json, instance, f"{name} is {state}")


@commands.command()
def accept(
    name: Annotated[str, argument("ID", "An instance, or TENANT/AGENT with --all.")],
    every: Annotated[bool, flag("--all", "Every instance of the agent.")] = False,
    yes: Yes = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Let an instance keep its state under the spec's models, tools, prompts and stores."""
    queries.require_text(name)
    if every and name.count("/") != 1:
        raise UsageError(f"{name!r} is not an agent; with --all, write TENANT/AGENT")
    queries.confirm(f"Let {name} go on under the spec's pins, with its data as it is?", yes)
    failures: dict[str, FleetspecError] = {}
    if every:
        answers = queries.ask_all(fleet, lambda client: _accept_all(client, name, failures))
        results = [accepted for found in answers.results.values() for accepted in found]
        failures.update(answers.failures)
        if not results and not failures:
            raise UsageError(f"no instance of {name} has ever run; see `fleetspec agent list`")
    else:
        results = [queries.ask_owner(fleet, name, control.ACCEPT, control.Target(instance=name))]
    display.print_result(as_json, results, *map(_accepted_line, results))
    queries.end_with(failures)


def _accepted_line(accepted: control.Accepted) -> str:
    what = "; ".join(accepted.changes) or "nothing, as its pins are current"
    return f"{accepted.instance}: accepted {what}"


def _accept_all(
    client: "Scheduler", agent: str, failures: dict[str, FleetspecError]
) -> list[control.Accepted]:
    from fleetspec.client import RefusedError

    results = []
    for info in client.call(control.INSTANCES):
        if f"{info.tenant}/{info.agent}" == agent and info.state != "new":
            target = control.Target(instance=info.name)
            try:
                results.append(client.call(control.ACCEPT, target, timeout=queries.PATIENCE))
            except RefusedError as error:
                failures[info.name] = error
    return results


@commands.command()
def upgrade(
    under: Annotated[
        str | None, argument("[TENANT[/AGENT[/KEY]]]", "Only these instances.")
    ] = None,
    yes: Yes = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Restart the instances on an earlier guest or Firecracker, each after a checkpoint.

    A host restarts one at a time, and puts sleepers back to sleep. It skips quarantined instances,
    and an agent's other instances after one fails. The command names those and exits 1.

    Hosts go in the waves of the spec's `rollout`, and a wave soaks before the next starts. A host
    fails if it does not answer, or if an instance does not restart, or afterwards crash-loops or is
    not coherent. Once a group exceeds `max_failures`, no later wave starts.
    """
    from fleetspec.client import restarts
    from fleetspec.client.upgrade_waves import UpgradeWaves

    loaded = queries.load(fleet)
    queries.require_known(loaded, under)
    found = queries.ask_living(loaded, lambda client: restarts.outdated(client, under))
    if count := sum(map(len, found.results.values())):
        queries.confirm(f"Restart {counted(count, 'instance')}? They keep only their disks.", yes)

    def say(text: str) -> None:
        print(display.inert(text), file=sys.stderr if as_json else sys.stdout, flush=True)

    moved = UpgradeWaves(loaded, found, say, timeout=queries.PATIENCE + 60)
    moved.run()
    if as_json:
        display.print_json({"restarted": sorted(moved.restarted), "failed": moved.failed})
    elif not count and found.results:
        print("No instance runs on an earlier guest or Firecracker.")
    problems = [display.inert(f"{name}: {why}") for name, why in sorted(moved.failed.items())]
    problems += map(str, moved.host_failures.values())
    if moved.stopped_because:
        problems.append(f"The upgrade stopped: {moved.stopped_because}.")
    if problems:
        raise FleetspecError("\n".join([*problems, "Fix that, and run this command again."]))
