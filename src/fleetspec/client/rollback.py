"""Taking one instance, or all of an agent's on a host, back to a checkpoint."""

from dataclasses import dataclass

from fleetspec.client import cuts
from fleetspec.client.host import HostClient
from fleetspec.client.owners import connect_to_owner
from fleetspec.contract import control
from fleetspec.errors import FleetspecError
from fleetspec.spec import Fleet
from fleetspec.ssh.errors import HostError

_RESTORE_SECONDS = 3600


@dataclass(frozen=True)
class Outcome:
    instance: str
    snapshot: str | None = None  # None if it was left as it is
    taken: float | None = None
    undo: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class How:
    dry_run: bool
    alone: bool
    partial: bool


def to_named(fleet: Fleet, target: control.SnapshotTarget, how: How) -> list[Outcome]:
    """A checkpoint of a cut takes the cut's other members back with it, unless `alone`."""
    with connect_to_owner(fleet, target.instance) as client:
        info = client.call(control.SHOW, target).info
        if info.cut is None or how.alone:
            return [_restore(client, target.instance, info, how)]
    if how.dry_run:
        return [Outcome(name, info.name or info.id, info.created) for name in info.cut.members]
    try:
        with cuts.connected(fleet, info.cut.members) as owners:
            done = cuts.restore(owners, info.cut, partial=how.partial)
            return [_outcome(restored, info) for restored in done]
    except FleetspecError as error:
        raise FleetspecError(
            f"{error}\n{info.name or info.id} is a cut of {', '.join(info.cut.members)}; mend "
            "that and run this again, or restore one member by itself with --alone"
        ) from None


def to_before(client: HostClient, name: str, before: float, how: How) -> list[Outcome]:
    """One that fails does not stop the others, and is never made blank."""
    outcomes = []
    for instance in client.call(control.INSTANCES):
        if instance.state == "new" or not instance.is_under(name):
            continue
        try:
            snapshots = client.call(control.SNAPSHOTS, control.Target(instance=instance.name))
            earlier = [s for s in snapshots if s.kind == "checkpoint" and s.created < before]
            earlier = [s for s in earlier if not s.leaves_out_stores]
            if not earlier:
                problem = "it has no checkpoint before that time, and was left as it is"
                outcomes.append(Outcome(instance.name, problem=problem))
                continue
            outcomes.append(_restore(client, instance.name, earlier[-1], how))
            if instance.state != "awake" and not how.dry_run:
                _back_to_sleep(client, instance.name)
        except HostError as error:
            outcomes.append(Outcome(instance.name, problem=error.problem))
    return outcomes


def _restore(client: HostClient, name: str, info: control.SnapshotInfo, how: How) -> Outcome:
    if how.dry_run:
        return Outcome(name, info.name or info.id, info.created)
    target = control.Restore(instance=name, snapshot=info.id, alone=how.alone, partial=how.partial)
    return _outcome(client.call(control.RESTORE, target, timeout=_RESTORE_SECONDS), info)


def _outcome(restored: control.Restored, info: control.SnapshotInfo) -> Outcome:
    problem = None if restored.instance.coherent else restored.instance.problem
    called = info.name or restored.snapshot
    return Outcome(restored.instance.name, called, info.created, restored.undo, problem)


def _back_to_sleep(client: HostClient, name: str) -> None:
    """A host has more sleepers than fit in its memory, so they must not all stay awake."""
    client.call(control.SLEEP, control.Target(instance=name), timeout=_RESTORE_SECONDS)
