"""Builds the configuration, files and secret references that each host should have."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from fleetspec.contract import access, layout, write_log
from fleetspec.contract import host as contract
from fleetspec.contract.groups import secret_path
from fleetspec.contract.host import AgentConfig, Artifacts, HostConfig, Route, TenantConfig
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.contract.users import SHARD_KEYS, SHARDS
from fleetspec.placement.lock import Placement
from fleetspec.policy import egress
from fleetspec.render import failover, groups, peers, services, shares
from fleetspec.render.templates import Templates
from fleetspec.spec import Agent, Fleet, Host, SecretRef, Tenant
from fleetspec.spec.conversion import by_name
from fleetspec.spec.fleet import instance_name
from fleetspec.spec.model import prices
from fleetspec.spec.model.hosts import PEER_ADDRESS, Backup


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class HostState:
    """A host's configuration, either rendered from the spec or observed on the host."""

    config: HostConfig
    agents: Mapping[str, AgentConfig]  # by TENANT/AGENT


@dataclass(frozen=True)
class DesiredHost(HostState):
    agents: dict[str, AgentConfig] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)  # by path in the release
    secrets: dict[str, SecretRef] = field(default_factory=dict)  # by path in the release

    @property
    def artifacts(self) -> tuple[str, ...]:
        """The host's artifacts, except the libraries, whose name depends on its Python."""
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
    """Render every host. `images` maps each image's name to its artifact.

    With `coming`, hosts also get all that they need to take their instances under that placement.
    """
    templates = Templates(fleet.firecracker.version)
    placements = [placement, *filter(None, [coming])]
    hosts = {name: _bare_host(fleet, h, artifacts, templates) for name, h in fleet.hosts.items()}
    hosts_by_tenant, realms = dict[str, set[str]](), dict[str, set[str]]()
    for tenant in fleet.tenants.values():
        weights = [Counter[str]() for _ in placements]  # an instance weighs SHARDS
        routes = {}
        for agent in tenant.agents.values():
            shared = _agent_config(fleet, agent, images)
            routes[agent.id] = route = _route(agent, placement)
            placed = [_keys_by_host(_route(agent, each)) for each in placements]
            for host in failover.standbys(fleet, agent):
                placed[0].setdefault(host, [])
            per_user = _per_user(agent, route, placed)
            for host in dict.fromkeys(host for each in placed for host in each):
                keys = () if agent.per_user else tuple(placed[0].get(host, ()))
                config = msgspec.structs.replace(shared, keys=keys, per_user=per_user.get(host))
                _add_agent(hosts[host], agent, config, templates)
            size = agent.per_user.max if agent.per_user else SHARDS
            for weight, each in zip(weights, placed, strict=True):
                weight.update({host: len(keys) * size for host, keys in each.items()})
        budgets = [shares.divide_budget(tenant.budget, weight) for weight in weights]
        for host in dict.fromkeys(host for each in budgets for host in each):
            _add_tenant(hosts[host], tenant, shares.largest(b.get(host, {}) for b in budgets))
        own = hosts_by_tenant[tenant.name] = peers.hosts_of(tenant, routes)
        if fleet.ingress and (tenant.clients or fleet.failover) and routes and len(own) > 1:
            realms[tenant.name] = own
            for host in sorted(own):
                _add_forwarding(hosts[host], tenant, routes)
    for name, operator in fleet.operators.items():
        own = set(hosts)
        if operator.tenants:
            own = set[str]().union(*(hosts_by_tenant[each] for each in operator.tenants))
        if len(own) > 1:
            realms[access.operator_realm(name)] = own
        for host in own:
            hosts[host].config.operators[name] = by_name(contract.Operator, operator)
            hosts[host].secrets.update(peers.operator_secrets(name, operator))
    return {name: _finished(fleet, desired, realms) for name, desired in hosts.items()}


def _finished(fleet: Fleet, host: DesiredHost, realms: Mapping[str, set[str]]) -> DesiredHost:
    """Add the settings that depend on all of the host's agents, and the host's own file."""
    config, artifacts = host.config, host.config.artifacts
    if not any(groups.needs_clients(agent.group) for agent in host.agents.values()):
        artifacts = msgspec.structs.replace(artifacts, stores="")
    if not fleet.backup:
        artifacts = msgspec.structs.replace(artifacts, bucket="")
    others, addresses = peers.config(fleet, config.host, realms), _fleet_addresses(fleet, host)
    config = msgspec.structs.replace(
        config,
        artifacts=artifacts,
        peers=others,
        fleet_addresses=addresses,
        failover=failover.config(fleet, config.host, host.agents),
    )
    fields = msgspec.to_builtins(config, order="deterministic")
    if config.failover is None:
        del fields["failover"]
    host.files[layout.HOST_FILE] = _json(fields)
    return replace(host, config=config)


