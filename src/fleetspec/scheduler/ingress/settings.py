"""Takes from a release what the ingress's workers need. They get no token, only digests."""

import re
from collections.abc import Iterator

from fleetspec.contract import access
from fleetspec.contract.access import Access, token_digest
from fleetspec.contract.ingress import ListenerKind, Realm, Settings
from fleetspec.scheduler.ingress import tls
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.ports import Listener
from fleetspec.scheduler.system.release import Release

_TOKEN = re.compile(rb"[!-~]{16,4096}")
_REMEDY = "make one with `openssl rand -hex 32`"


def listeners(release: Release) -> dict[ListenerKind, Listener]:
    config, peers, found = release.host.ingress, release.host.peers, dict[ListenerKind, Listener]()
    if config:
        found["applications"] = Listener("ingress", config.address, config.port)
    if peers:
        found["peers"] = Listener("ingress", None, peers.port, port_key="peer_port")
    return found


def of(release: Release, certificate: tls.Certificate | None) -> Settings:
    config, peers = release.host, release.host.peers
    per_user = {name for name, agent in release.agents.items() if agent.config.per_user}
    routed = (name.partition("/") for name, route in config.routes.items() if route.per_user)
    approvers = (t for tenant in release.tenants.values() for t in tenant.approver_tokens.values())
    secrets = {access.operator_realm(n): own for n, own in release.operator_tokens.items()}
    secrets |= release.peer_keys
    return Settings(
        host=config.host,
        listeners=tuple(listeners(release)),
        keep_alive=config.ingress.keep_alive if config.ingress else 0,
        tls=certificate.chain_and_key if certificate else None,
        tokens=_by_digest(release),
        approver_tokens=frozenset(map(token_digest, approvers)),
        per_user=frozenset(per_user | {(tenant, agent) for tenant, _, agent in routed}),
        public_tenants=tuple(name for name, own in config.tenants.items() if own.has_public_ports),
        traces=config.tracing is not None,
        peer_port=peers.port if peers else 0,
        peer_addresses=peers.addresses if peers else {},
        realms={
            realm: Realm(identities=tuple(map(tls.peer_identity, secrets[realm])), hosts=hosts)
            for realm, hosts in (peers.realms.items() if peers else ())
        },
    )


def _by_digest(release: Release) -> dict[bytes, Access]:
    found: dict[bytes, tuple[str, Access]] = {}
    for holder, digest, granted in _tokens(release):
        first, _ = found.setdefault(digest, (holder, granted))
        if first != holder:
            message = f"{first} and {holder} have the same token, and each needs its own"
            raise OperationError("invalid", f"{message}; {_REMEDY}")
    return {digest: granted for digest, (_, granted) in found.items()}


def _tokens(release: Release) -> Iterator[tuple[str, bytes, Access]]:
    for tenant_name, tenant in sorted(release.callers.items()):
        for name, tokens in tenant.tokens.items():
            client, holder = tenant.config.clients[name], f"the client {tenant_name}/{name}"
            granted = access.of_client(tenant_name, name, client.scopes, client.agents, client.rate)
            # An editor's final newline must not make it another token.
            for token in map(bytes.strip, tokens):
                if not _TOKEN.fullmatch(token):
                    message = f"a token of {holder} is not 16 to 4096 ASCII characters"
                    raise OperationError("invalid", f"{message} without spaces; {_REMEDY}")
                yield holder, token_digest(token), granted
    for name, operator in release.host.operators.items():
        granted = access.of_operator(name, operator.role, operator.tenants)
        yield from ((f"the operator {name}", d, granted) for d in release.operator_tokens[name])
