"""Renders what the hosts of a tenant, or of an operator, need to forward requests to each other."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from fleetspec.contract import access, layout
from fleetspec.contract.host import PeerConfig, Route
from fleetspec.spec import Fleet, Operator, SecretRef, Tenant


def hosts_of(tenant: Tenant, routes: Mapping[str, Route]) -> set[str]:
    """Hosts that own nothing are included, as a move makes them owners before a release does."""
    return set(tenant.hosts).union(*(route.owners.values() for route in routes.values()))


def secrets(tenant: Tenant) -> dict[str, SecretRef]:
    """Derive the peer keys from the tenant's keys, which a host that only forwards never gets."""
    return {
        f"{layout.peer_keys_dir(tenant.name)}/{index}": replace(key, derived="peer")
        for index, key in enumerate(tenant.keys)
    }


def operator_secrets(name: str, operator: Operator) -> dict[str, SecretRef]:
    """A digest recognises the token, and is also the peer key of the operator's hosts."""
    return {
        f"{layout.operator_tokens_dir(name)}/{index}": replace(token, derived=access.TOKEN_PURPOSE)
        for index, token in enumerate(operator.tokens)
    }


def config(fleet: Fleet, host: str, realms: Mapping[str, Collection[str]]) -> PeerConfig | None:
    """`realms` has the hosts of each tenant and operator that has several."""
    own = {realm: hosts for realm, hosts in realms.items() if host in hosts}
    if not (own and fleet.ingress):
        return None
    living = {peer.name: peer.peer_address for peer in fleet.living_hosts if peer.name != host}
    others = {realm: tuple(filter(hosts.__contains__, living)) for realm, hosts in own.items()}
    addresses = {name: living[name] for name in sorted(set[str]().union(*others.values()))}
    return PeerConfig(port=fleet.ingress.peer_port, addresses=addresses, realms=others)
