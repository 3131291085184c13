"""Resolves tenants and agents: blueprints, references, and whether a host can run each agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fleetspec.contract.host import DEFAULT_PORT, Hooks, Limits, Size
from fleetspec.contract.write_log import LogPolicy
from fleetspec.spec.context import TENANT, Context, frozen, written
from fleetspec.spec.conversion import by_name
from fleetspec.spec.fleet import Agent, Canary, Client, Host, Image, OnDemand, Tenant
from fleetspec.spec.groups import check_prefixes, resolve_stores
from fleetspec.spec.hosts import select_hosts
from fleetspec.spec.model import callers
from fleetspec.spec.model import tenants as model
from fleetspec.spec.model.quantities import format_size
from fleetspec.spec.policies import Policies, default_snapshots
from fleetspec.spec.problems import left_blank, shown
from fleetspec.spec.services import approver_secrets, classifier_secrets, service_secrets
from fleetspec.spec.tree import KeyPath

MAX_EXTENDS = 16

_MULTIPLES = ("count", "per_user", "on_demand")  # the ways to have several instances


@dataclass
class _Settings:
    """An agent's or a blueprint's keys, with the place where each was written."""

    values: dict[str, Any]
    origins: dict[str, KeyPath] = field(default_factory=dict)
    intact: bool = True  # false if an error elsewhere may have taken a key away

    def overridden(self, given: model.Blueprint, at: KeyPath, *, intact: bool) -> "_Settings":
        own = written(given)
        origins = {name: (*at, name) for name in own}
        if "env" in own:
            own["env"] = self.values["env"] | given.env
        if "secrets" in own:
            placed = {name: (s, (*at, "secrets", name)) for name, s in given.secrets.items()}
            own["secrets"] = self.values["secrets"] | placed
        for key in own.keys() & {"hooks", "limits"}:
            own[key] = self.values[key].model_copy(update=written(own[key]))
        if any(getattr(given, key) for key in _MULTIPLES):
            own |= {key: getattr(given, key) for key in _MULTIPLES}
        return _Settings(self.values | own, self.origins | origins, self.intact and intact)


@dataclass
class TenantResolver:
    context: Context
    hosts: Mapping[str, Host]
    images: Mapping[str, Image]
    policies: Policies

    def __post_init__(self) -> None:
        self.report, self.document = self.context.report, self.context.document
        self.defaults = dict(model.Agent())
        self.blueprints: dict[str, _Settings] = {}
        self.selections: dict[object, tuple[str, ...]] = {}
        self.instances = 0

    def resolve(self) -> Mapping[str, Tenant]:
        check_prefixes(self.context)
        for name in self.document.blueprints:
            self.blueprint(name, ())
        tenants = self.document.tenants
        return frozen((name, self.tenant(name, given)) for name, given in tenants.items())

    def blueprint(self, name: str, chain: tuple[str, ...]) -> _Settings:
        if name not in self.blueprints:
            given = self.document.blueprints[name]
            self.blueprints[name] = self.settings(given, ("blueprints", name), (*chain, name))
        return self.blueprints[name]

    def settings(self, given: model.Blueprint, at: KeyPath, chain: tuple[str, ...]) -> _Settings:
        base = _Settings(self.defaults, intact=not given.extends)
        place = (*at, "extends")
        if given.extends in chain:
            cycle = " -> ".join((*chain[chain.index(given.extends) :], given.extends))
            self.report.add(place, f"`extends` goes in a cycle ({cycle}); break it")
        elif given.extends and len(chain) > MAX_EXTENDS:
            self.report.add(place, f"`extends` goes more than {MAX_EXTENDS} deep; flatten it")
        elif given.extends and self.context.look_up(
            "blueprints", self.document.blueprints, given.extends, place
        ):
            base = self.blueprint(given.extends, chain)
        is_blank = "write_log" in given.model_fields_set and given.write_log is None
        if is_blank and base.intact and not base.values["write_log"]:  # It clears nothing.
            self.report.add((*at, "write_log"), left_blank("write_log"))
        if len(ways := [key for key in _MULTIPLES if getattr(given, key)]) > 1:
            message = f"`{ways[0]}` and `{ways[1]}` exclude each other; keep one"
            self.report.add((*at, ways[0]), message)
        for image in given.on_demand.images if given.on_demand else ():
            self.context.look_up("images", self.images, image, (*at, "on_demand", "images"))
        references: tuple[tuple[str, str, Mapping[str, object]], ...] = (
            ("image", "images", self.images),
            ("suspend", "suspend_policies", self.policies.suspend),
            ("snapshots", "snapshot_policies", self.policies.snapshots),
            ("risk", "risk_policies", self.policies.risk),
            ("consistency_group", "consistency_groups", self.document.consistency_groups),
        )
        for key, section, known in references:
            if name := getattr(given, key):
                self.context.look_up(section, known, name, (*at, key))
        if given.canary:
            self.context.look_up(
                "images", self.images, given.canary.image, (*at, "canary", "image")
            )
        return base.overridden(given, at, intact=not self.report.is_damaged(*at))

    def tenant(self, name: str, given: model.Tenant) -> Tenant:
        at = ("tenants", name)
        if not given.key:
            self.report.add((*at, "key"), "the list of keys is empty; give at least one")
        selector = (given.hosts.group, *given.hosts.labels.items())
        hosts = self.selections[selector] = self.selections.get(selector) or select_hosts(
            self.context, self.hosts, given.hosts, (*at, "hosts")
        )
        agents = [self.agent(name, given, agent, hosts) for agent in given.agents]
        self.check_names(name, given)
        resolved = frozen((agent.name, agent) for agent in agents)
        if given.budget:
            self.check_budget(given.budget, resolved, (*at, "budget"))
        keys = (self.context.secret(key, (*at, "key", n), name) for n, key in enumerate(given.key))
        return Tenant(
            name=name,
            keys=tuple(replace(key, is_tenant_key=True) for key in keys),
            hosts=hosts,
            agents=resolved,
            budget=given.budget,
            clients=frozen((key, self.client(name, key, c)) for key, c in given.clients.items()),
            approvers=frozen(given.approvers.items()),
            approver_secrets=approver_secrets(self.context, name),
        )

    def client(self, tenant: str, name: str, given: callers.Client) -> Client:
        at = ("tenants", tenant, "clients", name, "tokens")
        if not given.tokens:
            self.report.add(at, "the list of tokens is empty; give at least one")
        tokens = (self.context.secret_text(t, (*at, n), tenant) for n, t in enumerate(given.tokens))
        if not given.scopes:
            self.report.add((*at[:-1], "scopes"), "the list of scopes is empty; give at least one")
        agents, scopes = tuple(sorted(set(given.agents))), tuple(sorted(set(given.scopes)))
        return Client(tuple(tokens), agents, scopes, given.rate)

    def agent(self, tenant: str, owner: model.Tenant, name: str, hosts: Sequence[str]) -> Agent:
        at = ("tenants", tenant, "agents", name)
        settings = self.settings(owner.agents[name], at, ())
        values = dict(settings.values)
        del values["extends"]
        if values["image"] is None and settings.intact:
            self.report.add(at, f"{tenant}/{name} has no `image`; name one of `images`")
        services = self.document.services | owner.services if values["services"] else {}
        values.update(
            env=self.environment(tenant, values["image"], settings),
            canary=self.canary(tenant, settings) if values["canary"] else None,
            per_user=values["per_user"] or values["on_demand"],
            on_demand=self.on_demand(tenant, settings) if values["on_demand"] else None,
            write_log=by_name(LogPolicy, values["write_log"]) if values["write_log"] else None,
            self_service=tuple(sorted(set(values["self_service"]))),
            public_ports=tuple(sorted(set(values["public_ports"]))),
            fixed_port="port" in settings.origins and values["port"] == DEFAULT_PORT,
            secrets=frozen(
                (key, self.context.secret(secret, place, tenant))
                for key, (secret, place) in values["secrets"].items()
            ),
            hooks=Hooks(**{hook: command for hook, command in values["hooks"] if command}),
            suspend=self.policies.suspend.get(values["suspend"]),
            snapshots=self.policies.snapshots.get(values["snapshots"], default_snapshots()),
            limits=Limits(**dict(values["limits"])),
            egress=tuple(sorted(set(values["egress"]))),
            services=frozen((key, services[key]) for key in values["services"] if key in services),
            service_secrets={
                **service_secrets(self.context, tenant, values["services"]),
                **classifier_secrets(self.context, tenant, values["risk"]),
            },
            risk_name=values["risk"],
            risk=self.policies.risk.get(values["risk"]),
            consistency_group=self.document.consistency_groups.get(values["consistency_group"]),
            stores=resolve_stores(self.context, tenant, values["consistency_group"]),
        )
        agent = Agent(tenant=tenant, name=name, **values)
        self.check_services(agent, settings, at)
        if settings.intact and hosts and not self.report.is_damaged("hosts"):
            self.check_fit(agent, hosts, settings, at)
        before, self.instances = self.instances, self.instances + (agent.count or 1)
        if before <= model.MAX_INSTANCES < self.instances:
            limit = f"{model.MAX_INSTANCES:,}"
            self.report.add(at, f"the fleet has over {limit} instances; split it, or lower `count`")
        return agent

    def environment(self, tenant: str, image: str, settings: _Settings) -> Mapping[str, str]:
        env = {**(self.images[image].env if image in self.images else {}), **settings.values["env"]}
        for variable, (_, place) in settings.values["secrets"].items():
            if variable in env:
                self.report.add(place, f"`{variable}` is in both `env` and `secrets`; keep one")
        return frozen((key, value.replace(TENANT, tenant)) for key, value in env.items())

    def canary(self, tenant: str, settings: _Settings) -> Canary:
        values, at = settings.values, settings.origins["canary"]
        given: model.Canary = values["canary"]
        if given.image == values["image"]:
            message = f"the agent already has the image `{given.image}`; remove `canary`"
            self.report.add((*at, "image"), message)
        if count := values["count"]:
            for key in sorted(set(given.keys) - set(map(str, range(1, count + 1)))):
                message = f"there is no instance {shown(key)}; write numbers from 1 to {count}"
                self.report.add((*at, "keys"), message)
        elif values["on_demand"]:
            self.report.add(
                at, "applications choose an image; list it in `on_demand.images` instead"
            )
        elif settings.intact and not values["per_user"]:
            self.report.add(at, "a canary needs several instances; add `per_user` or `count`")
        env = self.environment(tenant, given.image, settings)
        return Canary(given.image, env, given.share or 0.0, tuple(sorted(set(given.keys))))

    def on_demand(self, tenant: str, settings: _Settings) -> OnDemand:
        values = settings.values
        given: model.OnDemand = values["on_demand"]
        names = filter(None, {values["image"], *given.images})
        sizes = (
            (name, Size(**{key: amount or values[key] for key, amount in size}))
            for name, size in given.sizes.items()
        )
        images = frozen((name, self.environment(tenant, name, settings)) for name in names)
        return OnDemand(images, frozen(sizes), given.max_lifetime)

    def check_services(self, agent: Agent, settings: _Settings, at: KeyPath) -> None:
        names, used = self.report.source.names, settings.values["services"]
        if used:
            place = settings.origins["services"]
            known = names("services") | names("tenants", agent.tenant, "services")
            for service in used:
                self.context.expect(service, known, "services", place)
            if not settings.values["risk"] and settings.intact:
                self.report.add(place, f"{agent.id} has services but no risk policy; add `risk`")
        if not settings.intact:
            return
        if agent.self_service and not settings.values["risk"]:
            message = f"{agent.id} asks through the gateway, which needs a policy; add `risk`"
            self.report.add(settings.origins["self_service"], message)
        approvers = names("tenants", agent.tenant, "approvers")
        for tier in agent.risk.tiers.values() if agent.risk else ():
            if tier.approval and tier.approval.by not in approvers:
                self.report.add(
                    at,
                    f"the risk policy of {agent.id} needs approval by `{tier.approval.by}`; "
                    f"add them under the `approvers` of {agent.tenant}",
                )

    def check_fit(
        self, agent: Agent, names: Sequence[str], settings: _Settings, at: KeyPath
    ) -> None:
        if any(self.hosts[name].can_run(agent) for name in names):
            return
        hosts = [self.hosts[name] for name in names]
        cause = "none has its vcpus, memory and disk together"
        for resource, spell in (("memory", format_size), ("vcpus", str), ("disk", format_size)):
            most, largest = max((getattr(host.capacity, resource), host.name) for host in hosts)
            if (wanted := getattr(agent.largest, resource)) > most:
                asked = f"it asks for {spell(wanted)} of {resource}"
                cause = f"{asked} and the largest, {largest}, has {spell(most)}"
                at = settings.origins.get(resource, at)
                break
        self.report.add(at, f"{agent.id} fits no host: {cause}; ask for less, or add a larger host")

    def check_names(self, tenant: str, given: model.Tenant) -> None:
        at = ("tenants", tenant)
        agents = self.report.source.names(*at, "agents")
        new_names: dict[str, str] = {}
        for name, agent in given.agents.items():
            place = (*at, "agents", name, "renamed_from")
            for earlier in agent.renamed_from:
                if earlier in agents:
                    self.report.add(place, f"`{earlier}` is still an agent; remove one of the two")
                elif new_names.setdefault(earlier, name) != name:
                    message = f"`{new_names[earlier]}` is renamed from `{earlier}` too; keep one"
                    self.report.add(place, message)
        for name, client in given.clients.items():
            for allowed in client.agents:
                self.context.expect(allowed, agents, "agents", (*at, "clients", name, "agents"))
        for name in given.services.keys() & self.document.services.keys():
            first = self.report.source.position("services", name)
            message = f"the service `{name}` is defined twice, first at {first}; rename one"
            self.report.add((*at, "services", name), message)

    def check_budget(self, budget: model.Budget, agents: Mapping[str, Agent], at: KeyPath) -> None:
        declared = sum(len(agent.keys) for agent in agents.values())
        if budget.instances is not None and declared > budget.instances:
            self.report.add(
                (*at, "instances"),
                f"the budget allows {budget.instances} instances but {declared} are declared; "
                "raise it, or lower `count`",
            )
        for agent in agents.values():
            if budget.memory is not None and agent.largest.memory > budget.memory:
                self.report.add(
                    (*at, "memory"),
                    f"{agent.id} could never wake within this budget; "
                    f"raise it to at least {format_size(agent.largest.memory)}",
                )
