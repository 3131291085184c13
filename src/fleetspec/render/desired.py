"""What each host should hold. The same inputs always give the same bytes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.groups import GroupConfig, secret_path
from fleetspec.contract.host import (
    UNRESPONSIVE_SECONDS,
    AgentConfig,
    Artifacts,
    BackupConfig,
    Boot,
    Budget,
    Client,
    HostConfig,
    IngressConfig,
    Limits,
    MetricsConfig,
    PerUser,
    Route,
    TenantConfig,
)
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.contract.users import SHARD_KEYS, SHARDS
from fleetspec.placement.lock import Placement
from fleetspec.policy import egress
from fleetspec.render import doors, groups, services, shares
from fleetspec.render.templates import Templates
from fleetspec.spec import Agent, Fleet, Host, SecretRef, Tenant
from fleetspec.spec.fleet import instance_name
from fleetspec.spec.model.hosts import PEER_ADDRESS


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class HostState:
    """What a release tells the scheduler, whether it is wanted or was found on a host."""

    config: HostConfig
    agents: Mapping[str, AgentConfig]  # by TENANT/AGENT


@dataclass(frozen=True)
class DesiredHost(HostState):
    agents: dict[str, AgentConfig] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)  # by path in the release
    secrets: dict[str, SecretRef] = field(default_factory=dict)  # likewise

    @property
    def artifacts(self) -> tuple[str, ...]:
        """All it needs but the libraries, whose name depends on the host's Python."""
        shared = self.config.artifacts
        images = sorted({name for agent in self.agents.values() for name in agent.artifacts})
        return (shared.firecracker, shared.guest, shared.scheduler, *images)


def desired_hosts(
    fleet: Fleet,
    placement: Placement,
    artifacts: Artifacts,
    images: Mapping[str, str],
    coming: Placement | None = None,
) -> dict[str, DesiredHost]:
    """`images` gives the artifact of each image, by the image's name.

    With `coming`, hosts also get all that they need to take their instances under that placement.
    """
    templates, placements = Templates(), [placement, *filter(None, [coming])]
    hosts = {name: _bare_host(fleet, h, artifacts, templates) for name, h in fleet.hosts.items()}
    for tenant in fleet.tenants.values():
        weights = [Counter[str]() for _ in placements]  # each host's instances, in shards' worth
        routes = {}
        for agent in tenant.agents.values():
            group = groups.config(agent, images)
            boot = _boot(fleet, agent, images[agent.image], group)
            routes[agent.id] = route = _route(agent, placement)
            placed = [_keys_by_host(_route(agent, each)) for each in placements]
            per_user = _per_user(agent, route, placed)
            for host in dict.fromkeys(host for each in placed for host in each):
                keys = placed[0].get(host, [])
                config = _agent_config(agent, boot, keys, per_user.get(host), group)
                _add_agent(hosts[host], agent, config, templates)
            size = agent.per_user.max if agent.per_user else SHARDS
            for weight, each in zip(weights, placed, strict=True):
                weight.update({host: len(keys) * size for host, keys in each.items()})
        budgets = [shares.divide_budget(tenant.budget, weight) for weight in weights]
        for host in dict.fromkeys(host for each in budgets for host in each):
            _add_tenant(hosts[host], tenant, shares.largest(b.get(host, {}) for b in budgets))
        for host in doors.of_tenant(fleet, tenant, routes):
            _add_door(hosts[host], tenant, routes)
    return {name: _finished(fleet, desired) for name, desired in hosts.items()}


def _finished(fleet: Fleet, host: DesiredHost) -> DesiredHost:
    config = host.config
    has_stores = any(groups.needs_clients(agent.group) for agent in host.agents.values())
    artifacts = msgspec.structs.replace(
        config.artifacts,
        stores=config.artifacts.stores if has_stores else "",
        bucket=config.artifacts.bucket if fleet.backup else "",
    )
    peers = doors.peers(fleet, config.routes, config.host)
    config = msgspec.structs.replace(
        config, artifacts=artifacts, peers=peers, fleet_addresses=_fleet_addresses(fleet, host)
    )
    host = replace(host, config=config)
    host.files[layout.HOST_FILE] = _json(host.config)
    return host


def _fleet_addresses(fleet: Fleet, host: DesiredHost) -> tuple[str, ...]:
    """Only wildcards and networks need them, so a new server leaves other hosts unchanged."""
    rules = {rule for agent in host.agents.values() for rule in agent.egress}
    targets = (egress.parse(rule).target for rule in rules)
    if all(isinstance(target, str) and not target.startswith("*.") for target in targets):
        return ()
    return tuple(sorted({a for h in fleet.hosts.values() for a in (h.address, h.peer_address)}))


def _bare_host(fleet: Fleet, host: Host, artifacts: Artifacts, templates: Templates) -> DesiredHost:
    runtime, runtime_files = templates.runtime(host.storage.path, artifacts)
    door = fleet.ingress
    desired = DesiredHost(
        HostConfig(
            fleet=fleet.name,
            host=host.name,
            storage=host.storage.path,
            reserve_bytes=host.storage.reserve.amount,
            reserve_fraction=host.storage.reserve.fraction,
            kvm=host.kvm,
            state=host.state,
            firecracker_version=fleet.firecracker.version,
            artifacts=artifacts,
            runtime=runtime,
            ingress=IngressConfig(
                address=door.address, port=door.port, tls=bool(door.tls), keep_alive=door.keep_alive
            )
            if door
            else None,
            metrics=_metrics(fleet, host),
            backup=_backup(fleet),
            alert_format=fleet.alert_format,
        )
    )
    for path, content in runtime_files.items():
        desired.files[path] = File(content, 0o755 if path == layout.LAUNCHER else 0o644)
    for name, content in templates.vm_files(PROBE_BOOT, (), Limits()).items():
        desired.files[f"{layout.PROBE_DIR}/{name}"] = File(content)
    desired.secrets.update(fleet.alert_secrets)
    if door and door.tls:
        desired.secrets[layout.TLS_CERT_FILE], desired.secrets[layout.TLS_KEY_FILE] = door.tls
    if backup := desired.config.backup:
        desired.secrets.update(zip(backup.key_files, fleet.backup_keys, strict=True))
    return desired


