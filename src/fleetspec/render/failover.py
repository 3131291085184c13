"""Renders what a host needs to take over from another."""

from collections.abc import Mapping

from fleetspec.contract.host import AgentConfig, Budget, FailoverConfig
from fleetspec.placement.placer import need_of, room_of
from fleetspec.spec import Agent, Fleet
from fleetspec.spec.conversion import by_name


def standbys(fleet: Fleet, agent: Agent) -> list[str]:
    """Return the hosts that may take over an agent's instances, and so are given the agent."""
    hosts = (fleet.hosts[name] for name in fleet.tenants[agent.tenant].hosts if fleet.failover)
    return [host.name for host in hosts if host.state == "active" and host.can_run(agent)]


def config(fleet: Fleet, name: str, given: Mapping[str, AgentConfig]) -> FailoverConfig | None:
    """`given` are the host's agents."""
    if fleet.failover is None:
        return None
    host, tenants = (
        fleet.hosts[name],
        [fleet.tenants[t] for t in sorted({a.tenant for a in given.values()})],
    )
    agents = [agent for tenant in tenants for agent in tenant.agents.values()]
    own = (
        agent for agent in agents if agent.id in given and name in fleet.tenants[agent.tenant].hosts
    )
    return FailoverConfig(
        after=fleet.failover.after,
        room=room_of(host),
        needs={agent.id: need_of(agent) for agent in own if host.state == "active"},
        budgets={each.name: by_name(Budget, each.budget) for each in tenants if each.budget},
        maxima={agent.id: agent.per_user.max for agent in agents if agent.per_user},
    )
