"""Rejects a well-formed spec that hosts could not carry out."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from fleetspec.contract import risk, workspace
from fleetspec.contract.host import NO_PORT
from fleetspec.policy.intents import HOP_BY_HOP
from fleetspec.spec.context import INSTANCE, Context
from fleetspec.spec.fleet import Agent, Fleet
from fleetspec.spec.problems import left_blank
from fleetspec.spec.tree import KeyPath


def check_feasibility(context: Context, fleet: Fleet) -> None:
    document, report = context.document, context.report
    for name, image in document.images.items():
        _check_env(context, image.env, ("images", name))
    for name, blueprint in document.blueprints.items():
        _check_env(context, blueprint.env, ("blueprints", name))
    for name in document.tenants:
        _check_callers(context, name)
    if "failover" in document.model_fields_set and document.failover is None:
        report.add(("failover",), left_blank("failover"))
    for key in ("backup", "ingress") if document.failover else ():
        if not (getattr(document, key) or report.is_damaged(key)):
            report.add(("failover",), f"`failover` needs `{key}`; add that, or remove `failover`")
    for agent in fleet.agents():
        at = ("tenants", agent.tenant, "agents", agent.name)
        _check_env(context, document.tenants[agent.tenant].agents[agent.name].env, at)
        for problem in (*_port_problems(context, agent), *_storage_problems(context, agent)):
            report.add(at, f"{agent.id}: {problem}")
        _check_commands(context, agent)
        for problem in () if report.is_damaged("risk_policies") else _gateway_problems(agent):
            report.add(at, f"{agent.id}: {problem}")


def _check_env(context: Context, env: dict[str, str], at: KeyPath) -> None:
    for name, value in env.items():
        if INSTANCE in value:
            context.report.add(
                (*at, "env", name),
                f"`{'.'.join(map(str, at))}.env.{name}` with {INSTANCE} is not carried out, as "
                "instances share a template; read /run/fleetspec/instance in the agent instead",
            )


def _check_callers(context: Context, name: str) -> None:
    """Check that the tenant's clients and approvers have a way to reach its hosts."""
    tenant, report = context.document.tenants[name], context.report
    lacks_ingress = not (context.document.ingress or report.is_damaged("ingress"))
    if tenant.clients and lacks_ingress:
        message = f"the clients of {name} have no ingress to call; add `ingress`, or remove them"
        report.add(("tenants", name, "clients"), message)
    for group, approvers in tenant.approvers.items():
        at = ("tenants", name, "approvers", group)
        if not (approvers.members or report.is_damaged(*at)):
            report.add(at, f"`{group}` has no members, so nobody could approve; add one")
        for member, person in approvers.members.items():
            if person.token and lacks_ingress:
                message = f"{member} has a `token`, but no page to use it on; add `ingress`"
                report.add((*at, "members", member), message)


def _port_problems(context: Context, agent: Agent) -> Iterator[str]:
    if agent.port == workspace.PORT:
        yield f"its workspace is on port {workspace.PORT}; give it another `port`"
    if agent.port == NO_PORT and agent.health:
        yield "it has `port: none`, so nothing answers its `health`; use the hook `verify`"
    is_damaged = context.report.is_damaged("tenants", agent.tenant, "agents", agent.name)
    if agent.public_ports and not (agent.on_demand or is_damaged):
        yield "only an E2B sandbox has `public_ports`; add `on_demand`, or remove them"


def _storage_problems(context: Context, agent: Agent) -> Iterator[str]:
    is_damaged = context.report.is_damaged("tenants", agent.tenant, "agents", agent.name)
    if agent.hooks.replay and not (agent.write_log or is_damaged):
        yield "its `replay` hook would never run; add `write_log: {}`, or remove the hook"
    if not (context.document.backup or context.report.is_damaged("backup")):
        if agent.write_log and agent.write_log.durable == "bucket":
            yield "its `write_log` has no bucket; add `backup`, or write `durable: host`"
        if agent.suspend and agent.suspend.cold_after:  # An unknown policy leaves it None.
            yield "its `suspend` policy has `cold_after`, but there is no bucket; add `backup`"


def _check_commands(context: Context, agent: Agent) -> None:
    others = [agent.canary.image] if agent.canary else []
    for name in (agent.image, *others, *(agent.on_demand.images if agent.on_demand else ())):
        image, at = context.document.images.get(name), ("images", name)
        is_lacking = image and image.debian and not image.command and agent.port != NO_PORT
        if is_lacking and not context.report.is_damaged(*at):
            message = f"`{name}` has no `command`; add the one that starts the agent"
            context.report.add(at, f"{message}, or give its agents `port: none`")


def _gateway_problems(agent: Agent) -> Iterator[str]:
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
