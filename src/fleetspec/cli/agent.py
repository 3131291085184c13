"""`fleetspec agent`, the commands that act on instances."""

import sys
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

import typer

from fleetspec.cli import accept, display, queries, upgrade
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag, option
from fleetspec.cli.queries import InstanceName
from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import HostClient

commands = typer.Typer(help="Talk to instances, and put them to sleep.", no_args_is_help=True)


def register(app: typer.Typer) -> None:
    commands.command()(accept.accept)
    commands.command()(upgrade.upgrade)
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

    def send(client: "HostClient") -> int:
        target = path if path.startswith("/") else f"/{path}"
        reply = client.request(name, verb, target, headers, body, timeout=queries.PATIENCE)
        if notice := reply.headers.get(control.NOTICE_HEADER):
            display.warn(f"{name}: {unquote(notice)}")
        last = b"\n"
        for last in reply.chunks():
            _show(last)
        if sys.stdout.isatty() and not last.endswith(b"\n"):
            print()
        return reply.status

    if (status := queries.with_owner(fleet, name, send)) >= 400:
        raise FleetspecError(f"{name} answered with status {status}")


@commands.command("exec")
def exec_(
    name: InstanceName,
    command: Annotated[list[str], argument("-- CMD", "A program and its arguments.")],
    timeout: Annotated[int, option("SECONDS", "The time limit.", min=1, max=queries.PATIENCE)] = 60,
    fleet: FleetPath = HERE,
) -> None:
    """Run a command in the agent's VM, and exit with its status.

    The command runs as the agent's user, without standard input. Each output is cut at 1 MiB.
    """
    queries.require_text(*command)
    request = control.Exec(instance=name, command=tuple(command), timeout=timeout)
    result = queries.ask_owner(fleet, name, control.EXEC, request)
    _show(result.stdout)
    sys.stderr.write(display.inert(result.stderr.decode(errors="replace")))
    if result.truncated:
        display.warn(f"{name}: the output was cut at 1MiB; send it to a file to read all of it")
    if result.timed_out:
        raise FleetspecError(f"{name}: the command was killed after {timeout}s; raise --timeout")
    raise typer.Exit(result.status)


@commands.command()
def logs(
    name: InstanceName,
    lines: Annotated[
        int | None, option("N", "Only the last N lines.", "--lines", "-n", min=1)
    ] = None,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Print the agent's recent output, without waking it. An id may stand in place of the key."""
    from fleetspec.client import owners

    text = owners.read_logs(queries.load(fleet), name, queries.PATIENCE)
    if lines:
        text = "".join(text.splitlines(keepends=True)[-lines:])
    if as_json:
        display.print_json({"instance": name, "text": text})
    else:
        _show(text.encode())


@commands.command()
def sleep(name: InstanceName, fleet: FleetPath = HERE, as_json: AsJson = False) -> None:
    """Snapshot the agent now, and end its process.

    It is refused if a request is still open after 10 s.
    """
    _report(queries.ask_owner(fleet, name, control.SLEEP, control.Target(instance=name)), as_json)


@commands.command()
def wake(
    name: InstanceName,
    cold: Annotated[
        bool, flag("--cold", "Take a checkpoint, then start from the disk alone.")
    ] = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Wake the agent now, or start it for the first time."""
    request = control.Wake(instance=name, cold=cold)
    _report(queries.ask_owner(fleet, name, control.WAKE, request), as_json)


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
    loaded = queries.load(fleet)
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
        if loaded.backup and len(loaded.living_hosts) < len(loaded.hosts):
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


def _report(instance: control.InstanceInfo, as_json: bool) -> None:
    state = {
        "awake": f"awake, in generation {instance.generation}: booted and coherent",
        "asleep": f"asleep, in {display.size(instance.memory_bytes)} of saved memory",
    }.get(instance.state, "not running, and has no memory to save")
    display.print_result(as_json, instance, f"{instance.name} is {state}")


def _show(output: bytes) -> None:
    """Write an agent's output unchanged, except on a terminal, which escape codes could harm."""
    if sys.stdout.isatty():
        output = display.inert(output.decode(errors="replace")).encode()
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
