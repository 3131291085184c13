"""Assigns a host to each instance. An instance in the lock stays where its state is."""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fleetspec.contract import instance_keys
from fleetspec.contract.host import Need
from fleetspec.contract.users import SHARD_KEYS, SHARDS
from fleetspec.placement.lock import FILE_NAME, Lock, Placement
from fleetspec.spec import Agent, Fleet, Host, Position, Problem, SpecError
from fleetspec.spec.fleet import instance_name
from fleetspec.spec.model.quantities import format_size


@dataclass
class _Load:
    host: Host
    room: int  # for the sizes of disks and memory, overcommitted
    stored: int = 0
    resident: int = 0  # the memory of agents that never sleep
    memory: int = 0  # of all its instances, as if awake

    @property
    def rank(self) -> tuple[float, str]:
        return self.memory / self.host.capacity.memory, self.host.name

    def has_room(self, need: "_Need") -> bool:
        return (
            self.stored + need.stored <= self.room
            and self.resident + need.resident <= self.host.capacity.memory
        )

    def share_with(self, need: "_Need") -> float:
        return (self.memory + need.memory) / self.host.capacity.memory

    def take(self, need: "_Need", count: int = 1) -> None:
        self.stored += need.stored * count
        self.resident += need.resident * count
        self.memory += need.memory * count


@dataclass
class _Need:
    """The resources that each instance or shard of an agent takes on a host."""

    agent: Agent
    hosts: tuple[str, ...]  # those that may take new instances
    stored: int
    resident: int
    memory: int
    unplaced: list[str] = field(default_factory=list)


def place(
    fleet: Fleet, lock: Lock | None = None, *, may_move: bool = False, rebalance: bool = False
) -> Placement:
    """Keep the lock's placement, and put each new instance on the least loaded host with room.

    Instances on a draining or lost host are placed anew. Raises SpecError if one does not fit or,
    unless `may_move`, cannot stay where it is. `rebalance` moves those, and evens out the load.
    """
    return _Placer(fleet, lock, may_move, rebalance).place()


def need_of(agent: Agent) -> Need:
    size, share = agent.largest, _instances_in_unit(agent)
    memory = math.ceil(size.memory * share)
    resident = memory if agent.suspend.idle_after is None else 0
    return Need(stored=memory + math.ceil(size.disk * share), resident=resident)


def room_of(host: Host) -> Need:
    return Need(stored=host.usable_disk * host.storage.overcommit, resident=host.capacity.memory)


