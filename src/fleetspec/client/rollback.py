"""Taking one instance, or all of an agent's on a host, back to a checkpoint."""

from dataclasses import dataclass, replace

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
    memory_refused: str | None = None  # why only the checkpoint's disk can be restored


@dataclass(frozen=True)
class How:
    dry_run: bool
    alone: bool
    partial: bool
    allow_disk_only: bool = False


def to_named(fleet: Fleet, target: control.SnapshotTarget, how: How) -> list[Outcome]:
    """A checkpoint of a cut takes the cut's other members back with it, unless `alone`."""
    with connect_to_owner(fleet, target.instance) as client:
        info = client.call(control.SHOW, target).info
        if info.cut is None or how.alone:
            return [_restore(client, target.instance, info, how)]
    try:
        with cuts.connected(fleet, info.cut.members) as owners:
            planned = {
                name: _plan(client, name, _part_of(client, name, info.cut))
                for client, names in owners.items()
                for name in names
            }
            if how.dry_run:
                return list(planned.values())
            done = cuts.restore(
                owners, info.cut, partial=how.partial, allow_disk_only=how.allow_disk_only
            )
            return [_outcome(planned[restored.instance.name], restored) for restored in done]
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


def _part_of(client: HostClient, name: str, cut: control.Cut) -> control.SnapshotInfo:
    for info in client.call(control.SNAPSHOTS, control.Target(instance=name)):
        if info.cut and info.cut.id == cut.id:
            return info
    raise FleetspecError(f"{name} no longer has its checkpoint of that cut")


def _plan(client: HostClient, name: str, info: control.SnapshotInfo) -> Outcome:
    detail = client.call(control.SHOW, control.SnapshotTarget(instance=name, snapshot=info.id))
    return Outcome(name, info.name or info.id, info.created, memory_refused=detail.memory_refused)


def _restore(client: HostClient, name: str, info: control.SnapshotInfo, how: How) -> Outcome:
    planned = _plan(client, name, info)
    if how.dry_run:
        return planned
    target = control.Restore(
        instance=name,
        snapshot=info.id,
        alone=how.alone,
        partial=how.partial,
        allow_disk_only=how.allow_disk_only,
    )
    return _outcome(planned, client.call(control.RESTORE, target, timeout=_RESTORE_SECONDS))


def _outcome(planned: Outcome, restored: control.Restored) -> Outcome:
    problem = None if restored.instance.coherent else restored.instance.problem
    return replace(planned, instance=restored.instance.name, undo=restored.undo, problem=problem)


def _back_to_sleep(client: HostClient, name: str) -> None:
    """A host has more sleepers than fit in its memory, so they must not all stay awake."""
    client.call(control.SLEEP, control.Target(instance=name), timeout=_RESTORE_SECONDS)
