"""`fleetspec host`: maintenance."""

import contextlib
import time
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli import completion, display, inventory, provision, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag, option
from fleetspec.cli.progress import Reporter
from fleetspec.contract import control, transit
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.rollout.reboots import Boot, Stakes
    from fleetspec.spec import Fleet, Host


HostName = Annotated[str, argument("HOST", "A host of the fleet.", completion.hosts)]


def register(app: typer.Typer) -> None:
    commands = typer.Typer(help="Maintain a host.", no_args_is_help=True)
    for command in (inventory.scan, reboot, remove, backup, recover, prune_backups, forget_bucket):
        commands.command()(command)
    app.add_typer(commands, name="host")


def reboot(
    name: HostName,
    yes: Yes = False,
    force: Annotated[
        bool, flag("--force", "Also if an agent cannot be saved. It loses its memory.")
    ] = False,
    wait: Annotated[
        int, option("SECONDS", "For the host's return. 0 does not wait.", min=0)
    ] = 1200,
    fleet: FleetPath = HERE,
) -> None:
    """Put a host's agents to sleep, reboot it, and wait until it serves again.

    It takes the host's lock, says how many instances would lose their memory to a new kernel, and
    asks. That count assumes that the newest kernel in `/boot` will boot. The command then puts
    every agent to sleep: open requests get 10 s, and new ones get 503. If one cannot be saved,
    nothing is rebooted unless you give `--force`. If no reboot follows within two minutes, the host
    serves again. Agents that were awake wake by themselves afterwards.
    """
    from fleetspec.rollout import reboots
    from fleetspec.rollout.hostlock import HostLock
    from fleetspec.ssh.connection import Connection
    from fleetspec.ssh.control import Control

    loaded = queries.load(fleet)
    host = _living(loaded, name)
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(Connection(host))
        stack.callback(HostLock(connection).release)
        before = reboots.read_boot(connection)
        stakes = reboots.stakes(loaded, Control(connection).call(control.INSTANCES))
        print(f"{name}: {outlook(before, stakes)}", flush=True)
        if reboots.stays_locked(host):
            print(f"Its storage will be locked until you run `fleetspec apply --limit {name}`.")
        queries.confirm(f"Reboot {name}?", yes)
        for line in reboots.put_to_sleep(connection, force=force):
            display.warn(f"not saved: {line}")
        reboots.begin(connection)
    print(f"{name} is rebooting", flush=True)
    if wait:
        print(f"{name} is back, on the kernel {reboots.await_return(host, before, wait).kernel}")


def remove(name: HostName, yes: Yes = False, fleet: FleetPath = HERE) -> None:
    """Uninstall fleetspec from a host that holds no agent's state. Drain the host first.

    It removes the units, releases, secrets, artifacts, the built-in firewall, and all in the
    storage directory, which includes the host's audit trail. Debian's packages, an encrypted volume
    (now empty) and the work of your own deploys stay. Then delete the host from the spec.
    """
    from fleetspec.rollout import removal

    loaded = queries.load(fleet)
    question = f"Uninstall fleetspec from {name}, with its audit trail and any firewall of ours?"
    removal.remove(loaded, _living(loaded, name), lambda: queries.confirm(question, yes))
    print(f"{name}: removed; delete it from the spec, or the next apply installs it again")


def backup(fleet: FleetPath = HERE, as_json: AsJson = False) -> None:
    """Have every host bring its backup up to date now."""
    answers = queries.ask_all(
        fleet, lambda c: c.call(control.BACK_UP, timeout=24 * queries.PATIENCE)
    )
    if as_json:
        display.print_json(answers.results)
    for name, status in answers.results.items():
        if status.failure:
            answers.failures[name] = FleetspecError(display.inert(f"{name}: {status.failure}"))
        elif not as_json:
            print(f"{name}: backed up")
    queries.end_with(answers.failures)


