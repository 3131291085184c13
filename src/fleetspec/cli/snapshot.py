"""`fleetspec snapshot`: an instance's history."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli import display, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, argument, flag, option
from fleetspec.cli.queries import InstanceName
from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client.rollback import Options, Outcome

commands = typer.Typer(help="Take, check and restore checkpoints.", no_args_is_help=True)

Snapshot = Annotated[str | None, argument("[NAME]", "A snapshot's name or id.")]
_COLUMNS = ("ID", "NAME", "KIND", "TAKEN", "REASON", "CONSISTENCY", "STORED", "PINNED", "DRILL")


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="snapshot")


def _target(name: str, snapshot: str | None) -> control.SnapshotTarget:
    queries.require_text(name, snapshot)
    return control.SnapshotTarget(instance=name, snapshot=snapshot)


@commands.command("list")
def list_(name: InstanceName, fleet: FleetPath = HERE, as_json: AsJson = False) -> None:
    """List the checkpoints, oldest first, and the sleep snapshot if there is one."""
    snapshots = queries.ask_owner(fleet, name, control.SNAPSHOTS, control.Target(instance=name))
    display.print_result(as_json, snapshots, display.table(_COLUMNS, map(_row, snapshots)))


def _row(info: control.SnapshotInfo) -> tuple[object, ...]:
    drilled = "" if info.drill is None else "passed" if info.drill.coherent else "FAILED"
    taken, stored = display.moment(info.created), display.size(info.stored_bytes)
    pinned = "yes" if info.pinned else ""
    reason = f"{info.reason} (cut of {len(info.cut.members)})" if info.cut else info.reason
    what = (info.id, info.name or "", info.kind, taken, reason, info.consistency)
    return (*what, stored, pinned, drilled)


@commands.command()
def show(
    name: InstanceName, snapshot: Snapshot = None, fleet: FleetPath = HERE, as_json: AsJson = False
) -> None:
    """Verify and print a snapshot's manifest. The default is the newest checkpoint.

    `group` gives each layer's version, and `note` says if stores are missing or the disk is
    damaged.
    """
    detail = queries.ask_owner(fleet, name, control.SHOW, _target(name, snapshot))
    created, pinned = display.moment(detail.info.created), detail.info.pinned
    tree = {**detail.manifest, "created": created, "pinned": pinned}
    display.print_result(as_json, detail, *_tree_lines(tree))


def _tree_lines(tree: dict[str, object]) -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield f"{key}:"
            yield from (f"  {line}" for line in _tree_lines(value))
        elif value not in (None, {}):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{key}: {text}"


@commands.command()
def create(
    names: Annotated[list[str], argument("ID...", "An instance, or several for one cut.")],
    label: Annotated[str | None, option("NAME", "Name and pin the checkpoint.", "--name")] = None,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Take a checkpoint of memory, disk and stores. A sleeping instance stays asleep."""
    queries.require_text(*names, label)
    if len(names) == 1:
        infos = [queries.ask_owner(fleet, names[0], control.CHECKPOINT, _target(names[0], label))]
    else:
        from fleetspec.client import cuts

        with cuts.connected(queries.reach(fleet), names) as owners:
            infos = cuts.create(owners, label)
    if as_json:
        display.print_json(infos if len(names) > 1 else infos[0])
        return
    for info in infos:
        called = f"{info.name} ({info.id})" if info.name else info.id
        stored = display.size(info.stored_bytes)
        how = f"{info.consistency}-consistent, stored in {stored}{', pinned' * info.pinned}"
        display.say(f"{info.instance}: checkpoint {called}, {how}")


