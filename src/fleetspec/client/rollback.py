"""Restores one instance, or all of an agent's instances on a host, to a checkpoint."""

from dataclasses import dataclass, replace

from fleetspec.client import cuts
from fleetspec.client.fleet import AnyFleet
from fleetspec.client.owners import connect_to_owner
from fleetspec.client.schedulers import Scheduler
from fleetspec.contract import control
from fleetspec.errors import FleetspecError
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
    replayed: int | None = None  # entries of its write log, in a restore to a point in time
    unreplayed: int = 0  # later entries, which are no longer in its history


@dataclass(frozen=True)
class Options:
    dry_run: bool
    alone: bool
    partial: bool
    allow_disk_only: bool = False


def to_named(fleet: AnyFleet, target: control.SnapshotTarget, options: Options) -> list[Outcome]:
    """Restore a checkpoint. If it is part of a cut, restore all members, unless `alone` is set."""
    with connect_to_owner(fleet, target.instance) as client:
        info = client.call(control.SHOW, target).info
        if info.cut is None or options.alone:
            return [_restore(client, target.instance, info, options)]
    try:
        with cuts.connected(fleet, info.cut.members) as owners:
            planned = {
                name: _plan(client, name, _part_of(client, name, info.cut))
                for client, names in owners.items()
                for name in names
            }
            if options.dry_run:
                return list(planned.values())
            done = cuts.restore(
                owners, info.cut, partial=options.partial, allow_disk_only=options.allow_disk_only
            )
            return [_outcome(planned[restored.instance.name], restored) for restored in done]
    except FleetspecError as error:
        raise FleetspecError(
            f"{error}\n{info.name or info.id} is a cut of {', '.join(info.cut.members)}; fix "
            "that and run this again, or restore one member by itself with --alone"
        ) from None


def to_moment(fleet: AnyFleet, point: control.PointInTime, options: Options) -> list[Outcome]:
    """Restore a checkpoint, and replay the write log from there up to a time."""
    with connect_to_owner(fleet, point.instance) as client:
        replay = client.call(control.PLAN_REPLAY, point)
        target = control.SnapshotTarget(instance=point.instance, snapshot=replay.snapshot)
        info = client.call(control.SHOW, target).info
        outcome = _restore(client, point.instance, info, replace(options, alone=True), point.to)
    return [replace(outcome, replayed=replay.entries)]


def to_before(client: Scheduler, name: str, before: float, options: Options) -> list[Outcome]:
    """Restore each instance to before a time. One that fails keeps its state; the rest go on."""
    outcomes = []
    for instance in client.call(control.INSTANCES):
        if instance.state == "new" or not instance.is_under(name):
            continue
        try:
            target = control.Target(instance=instance.name)
            snapshots = client.call(control.SNAPSHOTS, target)
            earlier = [s for s in snapshots if s.kind == "checkpoint" and s.created < before]
            earlier = [s for s in earlier if not s.leaves_out_stores]
            if not earlier:
                problem = "it has no checkpoint before that time, and was left as it is"
                outcomes.append(Outcome(instance.name, problem=problem))
                continue
            outcomes.append(_restore(client, instance.name, earlier[-1], options))
            if instance.state != "awake" and not options.dry_run:
                # A host has more sleeping instances than fit in its memory.
                client.call(control.SLEEP, target, timeout=_RESTORE_SECONDS)
        except HostError as error:
            outcomes.append(Outcome(instance.name, problem=error.problem))
    return outcomes


def _part_of(client: Scheduler, name: str, cut: control.Cut) -> control.SnapshotInfo:
    for info in client.call(control.SNAPSHOTS, control.Target(instance=name)):
        if info.cut and info.cut.id == cut.id:
            return info
    raise FleetspecError(f"{name} no longer has its checkpoint of that cut")


def _plan(client: Scheduler, name: str, info: control.SnapshotInfo) -> Outcome:
    detail = client.call(control.SHOW, control.SnapshotTarget(instance=name, snapshot=info.id))
    return Outcome(name, info.name or info.id, info.created, memory_refused=detail.memory_refused)


def _restore(
    client: Scheduler,
    name: str,
    info: control.SnapshotInfo,
    options: Options,
    to: float | None = None,
) -> Outcome:
    planned = _plan(client, name, info)
    if options.dry_run:
        return planned
    target = control.Restore(
        instance=name,
        snapshot=info.id,
        alone=options.alone,
        partial=options.partial,
        allow_disk_only=options.allow_disk_only,
        to=to,
    )
    return _outcome(planned, client.call(control.RESTORE, target, timeout=_RESTORE_SECONDS))


def _outcome(planned: Outcome, restored: control.Restored) -> Outcome:
    problem = None if restored.instance.coherent else restored.instance.problem
    done = replace(planned, undo=restored.undo, unreplayed=restored.unreplayed)
    return replace(done, instance=restored.instance.name, problem=problem)
