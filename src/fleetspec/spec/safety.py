"""Refuses a well-formed spec that would leak data or credentials."""

import ipaddress

from fleetspec.contract.groups import PLACE_KEYS
from fleetspec.policy import egress
from fleetspec.spec.context import INSTANCE, TENANT, Context
from fleetspec.spec.credentials import operator_credentials
from fleetspec.spec.fleet import Agent, Fleet
from fleetspec.spec.groups import named_stores
from fleetspec.spec.model.base import Section
from fleetspec.spec.model.services import Service
from fleetspec.spec.model.tenants import Blueprint
from fleetspec.spec.problems import Problem
from fleetspec.spec.transport import is_cleartext, is_loopback
from fleetspec.spec.tree import KeyPath

_OR_INSECURE = "or add `insecure: true` if the network is private"


def check_safety(context: Context, fleet: Fleet) -> None:
    _check_stores(context)
    _check_empty_lists(context)
    _check_listeners(context)
    _check_urls(context)
    _check_secrets(context, fleet)
    for agent in fleet.agents():
        _check_egress(context, agent)


def _check_stores(context: Context) -> None:
    for name, at, store in named_stores(context, *context.document.consistency_groups):
        if context.report.is_damaged(*at):
            continue
        key = PLACE_KEYS.get(store.type, "capture")
        where = "its commands" if store.type == "command" else f"its `{key}`"
        if store.has_one_place and not store.shared:
            context.report.add(
                (*at, key),
                f"the store `{name}` has no {INSTANCE} in {where}, so all instances would "
                f"share data that is never captured, restored or erased; put {INSTANCE} in "
                f"{where}, or add `shared: true` if that is meant",
            )
        elif store.shared and not store.has_one_place:
            context.report.add(
                (*at, "shared"),
                f"the store `{name}` says `shared: true`, but each instance has its own "
                f"place in it; remove `shared`, or write {where} without {INSTANCE}",
            )
        elif store.type == "command" and not (store.shared or store.erase):
            context.report.add(
                at,
                f"the store `{name}` has no `erase`, so it would keep the data of erased "
                f'users and of drills; add erase: [PROGRAM, "{INSTANCE}"]',
            )


def _check_empty_lists(context: Context) -> None:
    """These lists narrow something, so removing the last entry would widen it to everything."""

    def check(section: Section, at: KeyPath, key: str, meaning: str, remedy: str) -> None:
        if key in section.model_fields_set and not getattr(section, key):
            message = f"`{key}` is empty, which would mean {meaning}; {remedy}"
            context.report.add((*at, key), f"{message}, or leave the key out if that is meant")

    for name, tenant in context.document.tenants.items():
        check(tenant.hosts, ("tenants", name, "hosts"), "group", "every group", "name one")
        for client_name, client in tenant.clients.items():
            at = ("tenants", name, "clients", client_name)
            check(client, at, "agents", f"every agent of {name}", "name one, remove the client")
    for name, operator in context.document.operators.items():
        check(operator, ("operators", name), "tenants", "every tenant", "name one")
    for name, rule in context.document.review.items():
        check(rule, ("review", name), "tenants", "every tenant", "name one")


def _check_listeners(context: Context) -> None:
    ingress, metrics, report = context.document.ingress, context.document.metrics, context.report
    address = ingress.address if ingress and not (ingress.tls or ingress.insecure) else None
    if address and not (is_loopback(address) or report.is_damaged("ingress")):
        report.add(
            ("ingress", "address"),
            "the ingress has no `tls`, so tokens and users' messages would cross the network "
            f"unencrypted; add `tls`, {_OR_INSECURE}",
        )
    address = metrics.address if metrics and not metrics.insecure else None
    if address and not (is_loopback(address) or report.is_damaged("metrics")):
        report.add(
            ("metrics", "address"),
            "the metrics have no token and no TLS, so anyone who reaches this address could read "
            f"them; remove `address` to stay on loopback, {_OR_INSECURE}",
        )


def _check_urls(context: Context) -> None:
    document, report = context.document, context.report
    services: dict[KeyPath, Service] = {("services", n): s for n, s in document.services.items()}
    for name, tenant in document.tenants.items():
        services |= {("tenants", name, "services", n): s for n, s in tenant.services.items()}
    for at, service in services.items():
        for within, url in service.urls_with_credentials.items():
            if is_cleartext(url) and not (service.insecure or report.is_damaged(*at)):
                report.add(
                    (*at, *within),
                    f"the credential of the service `{at[-1]}` would cross the network "
                    f"unencrypted; use https://, {_OR_INSECURE}",
                )
    for name, policy in document.risk_policies.items():
        classifier, at = policy.classifier, ("risk_policies", name, "classifier")
        if classifier and is_cleartext(classifier.url) and not classifier.insecure:
            message = "agents' calls would cross the network unencrypted to the classifier"
            report.add((*at, "url"), f"{message}; use https://, {_OR_INSECURE}")
    tracing = document.tracing
    url = tracing.endpoint if tracing and not tracing.insecure else ""
    if is_cleartext(url) and not report.is_damaged("tracing"):
        message = "traces and their credentials would cross the network unencrypted"
        report.add(("tracing", "endpoint"), f"{message}; use https://, {_OR_INSECURE}")
    ingress = document.ingress
    url = ingress.public_url or "" if ingress and not ingress.insecure else ""
    if is_cleartext(url) and not report.is_damaged("ingress"):
        message = "approvers would send their tokens to this address unencrypted"
        report.add(("ingress", "public_url"), f"{message}; use https://, {_OR_INSECURE}")
    backup = document.backup
    plain = backup and not backup.insecure and is_cleartext(backup.endpoint or "")
    if plain and not report.is_damaged("backup"):
        report.add(
            ("backup", "endpoint"),
            "anyone on the way could read the bucket's requests and forge its answers; "
            f"use https://, {_OR_INSECURE}",
        )


def _check_secrets(context: Context, fleet: Fleet) -> None:
    reserved = {each.reference.origin: each for each in operator_credentials(fleet)}
    for agent in fleet.agents():
        for name, reference in agent.secrets.items():
            if found := reserved.get(reference.origin):
                message = (
                    f"the secret `{name}` is {found.what} ({found.reference.position}), which no "
                    "guest may hold; remove it, or give the agent a secret of its own"
                )
                context.report.problems.append(Problem(reference.position, message))


def _check_egress(context: Context, agent: Agent) -> None:
    """Only a rule for the service alone is refused. Under a wider one, the host denies it."""
    for name, service in agent.services.items():
        for rule in agent.egress:
            host, port = egress.endpoint(service.url.replace(TENANT, agent.tenant))
            target = host if isinstance(host, str) else ipaddress.ip_network(host)
            if egress.parse(rule) == egress.Rule(target, port):
                context.report.add(
                    _place_of_rule(context, agent, rule),
                    f"`{rule}` would let {agent.id} call its service `{name}` with no tier, "
                    "approval or ledger; remove the rule, as the gateway needs none",
                )


def _place_of_rule(context: Context, agent: Agent, rule: str) -> KeyPath:
    """Return the rule's path, in the agent or in the blueprint that gives it `egress`."""
    at: KeyPath = ("tenants", agent.tenant, "agents", agent.name)
    given: Blueprint = context.document.tenants[agent.tenant].agents[agent.name]
    while rule not in given.egress and given.extends:
        at, given = ("blueprints", given.extends), context.document.blueprints[given.extends]
    return (*at, "egress", given.egress.index(rule))
