"""Keys that hosts do not carry out, as plain data, so that a render and a diff still show them."""

from collections.abc import Mapping
from typing import Any

from fleetspec.spec import Agent, Fleet, Host, Tenant
from fleetspec.spec.context import TENANT
from fleetspec.spec.model.base import Section

FILE_NAME = "pending.json"


def of_host(fleet: Fleet, host: Host) -> dict[str, Any]:
    state = None if host.state == "active" else host.state
    return _present(TENANT, backup=fleet.backup, prices=fleet.prices, state=state)


def of_tenant(tenant: Tenant, model_tokens: int | None) -> dict[str, Any]:
    budget = {} if model_tokens is None else {"model_tokens_per_day": model_tokens}
    return _present(tenant.name, budget=budget, approvers=tenant.approvers)


def of_agent(agent: Agent) -> dict[str, Any]:
    return _present(agent.tenant, services=agent.services, risk=agent.risk)


def plain(value: object, tenant: str = TENANT) -> Any:
    """JSON's types alone, with the tenant's name filled in."""
    if isinstance(value, Section):
        value = {
            field.alias or name: getattr(value, name)
            for name, field in type(value).model_fields.items()
        }
    if isinstance(value, Mapping):
        return {key: plain(item, tenant) for key, item in value.items() if item is not None}
    if isinstance(value, tuple):
        return [plain(item, tenant) for item in value]
    return value.replace(TENANT, tenant) if isinstance(value, str) else value


def _present(tenant: str, **keys: object) -> dict[str, Any]:
    return {key: plain(value, tenant) for key, value in keys.items() if value}
