"""Keys that hosts do not carry out, as plain data, so that a render and a diff still show them."""

from collections.abc import Mapping
from typing import Any

from fleetspec.spec import Agent, Fleet, Host, Tenant
from fleetspec.spec.context import TENANT
from fleetspec.spec.model.base import Section
from fleetspec.spec.model.tenants import Budget

FILE_NAME = "pending.json"


def of_host(fleet: Fleet, host: Host) -> dict[str, Any]:
    state = None if host.state == "active" else host.state
    return _present(
        TENANT, ingress=fleet.ingress, backup=fleet.backup, prices=fleet.prices, state=state
    )


def of_tenant(tenant: Tenant, budget: Mapping[str, int]) -> dict[str, Any]:
    return _present(tenant.name, budget=budget, clients=tenant.clients, approvers=tenant.approvers)


def of_agent(fleet: Fleet, agent: Agent) -> dict[str, Any]:
    return _present(
        agent.tenant,
        oci=fleet.images[agent.image].oci,
        per_user=agent.per_user,
        egress=agent.egress,
        wake=agent.wake,
        services=agent.services,
        risk=agent.risk,
        consistency_group=agent.consistency_group,
    )


def divide_budget(budget: Budget | None, weights: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Each host's share of each limit, in proportion to its weight. Shares add up exactly."""
    shares: dict[str, dict[str, int]] = {host: {} for host in weights}
    total = sum(weights.values())
    for name, limit in budget or ():
        if limit is None:
            continue
        exact = {host: divmod(limit * weight, total) for host, weight in weights.items()}
        spare = limit - sum(whole for whole, _ in exact.values())
        for rank, host in enumerate(sorted(exact, key=lambda host: (-exact[host][1], host))):
            shares[host][name] = exact[host][0] + (rank < spare)
    return shares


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
