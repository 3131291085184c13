"""`fleetspec host`: maintenance."""

import functools
import time
from typing import Annotated

import typer

from fleetspec.cli import display, inventory, provision, queries
from fleetspec.cli.bench import bench
from fleetspec.cli.host_names import HostName, named_host
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag
from fleetspec.cli.progress import Reporter
from fleetspec.cli.reboot import reboot
from fleetspec.contract import control, transit
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError


def register(app: typer.Typer) -> None:
    commands = typer.Typer(help="Maintain a host.", no_args_is_help=True)
    maintenance = (inventory.scan, bench, reboot, remove)
    for command in (*maintenance, backup, recover, prune_backups, prune_stores, forget_bucket):
        commands.command()(command)
    app.add_typer(commands, name="host")


def remove(name: HostName, yes: Yes = False, fleet: FleetPath = HERE) -> None:
    """Uninstall fleetspec from a host that holds no agent's state. Drain the host first.

    It removes the units, releases, secrets, artifacts, the built-in firewall, and all in the
    storage directory, which includes the host's audit trail. Debian's packages, an encrypted volume
    (now empty) and the work of your own deploys stay. Then delete the host from the spec.
    """
    from fleetspec.rollout import removal

    loaded = queries.load(fleet)
    question = f"Uninstall fleetspec from {name}, with its audit trail and any firewall of ours?"
    removal.remove(loaded, named_host(loaded, name), lambda: queries.confirm(question, yes))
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
    """Delete the backups of instances that were given up, with their data in stores.

    Those are the ones given up with --partial or --forget, which hosts also erase by themselves
    after 30 days, and those of agents that left the spec while their host was lost. The latter are
    found only if a host still has their tenant's key.
    """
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


def prune_stores(
    former_hosts: Annotated[
        list[str] | None, argument("[HOST]...", "Hosts that have left the spec for good.")
    ] = None,
    yes: Yes = False,
    fleet: FleetPath = HERE,
) -> None:
    """Erase the data in stores of instances that no host has any more.

    Run it after you have given up a host that had no backup. It searches the PostgreSQL, Redis and
    Chroma stores that the spec declares; a `command` store cannot be listed. It finds only
    instances that have woken under this fleetspec and one of their tenant's present keys, so it
    never touches another fleet's data. All hosts must answer, and be as fleet.lock describes them.
    """
    from fleetspec.client import unowned_data
    from fleetspec.placement.lockfile import lock_path, read_lock
    from fleetspec.spec.problems import abridged

    loaded = queries.load(fleet)
    if (lock := read_lock(loaded)) is None:
        raise UsageError(f"{lock_path(loaded)} does not exist; restore it from git, or apply first")
    find = functools.partial(unowned_data.find, loaded, lock, former_hosts or (), queries.PATIENCE)
    if (found := find()).doubtful:
        display.warn(
            f"left alone: {abridged(sorted(found.doubtful), 5)}, last woken on a host that the "
            "spec lacks; take the latest spec, or name that host if it has left for good"
        )
    if not (tenants := found.tenants_by_id):
        return print("no store has data of an instance that was given up")
    display.print_table(("TENANT", "ID"), sorted((t, each) for each, t in tenants.items()))
    queries.confirm(f"Erase the data of {counted(len(tenants), 'instance')}, for good?", yes)
    # The operator may have taken long to confirm, so the search is repeated.
    answers = unowned_data.erase(loaded, find(), tenants, queries.PATIENCE)
    erased = {name for each in answers.results.values() for name in each.names}
    print(f"erased the data of {counted(len(erased), 'instance')}")
    for host, each in answers.results.items():
        if each.unreached:
            lines = (display.inert(f"{host}: not reached: {text}") for text in each.unreached)
            answers.failures[host] = FleetspecError("\n".join(lines))
    return queries.end_with(answers.failures)


def forget_bucket(
    identity: Annotated[str, argument("ID", "The bucket's id, as `agent erase` prints it.")],
    yes: Yes = False,
    fleet: FleetPath = HERE,
) -> None:
    """Tell the hosts that an earlier backup bucket is empty, so that erasures stop listing it.

    After you change `backup`, run `host backup`, delete the fleet's objects from the earlier
    bucket, and run this. Until then, every erasure lists that bucket and its id as not reached. If
    `backup` names it again, hosts make up the erasures that it missed.
    """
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
