"""Stores the units that changed hosts since the release was written. Its write commits a move."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from fleetspec.contract import instance_keys
from fleetspec.contract.record import Record
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent, Release


class _File(Record, frozen=True, kw_only=True):
    format: int = 1
    owners: dict[str, str]


class Handovers:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.owners = msgspec.json.decode(path.read_bytes(), type=_File).owners
        except FileNotFoundError:
            self.owners = {}
        except ValueError:
            message = f"{path} cannot be read, and says which instances have moved; put it back"
            raise OperationError("damaged", message) from None

    def commit(self, owners: Mapping[str, str]) -> None:
        """Write the owners. It blocks, so that nothing changes after the caller's last check."""
        files.replace(self._path, msgspec.json.encode(_File(owners=dict(owners))))
        self.owners = dict(owners)

    def over(self, release: Release) -> Release:
        """Return the release with the new owners in it."""
        by_agent: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for unit, owner in self.owners.items():
            tenant, agent, key = [*unit.split("/"), ""][:3]
            by_agent[tenant, agent][key] = owner
        agents, routes = dict(release.agents), dict(release.host.routes)
        for (tenant, name), agent_now in release.agents.items() if by_agent else ():
            names = (*agent_now.config.renamed_from, name)
            if moved := {k: to for each in names for k, to in by_agent[tenant, each].items()}:
                agents[tenant, name] = _with_owners(agent_now, release.host.host, moved)
                if route := routes.get(f"{tenant}/{name}"):
                    owners = {key: moved.get(key, owner) for key, owner in route.owners.items()}
                    routes[f"{tenant}/{name}"] = msgspec.structs.replace(route, owners=owners)
        config = msgspec.structs.replace(release.host, routes=routes)
        return replace(release, agents=agents, host=config)


def _with_owners(agent: Agent, host: str, moved: Mapping[str, str]) -> Agent:
    config = agent.config
    owners = config.route(host).owners
    if config.per_user:
        shards = tuple(moved.get(shard, owner) for shard, owner in owners.items())
        per_user = msgspec.structs.replace(config.per_user, owners=shards)
        return replace(agent, config=msgspec.structs.replace(config, per_user=per_user))
    moved = {instance_keys.current(key, owners): owner for key, owner in moved.items()}
    keys = tuple(key for key, owner in {**owners, **moved}.items() if owner == host)
    return replace(agent, config=msgspec.structs.replace(config, keys=keys))