def _fleet_addresses(fleet: Fleet, host: DesiredHost) -> tuple[str, ...]:
    """Only wildcard and network rules need the addresses, so most hosts ignore a new server."""
    rules = {rule for agent in host.agents.values() for rule in agent.egress}
    targets = (egress.parse(rule).target for rule in rules)
    if all(isinstance(target, str) and not target.startswith("*.") for target in targets):
        return ()
    return tuple(sorted({a for h in fleet.hosts.values() for a in (h.address, h.peer_address)}))


def _bare_host(fleet: Fleet, host: Host, artifacts: Artifacts, templates: Templates) -> DesiredHost:
    runtime, runtime_files = templates.runtime(host.storage.path, artifacts)
    tracing, tls = fleet.tracing, fleet.ingress.tls if fleet.ingress else None
    config = HostConfig(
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
        ingress=_ingress(fleet, host),
        metrics=_metrics(fleet, host),
        backup=_backup(fleet.backup) if fleet.backup else None,
        alert_format=fleet.alert_format,
        prices=prices.complete(fleet.prices),
        tracing=by_name(contract.TracingConfig, tracing, headers=tuple(tracing.headers))
        if tracing
        else None,
    )
    desired = DesiredHost(config)
    for path, content in runtime_files.items():
        desired.files[path] = File(content, 0o755 if path == layout.LAUNCHER else 0o644)
    for name, content in templates.vm_files(PROBE_BOOT, (), contract.Limits()).items():
        desired.files[f"{layout.PROBE_DIR}/{name}"] = File(content)
    desired.secrets.update(fleet.alert_secrets)
    for index, reference in enumerate(fleet.tracing_secrets):
        desired.secrets[f"{layout.TRACING_HEADERS_DIR}/{index}"] = reference
    if tls:
        desired.secrets[layout.TLS_CERT_FILE], desired.secrets[layout.TLS_KEY_FILE] = tls
    if backup := desired.config.backup:
        desired.secrets.update(zip(backup.key_files, fleet.backup_keys, strict=True))
    return desired


def _ingress(fleet: Fleet, host: Host) -> contract.IngressConfig | None:
    if (given := fleet.ingress) is None:
        return None
    address = f"[{host.address}]" if ":" in host.address else host.address
    url = given.public_url or (given.tls and f"https://{address}:{given.port}")
    public_url = url.replace("{host}", host.name) if url else None
    return by_name(contract.IngressConfig, given, tls=bool(given.tls), public_url=public_url)


def _metrics(fleet: Fleet, host: Host) -> contract.MetricsConfig | None:
    if (given := fleet.metrics) is None:
        return None
    address = host.peer_address if given.address == PEER_ADDRESS else given.address
    return by_name(contract.MetricsConfig, given, address=address)


def _backup(given: Backup) -> contract.BackupConfig:
    return by_name(contract.BackupConfig, given, session_token=given.session_token is not None)


