"""Adds the losses from a shorter `expire_after` or `keep` to a host's plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fleetspec.contract.host import AgentConfig
from fleetspec.contract.lifetimes import Lifetime
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.inventory import StoredInstance
from fleetspec.planning.observed import Observed
from fleetspec.policy import lifetimes
from fleetspec.review.changes import earlier_name


@dataclass(frozen=True)
class Shortening:
    """An agent of which the wanted release may delete more than the host does now."""

    agent: AgentConfig
    loaded: AgentConfig | None  # None if the host's release lacks the agent
    earlier: tuple[Lifetime, ...]

    @property
    def names(self) -> list[str]:
        """Every TENANT/AGENT under which the host may store its instances, the wanted one first."""
        return [f"{self.agent.tenant}/{n}" for n in (self.agent.name, *self.agent.renamed_from)]


def shortenings(wanted: Iterable[AgentConfig], observed: Observed) -> list[Shortening]:
    loaded = {f"{agent.tenant}/{agent.name}": agent for agent in observed.agents}
    found = []
    for agent in wanted:
        old, new = loaded.get(earlier_name(agent, loaded) or ""), Lifetime.of(agent)
        current = Lifetime.of(old) if old else Lifetime()
        earlier = tuple(dict.fromkeys((*observed.storage.earlier_lifetimes.of(agent), current)))
        if lifetimes.expires_sooner(new, earlier) or lifetimes.may_prune_more(new, earlier):
            found.append(Shortening(agent, old, earlier))
    return found


def add(
    plan: HostPlan, found: Iterable[Shortening], instances: Iterable[StoredInstance], now: float
) -> HostPlan:
    """Only what the earlier lifetimes would have kept counts as a loss."""
    by_agent = defaultdict(list)
    for instance in instances:
        by_agent[f"{instance.tenant}/{instance.agent}"].append(instance)
    expires: list[str] = []
    prunes, deferred, refusals = {}, {}, []
    for change in found:
        own = [each for name in change.names for each in by_agent.get(name, ())]
        if not (own or change.loaded):
            continue
        name, new = change.names[0], Lifetime.of(change.agent)
        deferred[name] = change.earlier
        expired = _expired(own, [new], now) - _expired(own, change.earlier, now)
        expires += expired
        for each in own:
            pruned = lifetimes.to_prune(each.snapshots, [new], now)
            pruned -= lifetimes.to_prune(each.snapshots, change.earlier, now)
            if pruned and each.name not in expired and not each.quarantined:
                prunes[each.name] = len(pruned)
        is_protected = change.agent.protect or (change.loaded and change.loaded.protect)
        # review/changes.py refuses the change itself, when the host's release shows it.
        if expired and is_protected and not plan.refusals:
            refusals.append(
                f"{name}: it is protected, so no apply makes its instances expire; "
                "apply `protect: false` first, in a change of its own"
            )
    return plan.amended(
        pending=bool(deferred),
        refusals=refusals,
        expires=tuple(sorted(expires)),
        prunes=prunes,
        earlier_lifetimes=deferred,
    )


def _expired(
    instances: Sequence[StoredInstance], in_force: Sequence[Lifetime], now: float
) -> set[str]:
    """Return the instances that scheduler/controllers/expiry.py would erase, with their forks."""
    forks: dict[str | None, list[StoredInstance]] = {}
    for instance in instances:
        forks.setdefault(instance.forked_from, []).append(instance)
    expired: set[str] = set()
    for original in forks.get(None, ()):
        family = list(_with_forks(original, forks))
        is_unused = now - original.last_used > lifetimes.expire_after(in_force)
        has_pin = any(info.pinned for each in family for info in each.snapshots)
        if is_unused and not (has_pin or original.quarantined):
            expired.update(e.name for e in family if e.state != "new" and not e.quarantined)
    return expired


def _with_forks(
    instance: StoredInstance, forks: Mapping[str | None, list[StoredInstance]]
) -> Iterator[StoredInstance]:
    yield instance
    for fork in forks.get(instance.name, ()):
        yield from _with_forks(fork, forks)
