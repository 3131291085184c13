"""Finds the instances that a release would destroy."""

from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

from fleetspec.contract import instance_keys
from fleetspec.contract.control import InstanceInfo
from fleetspec.contract.host import AgentConfig
from fleetspec.spec.fleet import instance_name

Info = TypeVar("Info", bound=InstanceInfo)


def presumed(host: str, agents: Iterable[AgentConfig]) -> list[InstanceInfo]:
    """When the scheduler does not say, every instance in the host's files may hold state."""
    return [
        InstanceInfo(
            name=instance_name(f"{agent.tenant}/{agent.name}", key),
            tenant=agent.tenant,
            agent=agent.name,
            key=key,
            host=host,
            state="stopped",
            protected=agent.protect,
        )
        for agent in agents
        for key in agent.keys
    ]


def without(
    instances: list[Info], agents: Iterable[AgentConfig], units: Container[str]
) -> list[Info]:
    """Return the instances that belong to none of `units`. A fork belongs to its original's."""
    homes = {(agent.tenant, agent.name): agent for agent in agents}
    by_name = {each.name: each for each in instances}

    def stays(instance: InstanceInfo) -> bool:
        while instance.forked_from in by_name:
            instance = by_name[instance.forked_from]
        home = homes.get((instance.tenant, instance.agent))
        return home is None or home.unit(instance.key) not in units

    return list(filter(stays, instances))


def doomed(instances: Sequence[InstanceInfo], agents: Sequence[AgentConfig]) -> list[InstanceInfo]:
    """Return the instances with state that `agents` do not declare, and their forks."""
    homes = {(agent.tenant, old): agent for agent in agents for old in agent.renamed_from}
    homes |= {(agent.tenant, agent.name): agent for agent in agents}
    with_state = {each.name: each for each in instances if each.state != "new"}

    def has_home(instance: InstanceInfo) -> bool:
        home = homes.get((instance.tenant, instance.agent))
        if home is None:
            return False
        key = instance_keys.current(instance.key, home.keys)
        name = instance_name(f"{home.tenant}/{home.name}", key)
        if name != instance.name and name in with_state:
            return False  # a rename never overwrites
        return instance.forked_from is not None or home.declares(key, instance.host)

    lost = {name for name, instance in with_state.items() if not has_home(instance)}
    while forks := {n for n, each in with_state.items() if each.forked_from in lost} - lost:
        lost |= forks
    return [with_state[name] for name in sorted(lost)]


def mistaken_users(
    instances: Iterable[InstanceInfo], before: Iterable[AgentConfig], after: Iterable[AgentConfig]
) -> list[InstanceInfo]:
    """Return the users with the key 1, who would become the only instance without `per_user`."""
    per_user = {(agent.tenant, agent.name) for agent in before if agent.per_user}
    single = {(a.tenant, name) for a in after if "" in a.keys for name in (a.name, *a.renamed_from)}
    changed = per_user & single
    return [each for each in instances if each.key == "1" and (each.tenant, each.agent) in changed]


def planned(
    destroys: Sequence[str], before: Sequence[InstanceInfo], present: Sequence[InstanceInfo]
) -> list[str]:
    """Return the current names of what a plan destroys, which the release may have renamed."""
    named = set(destroys)
    ids = {each.id for each in before if each.name in named and each.id}
    return [
        each.name
        for each in present
        if each.id in ids or (each.name in named and not each.declared)
    ]


def covers(allowed: str, instance: str) -> bool:
    """`--allow-destroy` takes an instance, or TENANT/AGENT for all of an agent's."""
    return instance == allowed or (allowed.count("/") == 1 and instance.startswith(f"{allowed}/"))
