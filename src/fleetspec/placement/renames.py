"""Tracks renamed agents, and the first instance of one that gains or loses `count`."""

from fleetspec.contract import instance_keys
from fleetspec.contract.names import split_name
from fleetspec.spec.fleet import Fleet, instance_name


class Renames:
    def __init__(self, fleet: Fleet) -> None:
        self._agents = fleet.renames
        self._first_keys = {agent.id: agent.keys[:1] for agent in fleet.agents()}

    def unit(self, earlier: str) -> str:
        """Return the current name of an instance or a shard."""
        tenant, name, key = split_name(earlier)
        agent = self._agents.get(f"{tenant}/{name}", f"{tenant}/{name}")
        return instance_name(agent, instance_keys.current(key, self._first_keys.get(agent, ())))
