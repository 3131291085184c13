"""Compares each unit's current owner with the lock's. A unit is an instance or a shard.

If a unit's owner is in doubt, the unit is never started blank.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from fleetspec.contract.host import AgentConfig, Route
from fleetspec.contract.transit import Standing
from fleetspec.placement.lock import Placement
from fleetspec.placement.renames import Renames
from fleetspec.spec import Fleet


@dataclass(frozen=True)
class HostReport:
    """One host's report of who owns which units."""

    agents: Mapping[str, AgentConfig]
    routes: Mapping[str, Route] = field(default_factory=dict)
    handovers: Mapping[str, str] = field(default_factory=dict)  # these override its release
    standing: Standing = "member"
    lacks: frozenset[str] = frozenset()  # units that it may have had on storage that is gone


@dataclass(frozen=True, order=True)
class Move:
    unit: str
    source: str
    target: str
    ceded: bool = False  # the source has given it up, but the target does not own it yet
    is_shard: bool = False

    @property
    def what(self) -> str:
        """The unit's name in messages, where a shard's number could pass for a user's key."""
        agent, _, number = self.unit.rpartition("/")
        return f"shard {number} of {agent}" if self.is_shard else self.unit


@dataclass(frozen=True)
class Ownership:
    held: Placement  # the placement before the moves
    moves: tuple[Move, ...]
    stale: Mapping[str, Mapping[str, str]]  # a returned host's units that others own, by host
    contested: Mapping[str, tuple[str, ...]]  # units that several hosts claim
    missing: Mapping[str, tuple[str, ...]]  # units whose state went with a host's storage, by host


def find(
    fleet: Fleet, wanted: Placement, reports: Mapping[str, HostReport], *, recovering: bool = False
) -> Ownership:
    renames = Renames(fleet)
    claims, reported, ceded = _collate(renames, reports)
    living, moves, contested = {host.name for host in fleet.living_hosts}, [], {}
    unreached = fleet.hosts.keys() - reports.keys()
    stale: dict[str, dict[str, str]] = defaultdict(dict)
    lacks = {host: set(map(renames.unit, report.lacks)) for host, report in reports.items()}
    missing = defaultdict(list)
    for unit, target in wanted.units.items():
        given_up = wanted.abandoned.get(unit, ())
        emptied = [host for host in lacks if unit in lacks[host] and host not in given_up]
        holders = [host for host in claims.get(unit, ()) if host not in (*given_up, *emptied)]
        sure = [host for host in holders if reports[host].standing == "member"] or holders
        if len(sure) > 1:
            contested[unit] = tuple(sure)
        elif sure:
            for host in set(holders) - set(sure):
                stale[host][unit] = sure[0]
            if sure[0] != target:
                moves.append(Move(unit, sure[0], target))
        elif unit in ceded and ceded[unit].target in living.difference(emptied):
            moves.append(ceded[unit])
        elif emptied:
            host = target if target in emptied else emptied[0]
            missing[host].append(unit)
            if host != target:
                moves.append(Move(unit, host, target))
        elif target in reports:
            candidates = [*wanted.origins.get(unit, ()), *reported.get(unit, ())]
            candidates += fleet.tenants[unit.partition("/")[0]].hosts * recovering
            possible = [h for h in candidates if h in unreached and h not in given_up]
            # An unreachable host may still have the unit, so it comes before a lost host.
            if possible := sorted(possible, key=lambda host: host not in living):
                moves.append(Move(unit, possible[0], target))
    held = wanted.with_owners({move.unit: move.source for move in moves})
    moves = [replace(move, is_shard=move.unit in wanted.shards) for move in sorted(moves)]
    gone = {host: tuple(units) for host, units in missing.items()}
    return Ownership(held, tuple(moves), dict(stale), contested, gone)


def _collate(
    renames: Renames, reports: Mapping[str, HostReport]
) -> tuple[dict[str, list[str]], dict[str, set[str]], dict[str, Move]]:
    """Return each unit's claimants, its owners according to other hosts, and its last transfer."""
    claims, reported, ceded = defaultdict(list), defaultdict(set), {}
    for host, report in reports.items():
        handovers = {renames.unit(unit): to for unit, to in report.handovers.items()}
        configured = {renames.unit(unit): owner for unit, owner in _configured_owners(host, report)}
        for unit, owner in (configured | handovers).items():
            if owner == host:
                claims[unit].append(host)
            else:
                reported[unit].add(owner)
                if unit in handovers:
                    ceded[unit] = Move(unit, host, owner, ceded=True)
    return claims, reported, ceded


def _configured_owners(host: str, report: HostReport) -> Iterator[tuple[str, str]]:
    for name, route in report.routes.items():
        yield from route.units(name).items()
    for name, agent in report.agents.items():
        yield from agent.route(host).units(name).items()
