"""Taking one instance, or all of an agent's on a host, back to a checkpoint."""

from dataclasses import dataclass

from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.ssh.errors import HostError

_RESTORE_SECONDS = 3600


@dataclass(frozen=True)
class Outcome:
    instance: str
    snapshot: str | None = None  # None if it was left as it is
    taken: float | None = None
    undo: str | None = None
    problem: str | None = None


def to_named(client: HostClient, target: control.SnapshotTarget, *, dry_run: bool) -> Outcome:
    return _restore(client, target.instance, client.call(control.SHOW, target).info, dry_run)


def to_before(client: HostClient, name: str, before: float, *, dry_run: bool) -> list[Outcome]:
    """One that fails does not stop the others, and is never made blank."""
    outcomes = []
    for instance in client.call(control.INSTANCES):
        if instance.state == "new" or not instance.is_under(name):
            continue
        try:
            snapshots = client.call(control.SNAPSHOTS, control.Target(instance=instance.name))
            earlier = [s for s in snapshots if s.kind == "checkpoint" and s.created < before]
            if not earlier:
                problem = "it has no checkpoint before that time, and was left as it is"
                outcomes.append(Outcome(instance.name, problem=problem))
                continue
            outcomes.append(_restore(client, instance.name, earlier[-1], dry_run))
            if instance.state != "awake" and not dry_run:
                _back_to_sleep(client, instance.name)
        except HostError as error:
            outcomes.append(Outcome(instance.name, problem=error.problem))
    return outcomes


def _restore(client: HostClient, name: str, info: control.SnapshotInfo, dry_run: bool) -> Outcome:
    if dry_run:
        return Outcome(name, info.name or info.id, info.created)
    target = control.SnapshotTarget(instance=name, snapshot=info.id)
    restored = client.call(control.RESTORE, target, timeout=_RESTORE_SECONDS)
    problem = None if restored.instance.coherent else restored.instance.problem
    return Outcome(name, info.name or info.id, info.created, restored.undo, problem)


def _back_to_sleep(client: HostClient, name: str) -> None:
    """A host has more sleepers than fit in its memory, so they must not all stay awake."""
    client.call(control.SLEEP, control.Target(instance=name), timeout=_RESTORE_SECONDS)