class _Placer:
    def __init__(self, fleet: Fleet, lock: Lock | None, may_move: bool, rebalance: bool) -> None:
        self.fleet = fleet
        self.lock = lock or Lock(fleet.name, {}, Placement())
        self.may_move, self.rebalance = may_move, rebalance
        self.loads = {name: _Load(host, room_of(host).stored) for name, host in fleet.hosts.items()}
        self.instances: dict[str, str] = {}
        self.shards: dict[str, str] = {}
        self.queues: dict[tuple[str, ...], list[tuple[float, str]]] = {}
        self.problems: dict[object, Problem] = {}  # one for each cause

    def place(self) -> Placement:
        needs = list(self.needs())
        for need in needs:
            self.keep(need)
        # Those with the least choice go first, then the largest.
        for need in sorted(needs, key=lambda n: (len(n.hosts), -n.resident, -n.stored)):
            self.assign(need)
        if self.problems:
            raise SpecError(self.problems.values())
        needs.sort(key=lambda need: -need.memory)
        while self.rebalance and [need for need in needs if self.even_out(need)]:
            pass
        instances, shards = (dict(sorted(t.items())) for t in (self.instances, self.shards))
        return Placement(instances, shards, *self.earlier_hosts(needs))

    def even_out(self, need: _Need) -> int:
        """Move each unit whose new host would stay less loaded than its old one is."""
        moved, placed = 0, self.shards if need.agent.per_user else self.instances
        for key in _keys(need.agent):
            source = self.loads[placed[instance_name(need.agent.id, key)]]
            roomy = (self.loads[host] for host in need.hosts if self.loads[host].has_room(need))
            target = min(roomy, key=lambda load: load.share_with(need), default=source)
            if target.share_with(need) < source.rank[0]:
                source.take(need, -1)
                self.record(need, key, target.host.name)
                moved += 1
        return moved

    def earlier_hosts(self, needs: list[_Need]) -> tuple[Mapping[str, tuple[str, ...]], ...]:
        """Return the origins and abandoned copies on hosts that are still in the fleet."""
        before, now = self.lock.placement, self.instances | self.shards
        owners, origins, abandoned = before.units, {}, {}
        for agent in (need.agent for need in needs):
            for key in _keys(agent):
                unit, names = instance_name(agent.id, key), _names(agent, key)
                given_up = [host for name in names for host in before.abandoned.get(name, ())]
                had = [owners[name] for name in names if name in owners]
                had += (host for name in names for host in before.origins.get(name, ()))
                if given_up or had:
                    abandoned[unit] = self.others(given_up, now[unit])
                    origins[unit] = self.others(had, now[unit], *given_up)
        return tuple({u: h for u, h in sorted(t.items()) if h} for t in (origins, abandoned))

    def others(self, hosts: list[str], *but: str) -> tuple[str, ...]:
        return tuple(h for h in dict.fromkeys(hosts) if h in self.fleet.hosts and h not in but)

    def needs(self) -> Iterator[_Need]:
        suitable: dict[object, tuple[str, ...]] = {}
        selections: dict[tuple[str, ...], int] = {}
        for tenant in self.fleet.tenants.values():
            selection = selections.setdefault(tenant.hosts, len(selections))
            for agent in tenant.agents.values():
                shape = (selection, size := agent.largest)
                if shape not in suitable:
                    hosts = (self.fleet.hosts[name] for name in tenant.hosts)
                    active = (host for host in hosts if host.state == "active")
                    suitable[shape] = tuple(host.name for host in active if host.can_run(agent))
                need = need_of(agent)
                memory = math.ceil(size.memory * _instances_in_unit(agent))
                yield _Need(agent, suitable[shape], need.stored, need.resident, memory)

    def keep(self, need: _Need) -> None:
        agent, before = need.agent, self.lock.placement
        kind, locked = ("shard", before.shards) if agent.per_user else ("place", before.instances)
        for key in _keys(agent):
            entry = next((name for name in _names(agent, key) if name in locked), None)
            if entry is None:
                need.unplaced.append(key)
                continue
            host = locked[entry]
            obstacle = self.obstacle(need, host)
            known = self.fleet.hosts.get(host)
            if known and known.state != "active":
                need.unplaced.append(key)
            elif not obstacle:
                self.record(need, key, host)
            elif self.may_move or (self.rebalance and known):
                need.unplaced.append(key)
            elif (cause := (host, obstacle)) not in self.problems:
                subject = agent.id if known else host
                move = "move it with `fleetspec lock --rebalance`" if known else "drain it first"
                self.problems[cause] = Problem(
                    self.lock.positions.get(f"{kind} {entry}", Position(FILE_NAME, 1)),
                    f"{entry} has its state on {host}, which {obstacle}; change the spec so that "
                    f"it can stay, {move}, or give up that state with "
                    f"`fleetspec lock --forget {subject}`",
                )

    def obstacle(self, need: _Need, name: str) -> str | None:
        load = self.loads.get(name)
        if load is None:
            return "is no longer in the fleet"
        if name not in self.fleet.tenants[need.agent.tenant].hosts:
            return f"the tenant {need.agent.tenant} no longer selects"
        if not load.host.can_run(need.agent):
            return f"is too small for {need.agent.id}"
        if load.stored + need.stored > load.room:
            return "is now full (see its `capacity.disk` and `storage.overcommit`)"
        if not load.has_room(need):
            return "has too little memory for its agents that never sleep"
        return None

    def record(self, need: _Need, key: str, host: str) -> None:
        self.loads[host].take(need)
        placed = self.shards if need.agent.per_user else self.instances
        placed[instance_name(need.agent.id, key)] = host

    def assign(self, need: _Need) -> None:
        if not need.unplaced:
            return
        if need.hosts not in self.queues:
            self.queues[need.hosts] = sorted(self.loads[host].rank for host in need.hosts)
        queue = self.queues[need.hosts]
        full = []
        placed = 0
        while queue and placed < len(need.unplaced):
            load = self.loads[queue[0][1]]
            if queue[0] != load.rank:  # it has taken more since, perhaps through another queue
                heapq.heapreplace(queue, load.rank)
            elif load.has_room(need):
                self.record(need, need.unplaced[placed], load.host.name)
                placed += 1
            else:
                full.append(heapq.heappop(queue))
        for entry in full:
            heapq.heappush(queue, entry)
        if placed < len(need.unplaced) and need.hosts not in self.problems:
            at = ("tenants", need.agent.tenant, "agents", need.agent.name, "count")
            message = self.why_no_room(need, len(need.unplaced) - placed)
            self.problems[need.hosts] = Problem(self.fleet.position(*at), message)

    def why_no_room(self, need: _Need, left: int) -> str:
        agent = need.agent
        if not need.hosts:
            return f"{agent.id} has no active host to go to; add one, or set one's `state: active`"
        total = f"{SHARDS} shards" if agent.per_user else f"{len(agent.keys)} instances"
        loads = [self.loads[host] for host in need.hosts]
        start = f"{agent.id} does not fit: no room for {left} of its {total}"
        if any(load.stored + need.stored <= load.room for load in loads):
            free = max(load.host.capacity.memory - load.resident for load in loads)
            return (
                f"{start}, as each never sleeps and holds {format_size(need.resident)} of memory, "
                f"and no host has over {format_size(free)} left; let it sleep, or add a host"
            )
        free = max(load.room - load.stored for load in loads)
        return (
            f"{start}, as each may store {format_size(need.stored)} (disk and memory), and no "
            f"host has over {format_size(free)} of disk left, overcommit included; "
            "add a host, ask for less, or raise `storage.overcommit`"
        )


def _instances_in_unit(agent: Agent) -> float:
    return agent.per_user.max / SHARDS if agent.per_user else 1


def _keys(agent: Agent) -> tuple[str, ...]:
    return SHARD_KEYS if agent.per_user else agent.keys


def _names(agent: Agent, key: str) -> list[str]:
    """Return every name that the lock may have for a unit, the current one first."""
    agents = (f"{agent.tenant}/{name}" for name in (agent.name, *agent.renamed_from))
    return [instance_name(name, alias) for name in agents for alias in instance_keys.aliases(key)]
