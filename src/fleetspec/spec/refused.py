"""The keys that are valid, but that hosts do not carry out. Ignoring one would be worse."""

from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from fleetspec.contract import risk
from fleetspec.policy.intents import HOP_BY_HOP
from fleetspec.spec.context import INSTANCE
from fleetspec.spec.fleet import Agent, Tenant
from fleetspec.spec.model.base import Section
from fleetspec.spec.model.document import Document
from fleetspec.spec.problems import Problem
from fleetspec.spec.tree import KeyPath, Source


def refused_keys(
    document: Document, source: Source, tenants: Mapping[str, Tenant]
) -> tuple[Problem, ...]:
    problems = [
        Problem(
            source.position(*at, "env", name),
            f"`{'.'.join(map(str, at))}.env.{name}` with {INSTANCE} is not carried out, as "
            "instances share a template; read /run/fleetspec/instance in the agent instead",
        )
        for at, section in _sections(document)
        for name, value in vars(section)["env"].items()
        if INSTANCE in value
    ]
    problems += [
        Problem(
            source.position("tenants", name, "clients"),
            f"the clients of {name} have no door to call at; add `ingress`, or remove them",
        )
        for name, tenant in document.tenants.items()
        if tenant.clients and not document.ingress
    ]
    problems += {
        Problem(source.position("tenants", tenant.name, *path), message)
        for tenant in tenants.values()
        for path, message in _unworkable(tenant, has_ingress=document.ingress is not None)
    }
    return tuple(sorted(problems))


def _unworkable(tenant: Tenant, *, has_ingress: bool) -> Iterator[tuple[KeyPath, str]]:
    for name, group in tenant.approvers.items():
        if not group.members:
            yield ("approvers", name), f"`{name}` has no members, so nobody could approve; add one"
        for member, person in group.members.items():
            if person.token and not has_ingress:
                message = f"{member} has a `token`, but no page to use it on; add `ingress`"
                yield ("approvers", name, "members", member), message
    for agent in tenant.agents.values():
        yield from ((("agents", agent.name), f"{agent.id}: {why}") for why in _unguarded(agent))


def _unguarded(agent: Agent) -> Iterator[str]:
    if agent.risk is None:
        return
    if agent.port == risk.DOOR_PORT:
        yield f"its services are on port {risk.DOOR_PORT}; give it another `port`"
    if len(set(map(risk.url_variable, agent.services))) < len(agent.services):
        yield "two of its services differ only in - and _, and so share a variable; rename one"
    for name, service in agent.services.items():
        if urlsplit(service.url).query or urlsplit(service.url).fragment:
            yield f"the `url` of {name} has a query or a fragment; let the agent add that"
        headers = [header.lower() for header in (*service.headers, service.idempotency_header)]
        headers += ["authorization"] * bool(service.bearer)
        if HOP_BY_HOP.intersection(headers) or len(set(headers)) < len(headers):
            yield f"{name} sets a header twice, or one such as Host that HTTP needs; remove it"
    critical = agent.risk.tiers.get("critical")
    for name, tier in agent.risk.tiers.items():
        if tier.review and tier.checkpoint == "none":
            yield f"its {name} tier has nothing to review against; add `checkpoint: vm`"
        if tier.review and tier.review.otherwise == "ask" and not (tier.approval or critical):
            yield f"its {name} tier has nobody to ask; add an `approval`, or a critical tier"


def _sections(document: Document) -> Iterator[tuple[KeyPath, Section]]:
    for name, image in document.images.items():
        yield ("images", name), image
    for name, blueprint in document.blueprints.items():
        yield ("blueprints", name), blueprint
    for name, tenant in document.tenants.items():
        for agent_name, agent in tenant.agents.items():
            yield ("tenants", name, "agents", agent_name), agent
