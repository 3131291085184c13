"""Identifies an application by its token."""

import hashlib
import re
from dataclasses import dataclass, field

from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Tenant

_TOKEN = re.compile(rb"[!-~]{16,4096}")


@dataclass(frozen=True)
class Client:
    tenant: str
    name: str
    agents: tuple[str, ...]  # empty: all of the tenant's
    digest: bytes = field(repr=False)

    def may_call(self, agent: str) -> bool:
        return not self.agents or agent in self.agents


class Clients:
    """Only digests are compared, so the time that it takes says nothing about any token."""

    def __init__(self, tenants: dict[str, Tenant]) -> None:
        self._by_digest: dict[bytes, Client] = {}
        for tenant_name, tenant in sorted(tenants.items()):
            for name, tokens in tenant.tokens.items():
                for token in tokens:
                    # An editor's final newline must not make it another token.
                    self._add(tenant_name, name, tenant.config.clients[name].agents, token.strip())

    def identify(self, authorization: str) -> Client:
        scheme, _, token = authorization.partition(" ")
        client = self._by_digest.get(_digest(token.strip().encode(errors="surrogateescape")))
        if client is None or scheme.lower() != "bearer":
            raise Rejection("unauthorized", detail="no token, or an unknown one")
        return client

    def still_allow(self, client: Client, agent: str) -> bool:
        now = self._by_digest.get(client.digest)
        return now is not None and now.tenant == client.tenant and now.may_call(agent)

    def _add(self, tenant: str, name: str, agents: tuple[str, ...], token: bytes) -> None:
        remedy = "make one with `openssl rand -hex 32`"
        if not _TOKEN.fullmatch(token):
            raise OperationError(
                "invalid",
                f"a token of the client {tenant}/{name} is not 16 to 4096 ASCII characters "
                f"without spaces; {remedy}",
            )
        client = Client(tenant, name, agents, _digest(token))
        first = self._by_digest.setdefault(client.digest, client)
        if first != client:
            raise OperationError(
                "invalid",
                f"the clients {first.tenant}/{first.name} and {tenant}/{name} have the same "
                f"token, and each needs its own; {remedy}",
            )


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()