def _agent_config(fleet: Fleet, agent: Agent, images: Mapping[str, str]) -> AgentConfig:
    """Return the settings that are the same on every host, with no instances."""
    group, canary = groups.config(agent, images), agent.canary

    def boot(name: str, own_env: Mapping[str, str]) -> contract.Boot:
        image = fleet.images[name]
        env = dict(own_env) | groups.environment(group) | services.environment(agent)
        env |= {write_log.VARIABLE: "1"} if agent.write_log else {}
        from_image = {"command": image.command, "workdir": image.workdir, "start": image.start}
        return by_name(contract.Boot, agent, image=images[name], env=env, **from_image)

    on_demand = None
    if given := agent.on_demand:
        boots = {name: boot(name, env) for name, env in given.images.items()}
        on_demand = by_name(contract.OnDemand, given, images=boots, sizes=dict(given.sizes))
    return by_name(
        AgentConfig,
        agent,
        format=contract.FORMAT,
        keys=(),
        per_user=None,
        on_demand=on_demand,
        boot=boot(agent.image, agent.env),
        canary=by_name(contract.Canary, canary, boot=boot(canary.image, canary.env))
        if canary
        else None,
        secrets=tuple(agent.secrets),
        group=group,
        services=services.services(agent),
        risk=services.policy(agent),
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


def _per_user(
    agent: Agent, route: Route, placed: list[dict[str, list[str]]]
) -> dict[str, contract.PerUser]:
    if (given := agent.per_user) is None:
        return {}
    sizes = ({host: len(shards) for host, shards in each.items()} for each in placed)
    owners = tuple(route.owners.values())
    budget = by_name(contract.UserBudget, given.budget) if given.budget else None
    return {
        host: by_name(contract.PerUser, given, max=share, owners=owners, budget=budget)
        for host, share in shares.largest(shares.divide(given.max, each) for each in sizes).items()
    }


def _add_agent(host: DesiredHost, agent: Agent, config: AgentConfig, templates: Templates) -> None:
    host.agents[agent.id] = config
    directory = layout.agent_dir(agent.tenant, agent.name)
    host.files[f"{directory}/{layout.AGENT_FILE}"] = _agent_file(config)
    for name, content in templates.vm_files(config.boot, config.egress, config.limits).items():
        host.files[f"{directory}/{name}"] = File(content)
    for size in config.on_demand.sizes if config.on_demand else ():
        boot = config.boot_with(contract.Choices(size=size))
        sized = templates.vm_files(boot, config.egress, config.limits)
        for name in (layout.JAILER_FILE, layout.VM_FILE):
            host.files[f"{directory}/{layout.size_dir(size)}/{name}"] = File(sized[name])
    host.secrets.update(agent.service_secrets)
    for name, reference in agent.secrets.items():
        host.secrets[f"{layout.agent_secrets_dir(agent.tenant, agent.name)}/{name}"] = reference
    for name, reference in agent.group_secrets.items():
        host.secrets[secret_path(agent.tenant, agent.name, name)] = reference


def _add_tenant(host: DesiredHost, tenant: Tenant, budget: dict[str, int]) -> None:
    for index, reference in enumerate(tenant.keys):
        host.secrets[f"{layout.tenant_keys_dir(tenant.name)}/{index}"] = reference
    host.secrets.update(tenant.approver_secrets)
    own = {"budget": contract.Budget(**budget), "approvers": services.approvers(tenant)}
    config = msgspec.structs.replace(_for_callers(host, tenant), **own)
    if config != TenantConfig():
        host.config.tenants[tenant.name] = config


def _add_forwarding(host: DesiredHost, tenant: Tenant, routes: Mapping[str, Route]) -> None:
    host.config.tenants.setdefault(tenant.name, _for_callers(host, tenant))
    host.config.routes.update(routes)
    host.secrets.update(peers.secrets(tenant))


def _for_callers(host: DesiredHost, tenant: Tenant) -> TenantConfig:
    """Give the host the tokens of the tenant's clients, and return what its ingress needs."""
    clients = {}
    for name, client in tenant.clients.items():
        clients[name] = by_name(contract.Client, client, tokens=len(client.tokens))
        for index, reference in enumerate(client.tokens):
            host.secrets[f"{layout.client_tokens_dir(tenant.name, name)}/{index}"] = reference
    is_public = any(agent.public_ports for agent in tenant.agents.values())
    return TenantConfig(clients=clients, has_public_ports=is_public)


def _agent_file(config: AgentConfig) -> File:
    """Later keys are omitted at their defaults, so specs without them keep their bytes."""
    fields = msgspec.to_builtins(config, order="deterministic")
    for key in ("canary", "fixed_port", "on_demand", "self_service", "public_ports", "write_log"):
        if not fields[key]:
            del fields[key]
    if config.risk and not config.risk.classifier:
        del fields["risk"]["classifier"]
    for rule in fields["risk"]["rules"] if config.risk else ():
        for key in ("command", "writes"):
            if rule[key] is None:
                del rule[key]
    if config.suspend.unresponsive_after == contract.UNRESPONSIVE_SECONDS:
        del fields["suspend"]["unresponsive_after"]
    if config.suspend.ready_for == contract.READY_SECONDS:
        del fields["suspend"]["ready_for"]
    if config.suspend.cold_after is None:
        del fields["suspend"]["cold_after"]
    if not config.hooks.replay:
        del fields["hooks"]["replay"]
    if not config.suspend.auto:
        del fields["suspend"]["auto"], fields["suspend"]["delay_budget"]
    if config.per_user and not config.per_user.budget:
        del fields["per_user"]["budget"]
    return _json(fields)


def _json(value: object) -> File:
    return File(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
