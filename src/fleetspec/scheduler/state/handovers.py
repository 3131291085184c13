"""Stores the units that changed hosts since the release was written. Its write commits a move."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from fleetspec.contract import instance_keys
from fleetspec.contract.host import Budget, FailoverConfig
from fleetspec.contract.names import split_name
from fleetspec.contract.record import Record
from fleetspec.contract.users import SHARDS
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
            tenant, agent, key = split_name(unit)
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
        changed = replace(release, agents=agents, host=config)
        return _with_shares(changed, config.failover) if config.failover and by_agent else changed


def _with_shares(release: Release, failover: FailoverConfig) -> Release:
    """Raise the host's share of each limit to match the units that it has taken over."""
    config, agents, tenants = release.host, dict(release.agents), dict(release.host.tenants)
    own, total = Counter[str](), Counter[str]()
    for name, route in config.routes.items():
        tenant, _, agent = name.partition("/")
        count, most = list(route.owners.values()).count(config.host), failover.maxima.get(name)
        own[tenant] += count * (most or SHARDS)
        total[tenant] += len(route.owners) * (most or SHARDS)
        if most and (given := agents.get((tenant, agent))) and (users := given.config.per_user):
            users = msgspec.structs.replace(
                users, max=max(users.max, math.ceil(most * count / SHARDS))
            )
            enlarged = msgspec.structs.replace(given.config, per_user=users)
            agents[tenant, agent] = replace(given, config=enlarged)
    for tenant in failover.budgets.keys() & tenants.keys() & (+own).keys():
        given_shares = msgspec.structs.asdict(tenants[tenant].budget)
        shares = {
            key: max(given_shares[key] or 0, math.ceil(limit * own[tenant] / total[tenant]))
            for key, limit in msgspec.structs.asdict(failover.budgets[tenant]).items()
            if limit is not None
        }
        tenants[tenant] = msgspec.structs.replace(tenants[tenant], budget=Budget(**shares))
    return replace(release, agents=agents, host=msgspec.structs.replace(config, tenants=tenants))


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
