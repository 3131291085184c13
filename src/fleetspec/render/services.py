"""Renders services, risk policies and approvers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fleetspec.contract import risk
from fleetspec.spec import Agent, Tenant
from fleetspec.spec.context import TENANT
from fleetspec.spec.conversion import by_name
from fleetspec.spec.model.base import Section
from fleetspec.spec.model.services import OAuth, Service


def environment(agent: Agent) -> dict[str, str]:
    """Return variables that are not secret and suit every instance, as templates hold them."""
    if agent.risk is None:
        return {}
    urls = {risk.url_variable(name): f"{risk.DOOR}/{name}" for name in agent.services}
    return urls | {risk.GATEWAY_VARIABLE: f"{risk.DOOR}/{risk.GATE}"}


def services(agent: Agent) -> dict[str, risk.ServiceConfig]:
    return {
        name: by_name(
            risk.ServiceConfig,
            service,
            url=service.url.replace(TENANT, agent.tenant),
            bearer=service.bearer is not None,
            headers=tuple(sorted(service.headers)),
            plain_headers=plain_headers(service, agent.tenant),
            oauth=_oauth(service.oauth, agent.tenant) if service.oauth else None,
        )
        for name, service in agent.services.items()
    }


def plain_headers(service: Service, tenant: str) -> dict[str, str]:
    given = sorted(service.plain_headers.items())
    return {name: value.replace(TENANT, tenant) for name, value in given}


def _oauth(given: OAuth, tenant: str) -> risk.OAuthConfig:
    scope = {"scope": " ".join(given.scope)} if given.scope else {}
    return by_name(
        risk.OAuthConfig,
        given,
        token_url=given.token_url.replace(TENANT, tenant),
        client_id=given.client_id.replace(TENANT, tenant),
        parameters=_plain(given.parameters | scope, tenant),
        client_secret=given.client_secret is not None,
        refresh_token=given.refresh_token is not None,
    )


def policy(agent: Agent) -> risk.RiskPolicy | None:
    if agent.risk is None:
        return None
    fields = _plain(agent.risk, agent.tenant)
    if classifier := agent.risk.classifier:
        fields["classifier"]["token"] = agent.risk_name if classifier.bearer else None
    return msgspec.convert(fields, risk.RiskPolicy)


def approvers(tenant: Tenant) -> dict[str, risk.Approvers]:
    return {
        name: risk.Approvers(
            members={
                member: risk.Approver(
                    public_key=person.public_key and risk.bare_key(person.public_key),
                    token=person.token is not None,
                )
                for member, person in group.members.items()
            },
            webhook=group.notify is not None,
            webhook_format=group.notify.format if group.notify else "slack",
        )
        for name, group in tenant.approvers.items()
    }


def _plain(value: object, tenant: str) -> Any:
    """Convert a value to JSON's types, and fill in the tenant's name."""
    if isinstance(value, Section):
        value = dict(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, tenant) for key, item in value.items() if item is not None}
    if isinstance(value, tuple):
        return [_plain(item, tenant) for item in value]
    return value.replace(TENANT, tenant) if isinstance(value, str) else value
