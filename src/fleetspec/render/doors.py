"""What lets each of a tenant's hosts take a request for any of its instances."""

from collections.abc import Mapping
from dataclasses import replace

from fleetspec.contract import layout
from fleetspec.contract.host import PeerConfig, Route
from fleetspec.spec import Fleet, SecretRef, Tenant


def of_tenant(fleet: Fleet, tenant: Tenant, routes: Mapping[str, Route]) -> list[str]:
    """The hosts that forward for it. None if no application calls it, or it has only one."""
    hosts = set(tenant.hosts).union(*(route.owners.values() for route in routes.values()))
    return sorted(hosts) if fleet.ingress and tenant.clients and routes and len(hosts) > 1 else []


def secrets(tenant: Tenant) -> dict[str, SecretRef]:
    """Derived from the tenant's keys, which a host that only forwards never gets."""
    return {
        f"{layout.peer_keys_dir(tenant.name)}/{index}": replace(key, derived="peer")
        for index, key in enumerate(tenant.keys)
    }


def peers(fleet: Fleet, routes: Mapping[str, Route], own: str) -> PeerConfig | None:
    if not (routes and fleet.ingress):
        return None
    # Also those that own nothing yet, since a move makes them owners before any release does.
    tenants = {fleet.tenants[name.partition("/")[0]].hosts for name in routes}
    others = set[str]().union(*tenants, *(route.owners.values() for route in routes.values()))
    hosts = (fleet.hosts[name] for name in sorted(others - {own}))
    addresses = {host.name: host.peer_address for host in hosts if host.state != "lost"}
    return PeerConfig(port=fleet.ingress.peer_port, addresses=addresses)
