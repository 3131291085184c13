"""Adds to a host's plan the instances and shards that change hosts."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from fleetspec.contract.wording import counted
from fleetspec.placement.ownership import Move, Ownership
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.hostsurvey import HostSurvey


def add(
    surveyed: HostSurvey, ownership: Ownership, *, heard: Collection[str], rescued: Collection[str]
) -> HostPlan:
    """`heard` are the hosts that were examined, and `rescued` the lost ones being recovered."""
    plan, fleet = surveyed.plan, surveyed.intent.fleet
    if plan.errors:
        return plan
    host, health = plan.host, surveyed.observed.health
    lines, warnings, refusals = [], [], []
    own = (move for move in ownership.moves if host in (move.source, move.target))
    for (what, source, target), count in Counter(map(_move_kind, own)).items():
        if what not in ownership.held.instances:
            what = f"{counted(count, 'shard')} of {what}"
        if source in rescued:
            lines.append(f"recover {what} from the backup of {source}")
        elif source in heard and target in heard:
            leaves = host == source
            lines.append(f"move {what} to {target}" if leaves else f"take {what} from {source}")
        elif fleet.hosts[source].state == "lost":
            warnings.append(f"{what} is down until `fleetspec host recover {source}`")
        else:
            warnings.append(f"{what} stays on {source} until one apply reaches it and {target}")
    for unit, hosts in ownership.contested.items():
        if host in hosts:
            refusals.append(
                f"{' and '.join(hosts)} both have {unit}; declare the wrong one lost, or give up "
                f"its copy with a line `blank {unit} HOST` in fleet.lock"
            )
    warnings += _failovers(health.takeovers, ownership, host) if health else ()
    if health and health.standing == "expired" and fleet.failover:
        warnings.append("its host lease has run out; it rejoins once it reaches the bucket")
    elif health and health.standing != "member":
        lines += _rejoining_steps(health.standing, len(ownership.stale.get(host, ())))
        unheard = [each.name for each in fleet.living_hosts if each.name not in heard]
        if unheard and health.standing != "unsure":
            was = "was declared lost" if health.standing == "lost" else "may have been taken over"
            refusals.append(f"it {was}, so this apply must also reach {unheard[0]}")
    elif health and health.unsettled and not ownership.moves:
        lines.append("finish an earlier move")
    return plan.amended(
        pending=bool(lines), moves=tuple(lines), warnings=warnings, refusals=refusals
    )


def _failovers(takeovers: Mapping[str, str], ownership: Ownership, host: str) -> Iterator[str]:
    """Name what the host has taken over, and the lock still places on the host that was lost."""
    back = (move for move in ownership.moves if move.source == host and move.unit in takeovers)
    for (what, _, target), count in Counter(map(_move_kind, back)).items():
        if what not in ownership.held.instances:
            what = f"{counted(count, 'shard')} of {what}"
        yield (
            f"{what} failed over to this host; run `fleetspec lock` to adopt that, "
            f"or an apply that reaches {target} undoes it"
        )


def _move_kind(move: Move) -> tuple[str, str, str]:
    """Return the key under which moves are counted, which an agent's shards share."""
    what = move.unit.rpartition("/")[0] if move.is_shard else move.unit
    return what, move.source, move.target


def _rejoining_steps(standing: str, stale: int) -> Iterator[str]:
    yield "put it back in service" if standing == "lost" else "vouch that it was not declared lost"
    if stale:
        yield f"set aside its old copies of {stale} instances or shards, which other hosts now have"