def _metrics(fleet: Fleet, host: Host) -> MetricsConfig | None:
    if (given := fleet.metrics) is None:
        return None
    address = host.peer_address if given.address == PEER_ADDRESS else given.address
    return MetricsConfig(address=address, port=given.port)


def _backup(fleet: Fleet) -> BackupConfig | None:
    if (given := fleet.backup) is None:
        return None
    return BackupConfig(
        url=given.url,
        endpoint=given.endpoint,
        region=given.region,
        every=given.every,
        session_token=given.session_token is not None,
        instance_role=given.instance_role,
    )


def _boot(fleet: Fleet, agent: Agent, artifact: str, group: GroupConfig | None) -> Boot:
    image = fleet.images[agent.image]
    return Boot(
        image=artifact,
        command=image.command,
        env=dict(agent.env) | groups.environment(group) | services.environment(agent),
        workdir=image.workdir,
        port=agent.port,
        vcpus=agent.vcpus,
        memory=agent.memory,
        disk=agent.disk,
        start=image.start,
    )


def _route(agent: Agent, placement: Placement) -> Route:
    placed = placement.shards if agent.per_user else placement.instances
    keys = SHARD_KEYS if agent.per_user else agent.keys
    owners = {key: placed[instance_name(agent.id, key)] for key in keys}
    return Route(per_user=agent.per_user is not None, owners=owners)


def _keys_by_host(route: Route) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for key, host in route.owners.items():
        keys[host].append(key)
    return keys


def _per_user(agent: Agent, route: Route, placed: list[dict[str, list[str]]]) -> dict[str, PerUser]:
    if (given := agent.per_user) is None:
        return {}
    sizes = ({host: len(shards) for host, shards in each.items()} for each in placed)
    owners = tuple(route.owners.values())
    return {
        host: PerUser(max=share, expire_after=given.expire_after, owners=owners)
        for host, share in shares.largest(shares.divide(given.max, each) for each in sizes).items()
    }


def _agent_config(
    agent: Agent, boot: Boot, keys: list[str], per_user: PerUser | None, group: GroupConfig | None
) -> AgentConfig:
    return AgentConfig(
        tenant=agent.tenant,
        name=agent.name,
        keys=() if agent.per_user else tuple(keys),
        boot=boot,
        health=agent.health,
        persist=agent.persist,
        hooks=agent.hooks,
        secrets=tuple(agent.secrets),
        suspend=agent.suspend,
        snapshots=agent.snapshots,
        on_incompatible=agent.on_incompatible,
        protect=agent.protect,
        renamed_from=agent.renamed_from,
        per_user=per_user,
        egress=agent.egress,
        wake=agent.wake,
        limits=agent.limits,
        group=group,
        services=services.services(agent),
        risk=services.policy(agent),
    )


def _add_agent(host: DesiredHost, agent: Agent, config: AgentConfig, templates: Templates) -> None:
    host.agents[agent.id] = config
    directory = layout.agent_dir(agent.tenant, agent.name)
    host.files[f"{directory}/{layout.AGENT_FILE}"] = _agent_file(config)
    for name, content in templates.vm_files(config.boot, config.egress, config.limits).items():
        host.files[f"{directory}/{name}"] = File(content)
    host.secrets.update(agent.service_secrets)
    for name, reference in agent.secrets.items():
        host.secrets[f"{layout.agent_secrets_dir(agent.tenant, agent.name)}/{name}"] = reference
    for name, reference in agent.group_secrets.items():
        host.secrets[secret_path(agent.tenant, agent.name, name)] = reference


def _add_tenant(host: DesiredHost, tenant: Tenant, budget: dict[str, int]) -> None:
    for index, reference in enumerate(tenant.keys):
        host.secrets[f"{layout.tenant_keys_dir(tenant.name)}/{index}"] = reference
    host.secrets.update(tenant.approver_secrets)
    config = TenantConfig(
        budget=Budget(**budget),
        clients=_add_clients(host, tenant),
        approvers=services.approvers(tenant),
    )
    if config != TenantConfig():
        host.config.tenants[tenant.name] = config


def _add_door(host: DesiredHost, tenant: Tenant, routes: Mapping[str, Route]) -> None:
    host.config.tenants.setdefault(tenant.name, TenantConfig(clients=_add_clients(host, tenant)))
    host.config.routes.update(routes)
    host.secrets.update(doors.secrets(tenant))


def _add_clients(host: DesiredHost, tenant: Tenant) -> dict[str, Client]:
    clients = {}
    for name, client in tenant.clients.items():
        clients[name] = Client(tokens=len(client.tokens), agents=client.agents)
        for index, reference in enumerate(client.tokens):
            host.secrets[f"{layout.client_tokens_dir(tenant.name, name)}/{index}"] = reference
    return clients


def _agent_file(config: AgentConfig) -> File:
    """The default `unresponsive_after` is omitted, so specs without the key keep their bytes."""
    fields = msgspec.to_builtins(config, order="deterministic")
    if config.suspend.unresponsive_after == UNRESPONSIVE_SECONDS:
        del fields["suspend"]["unresponsive_after"]
    return _json(fields)


def _json(value: object) -> File:
    return File(msgspec.json.format(msgspec.json.encode(value, order="deterministic")) + b"\n")
