"""Who holds each unit today, against whom the lock gives it to. In doubt, nothing starts blank."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from fleetspec.contract.host import AgentConfig, Route
from fleetspec.contract.transit import Standing
from fleetspec.placement.lock import Placement
from fleetspec.placement.renames import Renames
from fleetspec.spec import Fleet


@dataclass(frozen=True)
class Witness:
    """What one host says."""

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
    ceded: bool = False  # the source has let go, and the target has yet to take it
    is_shard: bool = False

    @property
    def what(self) -> str:
        """For people, who would take a shard's number for a user's key."""
        agent, _, number = self.unit.rpartition("/")
        return f"shard {number} of {agent}" if self.is_shard else self.unit


@dataclass(frozen=True)
class Custody:
    held: Placement  # as it is until the moves are made
    moves: tuple[Move, ...]
    stale: Mapping[str, Mapping[str, str]]  # a returned host's units that others own, by host
    contested: Mapping[str, tuple[str, ...]]  # units that several hosts claim
    missing: Mapping[str, tuple[str, ...]]  # units whose state went with a host's storage, by host


def find(
    fleet: Fleet, wanted: Placement, witnesses: Mapping[str, Witness], *, recovering: bool = False
) -> Custody:
    claims, hearsay, ceded = _testimony(fleet, witnesses)
    living, moves, contested = {host.name for host in fleet.living_hosts}, [], {}
    unheard = fleet.hosts.keys() - witnesses.keys()
    stale: dict[str, dict[str, str]] = defaultdict(dict)
    renames = Renames(fleet)
    lacks = {
        host: {renames.unit(unit) for unit in witness.lacks} for host, witness in witnesses.items()
    }
    missing = defaultdict(list)
    for unit, target in wanted.units.items():
        given_up = wanted.abandoned.get(unit, ())
        emptied = [host for host in lacks if unit in lacks[host] and host not in given_up]
        holders = [host for host in claims.get(unit, ()) if host not in (*given_up, *emptied)]
        sure = [host for host in holders if witnesses[host].standing == "member"] or holders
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
        elif target in witnesses:
            suspects = [*wanted.origins.get(unit, ()), *hearsay.get(unit, ())]
            suspects += fleet.tenants[unit.partition("/")[0]].hosts * recovering
            silent = [h for h in suspects if h in unheard and h not in given_up]
            # One that is only out of reach may still have it, so it outranks one that is lost.
            if silent := sorted(silent, key=lambda host: host not in living):
                moves.append(Move(unit, silent[0], target))
    held = wanted.with_owners({move.unit: move.source for move in moves})
    moves = [replace(move, is_shard=move.unit in wanted.shards) for move in sorted(moves)]
    return Custody(
        held, tuple(moves), dict(stale), contested, {h: tuple(u) for h, u in missing.items()}
    )


def _testimony(
    fleet: Fleet, witnesses: Mapping[str, Witness]
) -> tuple[dict[str, list[str]], dict[str, set[str]], dict[str, Move]]:
    """By unit: the hosts that claim it, those that others say have it, and its last cession."""
    renames = Renames(fleet)
    claims, hearsay, ceded = defaultdict(list), defaultdict(set), {}
    for host, witness in witnesses.items():
        handovers = {renames.unit(unit): to for unit, to in witness.handovers.items()}
        believed = {renames.unit(unit): owner for unit, owner in _beliefs(host, witness)}
        for unit, owner in (believed | handovers).items():
            if owner == host:
                claims[unit].append(host)
            else:
                hearsay[unit].add(owner)
                if unit in handovers:
                    ceded[unit] = Move(unit, host, owner, ceded=True)
    return claims, hearsay, ceded


def _beliefs(host: str, witness: Witness) -> Iterator[tuple[str, str]]:
    for name, route in witness.routes.items():
        yield from route.units(name).items()
    for name, agent in witness.agents.items():
        yield from agent.route(host).units(name).items()