def recover(
    name: Annotated[
        str | None,
        argument("[HOST]", "By default, every host that is lost or whose storage was replaced."),
    ] = None,
    yes: Yes = False,
    partial: Annotated[
        bool, flag("--partial", "Let instances whose backup is damaged start blank.")
    ] = False,
    locked: provision.Locked = False,
    fleet: FleetPath = HERE,
) -> None:
    """Apply the spec, and restore from the bucket what a lost host or replaced storage had."""
    provision.prepare()
    from fleetspec.cli import rollouts
    from fleetspec.planning.intent import Intent
    from fleetspec.rollout.recovery import Rescue

    loaded = queries.load(fleet)
    rescue = Rescue.of(loaded, name, partial=partial)
    intent = Intent.of(loaded, (), locked=locked)
    try:
        raise typer.Exit(
            rollouts.apply(intent, None, Reporter(as_json=False), yes=yes, rescue=rescue)
        )
    finally:
        if rescue.reports:
            rows = map(_recovered, sorted(rescue.reports, key=lambda each: each.instance))
            display.print_table(("INSTANCE", "HOST", "SAVED", "AGE", "NOTES"), rows)


def prune_backups(yes: Yes = False, fleet: FleetPath = HERE) -> None:
    """Delete the backups of instances that were given up, with --partial or --forget."""
    from fleetspec.client import orphans

    loaded = queries.load(fleet)
    found = orphans.find(loaded, queries.PATIENCE)
    backups = sorted((b for own in found.values() for b in own), key=lambda b: b.instance)
    if not backups:
        return print("no backup is of an instance that was given up")
    rows = ((each.instance, each.id, display.moment(each.last_used)) for each in backups)
    display.print_table(("INSTANCE", "ID", "LAST USED"), rows)
    queries.confirm(f"Delete {counted(len(backups), 'backup')} from the bucket, for good?", yes)
    answers = orphans.prune(loaded, found, queries.PATIENCE)
    print(f"deleted {counted(sum(map(len, answers.results.values())), 'backup')}")
    return queries.end_with(answers.failures)


def forget_bucket(
    identity: Annotated[str, argument("ID", "The bucket's id, as `agent erase` prints it.")],
    yes: Yes = False,
    fleet: FleetPath = HERE,
) -> None:
    """Tell the hosts that an earlier backup bucket is empty, so that erasures stop listing it."""
    queries.confirm("Have you deleted all of the fleet's objects from that bucket?", yes)
    request = transit.EarlierBucket(identity=identity)
    answers = queries.ask_all(fleet, lambda client: client.call(control.FORGET_BUCKET, request))
    hosts = [name for name, knew in answers.results.items() if knew]
    for name in hosts:
        print(f"{name}: forgot the bucket")
    if not (hosts or answers.failures):
        raise UsageError(
            f"no host remembers a bucket with the id {identity[:40]!r}; "
            "give the id that `fleetspec agent erase` prints"
        )
    queries.end_with(answers.failures)


def _living(loaded: "Fleet", name: str) -> "Host":
    from fleetspec.spec.problems import suggest

    if (host := loaded.hosts.get(name)) is None:
        raise UsageError(f"there is no host {name[:100]!r}; {suggest(name, loaded.hosts)}")
    if host.state == "lost":
        raise UsageError(f"{name} is declared lost; set its `state` back, and apply first")
    return host


def _recovered(report: transit.Recovered) -> tuple[str, ...]:
    notes = {
        f"not recovered: {report.failure}": report.failure,
        "starts blank, as it had no backup yet": not (report.saved or report.failure),
        "its disk alone": report.saved and not report.with_memory,
        f"approvals voided: {report.voided}": report.voided,
        f"actions of unknown outcome: {report.unknown}": report.unknown,
    }
    saved = report.saved
    when = (display.moment(saved), display.age(time.time() - saved)) if saved else ("-", "-")
    return (report.instance, report.host, *when, "; ".join(filter(notes.get, notes)))


def outlook(boot: "Boot", stakes: "Stakes") -> str:
    first = f"awake instances to put to sleep: {stakes.awake}."
    if boot.newest_kernel == boot.kernel:
        return f"{first} The kernel stays {boot.kernel}, so none loses its memory."
    change = (
        f"The kernel goes from {boot.kernel} to {boot.newest_kernel}."
        if boot.newest_kernel
        else f"/boot does not show whether the kernel stays {boot.kernel}."
    )
    return (
        f"{first} {change}\n"
        f"Instances that lose their memory to a new kernel: {stakes.cold_booted + stakes.refused}\n"
        f"  {stakes.cold_booted} start from their disks (`on_incompatible: cold_boot`)\n"
        f"  {stakes.refused} refuse to wake until `fleetspec agent wake --cold`, or the old kernel"
    )