@commands.command()
def diff(
    name: InstanceName,
    old: Annotated[str, argument("OLD", "A checkpoint's name or id.")],
    new: Annotated[str, argument("NEW", "The checkpoint to compare it with.")],
    layer: Annotated[
        list[str] | None, option("NAME", "Only this layer, such as memory or files. Repeatable.")
    ] = None,
    limit: Annotated[int, option("N", "Lines per layer.", min=1, max=control.MAX_DIFF_LINES)] = 50,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Show what changed in each layer between two checkpoints.

    The layers are `vm`, `files`, `models` and each store by its name. The output holds the agent's
    data. For a `command` store, it says only whether the fingerprint changed.
    """
    layers = tuple(layer or ())
    queries.require_text(name, old, new, *layers)
    request = control.Compare(instance=name, old=old, new=new, layers=layers, limit=limit)
    found = queries.ask_owner(fleet, name, control.DIFF, request)
    display.print_result(as_json, found, *_diff_lines(found))


def _diff_lines(diff: control.Diff) -> Iterator[str]:
    for mark, info in (("---", diff.old), ("+++", diff.new)):
        yield f"{mark} {info.name or info.id}, taken {display.moment(info.created)}"
    for layer in diff.layers:
        yield f"\n{layer.name}: {layer.summary}"
        yield from ("  " + line.replace("\n", " ") for line in layer.changes)
        if layer.more:
            yield f"  and {layer.more} more; raise --limit to see them"


@commands.command()
def restore(
    name: InstanceName,
    snapshot: Snapshot = None,
    before: Annotated[
        str | None, option("TIME", "Restore each instance of TENANT/AGENT to before this time.")
    ] = None,
    to: Annotated[
        str | None, option("TIME", "Then replay the instance's write log up to this time.")
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Only say what would be done.")] = False,
    alone: Annotated[bool, flag("--alone", "Do not restore the rest of its cut.")] = False,
    partial: Annotated[
        bool, flag("--partial", "Go on if a store cannot be saved or restored.")
    ] = False,
    yes: Annotated[bool, flag("--yes", "Restore only the disk if the memory cannot run.")] = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Restore a checkpoint. The current state is checkpointed first, so you can undo this.

    With --before, an instance that has no earlier checkpoint is left alone, and the command
    exits 1. With --partial, a store that the checkpoint lacks stays as it is.

    With --to, the default is the newest checkpoint that leads to that time. The instance goes back
    alone, even if that checkpoint is of a cut. A time in history that a restore undid works too.
    Without --to, later entries of a write log are not replayed, and the command counts them.
    """
    if (snapshot is None and to is None) == (before is None):
        choices = "a checkpoint's NAME or --before TIME, or with a write log --to TIME"
        raise UsageError(f"give either {choices}; see `snapshot list`")
    from fleetspec.client import rollback

    def run(options: "Options") -> tuple[list["Outcome"], dict[str, FleetspecError]]:
        if to is not None:
            queries.require_text(name, snapshot)
            point = control.PointInTime(instance=name, snapshot=snapshot, to=moment)
            return rollback.to_moment(queries.reach(fleet), point, options), {}
        if before is None:
            return rollback.to_named(queries.reach(fleet), _target(name, snapshot), options), {}
        return _restore_all(fleet, name, moment, options)

    moment = 0.0 if before is None else display.parse_moment(before, "--before")
    moment = moment if to is None else display.parse_moment(to, "--to")
    if not (yes or dry_run):
        planned, _ = run(rollback.Options(dry_run=True, alone=alone, partial=partial))
        yes = _ask_for_disk_only(planned)
    outcomes, failures = run(rollback.Options(dry_run, alone, partial, allow_disk_only=yes))
    display.print_result(as_json, outcomes, *_restore_lines(outcomes, dry_run))
    problems = {o.instance: f"{o.instance}: {o.problem}" for o in outcomes if o.problem}
    queries.end_with({**failures, **problems})


def _restore_lines(outcomes: list["Outcome"], dry_run: bool) -> Iterator[str]:
    for outcome in outcomes:
        if outcome.snapshot and outcome.taken:
            what = f"{outcome.snapshot}, taken {display.moment(outcome.taken)}"
            if outcome.memory_refused:
                what += f", with its disk alone ({outcome.memory_refused})"
            if outcome.replayed is not None:
                what += f", and then through {outcome.replayed} of its write log's entries"
            if outcome.unreplayed:
                what += f", leaving out {outcome.unreplayed} of its write log's entries"
            if outcome.undo:
                what += f"; undo with `snapshot restore {outcome.instance} {outcome.undo}`"
            yield f"{outcome.instance} {'would go back' if dry_run else 'went back'} to {what}"


def _ask_for_disk_only(planned: list["Outcome"]) -> bool:
    """Return whether the operator was asked. A refusal ends the command before any restore."""
    affected = [outcome for outcome in planned if outcome.memory_refused]
    if affected:
        first, others = affected[0], len(affected) - 1
        who = f"{first.instance} and {others} more" if others else first.instance
        problem = f"The saved memory of {who} cannot be restored: {first.memory_refused}."
        queries.confirm(display.inert(f"{problem} Restore the disk alone?"))
    return bool(affected)


def _restore_all(
    fleet: Path, name: str, before: float, options: "Options"
) -> tuple[list["Outcome"], dict[str, FleetspecError]]:
    from fleetspec.client import rollback

    if "/" not in name:
        raise UsageError(f"{name!r} is not an agent; write TENANT/AGENT")
    answers = queries.ask_all(
        fleet, lambda client: rollback.to_before(client, name, before, options)
    )
    outcomes = [outcome for found in answers.results.values() for outcome in found]
    if not outcomes and not answers.failures:
        raise UsageError(f"no instance of {name} has ever run; see `fleetspec agent list`")
    return outcomes, answers.failures


@commands.command()
def verify(
    name: InstanceName, snapshot: Snapshot = None, fleet: FleetPath = HERE, as_json: AsJson = False
) -> None:
    """Check the signature and read every byte of one snapshot, or of all.

    Hosts also check by themselves. They hash sleepers' disks, templates and images again when their
    size or times change, and weekly at up to 32 MiB/s. They hash memory layers when those change,
    at each checkpoint, and at a sleep once a day; a running VM replaces a damaged one. A changed
    ready file is discarded. `verify_disk: always` hashes the disk and the layers at each wake, and
    keeps no ready file. Awake and stopped disks have no digest.
    """
    results = queries.ask_owner(fleet, name, control.VERIFY, _target(name, snapshot))
    rows = ((result.snapshot, result.problem or "sound") for result in results)
    display.print_result(as_json, results, display.table(("ID", "RESULT"), rows))
    if damaged := [result.snapshot for result in results if result.problem]:
        raise FleetspecError(f"{name}: cannot be restored as saved: {', '.join(damaged)}")


@commands.command()
def pin(
    name: InstanceName,
    snapshot: Annotated[str, argument("NAME", "A snapshot's name or id.")],
    remove: Annotated[bool, flag("--remove", "Remove the pin.")] = False,
    fleet: FleetPath = HERE,
) -> None:
    """Keep a checkpoint whatever the policy says."""
    queries.require_text(snapshot)
    request = control.Pin(instance=name, snapshot=snapshot, pinned=not remove)
    info = queries.ask_owner(fleet, name, control.PIN, request)
    print(f"{name}: {snapshot} is {'pinned' if info.pinned else 'no longer pinned'}")


@commands.command()
def drill(
    name: InstanceName, snapshot: Snapshot = None, fleet: FleetPath = HERE, as_json: AsJson = False
) -> None:
    """Restore a checkpoint into a sandbox and run its hooks. By default, the newest.

    If the checkpoint's memory cannot run on the host, the drill starts its disk alone.
    """
    result = queries.ask_owner(fleet, name, control.DRILL, _target(name, snapshot))
    booted, coherent = ("yes" if passed else "no" for passed in (result.booted, result.coherent))
    lines = [f"{name}: drill of {result.snapshot}: booted {booted}, coherent {coherent}"]
    if result.coherent and result.detail:
        lines.append(f"{name}: {result.detail}")
    display.print_result(as_json, result, *lines)
    if not result.coherent:
        raise FleetspecError(display.inert(f"{name}: {result.detail}"))
