"""Renders what a tenant's hosts need to forward requests to each other."""

from collections.abc import Mapping
from dataclasses import replace

from fleetspec.contract import layout
from fleetspec.contract.host import HostConfig, PeerConfig, Route
from fleetspec.spec import Fleet, SecretRef, Tenant


def forwarding_hosts(fleet: Fleet, tenant: Tenant, routes: Mapping[str, Route]) -> list[str]:
    """Return the tenant's hosts, if it has clients and more than one host."""
    hosts = set(tenant.hosts).union(*(route.owners.values() for route in routes.values()))
    return sorted(hosts) if fleet.ingress and tenant.clients and routes and len(hosts) > 1 else []


def secrets(tenant: Tenant) -> dict[str, SecretRef]:
    """Derive the peer keys from the tenant's keys, which a host that only forwards never gets."""
    return {
        f"{layout.peer_keys_dir(tenant.name)}/{index}": replace(key, derived="peer")
        for index, key in enumerate(tenant.keys)
    }


def config(fleet: Fleet, host: HostConfig) -> PeerConfig | None:
    routes = host.routes
    if not (routes and fleet.ingress):
        return None
    # Hosts that own nothing are included, as a move makes them owners before a release does.
    tenants = {fleet.tenants[name.partition("/")[0]].hosts for name in routes}
    others = set[str]().union(*tenants, *(route.owners.values() for route in routes.values()))
    hosts = (fleet.hosts[name] for name in sorted(others - {host.host}))
    addresses = {peer.name: peer.peer_address for peer in hosts if peer.state != "lost"}
    return PeerConfig(port=fleet.ingress.peer_port, addresses=addresses)
