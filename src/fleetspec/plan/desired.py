"""What each host should hold. The same inputs always give the same bytes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.groups import GroupConfig, secret_path
from fleetspec.contract.host import (
    AgentConfig,
    Artifacts,
    Boot,
    Budget,
    Client,
    HostConfig,
    IngressConfig,
    Limits,
    MetricsConfig,
    PerUser,
    TenantConfig,
)
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.contract.users import SHARDS
from fleetspec.plan import groups, pending, services, shares
from fleetspec.plan.lock import Placement
from fleetspec.plan.placement import SHARD_KEYS
from fleetspec.plan.templates import Templates
from fleetspec.spec import Agent, Fleet, Host, SecretRef, Tenant
from fleetspec.spec.fleet import instance_name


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
    fleet: Fleet, placement: Placement, artifacts: Artifacts, images: Mapping[str, str]
) -> dict[str, DesiredHost]:
    """`images` gives the artifact of each image, by the image's name."""
    templates = Templates()
    hosts = {name: _bare_host(fleet, h, artifacts, templates) for name, h in fleet.hosts.items()}
    for tenant in fleet.tenants.values():
        weights: Counter[str] = Counter()  # each host's instances, in shards' worth
        for agent in tenant.agents.values():
            group = groups.config(agent, images)
            boot = _boot(fleet, agent, images[agent.image], group)
            placed = _keys_by_host(agent, placement)
            per_user = _per_user(agent, placed)
            for host, keys in placed.items():
                config = _agent_config(agent, boot, keys, per_user.get(host), group)
                _add_agent(hosts[host], agent, config, templates)
                weights[host] += len(keys) * (agent.per_user.max if agent.per_user else SHARDS)
        for host, budget in shares.divide_budget(tenant.budget, weights).items():
            _add_tenant(hosts[host], tenant, budget)
    return {name: _finished(desired) for name, desired in hosts.items()}


def _finished(host: DesiredHost) -> DesiredHost:
    if not any(groups.needs_clients(agent.group) for agent in host.agents.values()):
        artifacts = msgspec.structs.replace(host.config.artifacts, stores="")
        host = replace(host, config=msgspec.structs.replace(host.config, artifacts=artifacts))
    host.files[layout.HOST_FILE] = _json(host.config)
    return host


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
            firecracker_version=fleet.firecracker.version,
            artifacts=artifacts,
            runtime=runtime,
            ingress=IngressConfig(address=door.address, port=door.port, tls=bool(door.tls))
            if door
            else None,
            metrics=MetricsConfig(**dict(fleet.metrics)) if fleet.metrics else None,
        )
    )
    for path, content in runtime_files.items():
        desired.files[path] = File(content, 0o755 if path == layout.LAUNCHER else 0o644)
    for name, content in templates.vm_files(PROBE_BOOT, (), Limits()).items():
        desired.files[f"{layout.PROBE_DIR}/{name}"] = File(content)
    if keys := pending.of_host(fleet, host):
        desired.files[pending.FILE_NAME] = _json(keys)
    if fleet.alert_webhook:
        desired.secrets[layout.ALERT_WEBHOOK_FILE] = fleet.alert_webhook
    if door and door.tls:
        desired.secrets[layout.TLS_CERT_FILE], desired.secrets[layout.TLS_KEY_FILE] = door.tls
    return desired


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


def _keys_by_host(agent: Agent, placement: Placement) -> dict[str, list[str]]:
    placed = placement.shards if agent.per_user else placement.instances
    keys = defaultdict(list)
    for key in SHARD_KEYS if agent.per_user else agent.keys:
        keys[placed[instance_name(agent.id, key)]].append(key)
    return keys


def _per_user(agent: Agent, shards: Mapping[str, list[str]]) -> dict[str, PerUser]:
    if agent.per_user is None:
        return {}
    by_shard = sorted((shard, host) for host, own in shards.items() for shard in own)
    owners = tuple(host for _, host in by_shard)
    return {
        host: PerUser(max=share, expire_after=agent.per_user.expire_after, owners=owners)
        for host, share in shares.divide(agent.per_user.max, Counter(owners)).items()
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
    host.files[f"{directory}/{layout.AGENT_FILE}"] = _json(config)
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
    clients = {}
    for name, client in tenant.clients.items():
        clients[name] = Client(tokens=len(client.tokens), agents=client.agents)
        for index, reference in enumerate(client.tokens):
            host.secrets[f"{layout.client_tokens_dir(tenant.name, name)}/{index}"] = reference
    host.secrets.update(tenant.approver_secrets)
    config = TenantConfig(
        budget=Budget(**budget), clients=clients, approvers=services.approvers(tenant)
    )
    if config != TenantConfig():
        host.config.tenants[tenant.name] = config


def _json(value: object) -> File:
    return File(msgspec.json.format(msgspec.json.encode(value, order="deterministic")) + b"\n")
