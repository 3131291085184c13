"""What the holder of a token may do."""

import hmac
from typing import Literal, get_args

from fleetspec.contract.record import Record

Scope = Literal["call", "read", "manage", "workspace"]
Role = Literal["viewer", "operator", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)  # Each may do all that the earlier ones may.
# A client with `manage` erases, and with `call` too it mints. Of operators, only admins erase.
# Only a sandbox's traffic token has `ports`.
Permission = Scope | Literal["erase", "mint", "ports"]
Minted = Literal["call", "workspace", "ports"]

DEFAULT_RATE = 2000
OPERATOR_PATH = "/v1/operator"
TOKEN_PURPOSE = "token"

_OF_ROLE: dict[Role, tuple[Permission, ...]] = {
    "viewer": ("read",),
    "operator": ("read", "call", "manage"),
    "admin": ("read", "call", "manage", "erase", "workspace"),
}


class Access(Record, frozen=True, kw_only=True):
    actor: str  # client:NAME or operator:NAME, as the audit trail has it
    realm: str  # the tenant or the operator, whose hosts share an identity
    permissions: frozenset[Permission]
    tenants: tuple[str, ...] = ()  # empty: all
    agents: tuple[str, ...] = ()  # empty: all of the tenant's
    role: Role | None = None
    rate: int = DEFAULT_RATE
    # A minted token reaches only the instance with this id, until this time.
    instance: str = ""
    expires: float | None = None

    def reaches(self, tenant: str) -> bool:
        return not self.tenants or tenant in self.tenants

    def has_role(self, least: Role) -> bool:
        return self.role is not None and ROLES.index(self.role) >= ROLES.index(least)


class Identity(Record, frozen=True, kw_only=True):
    """What the console is told of its operator."""

    name: str
    role: Role
    hosts: tuple[str, ...]  # the one that answers comes first
    signs: bool = False  # `fleetspec console` answers, which signs decisions with an SSH key


def of_client(
    tenant: str, name: str, scopes: tuple[Scope, ...], agents: tuple[str, ...], rate: int
) -> Access:
    permissions = set[Permission](scopes)
    if "manage" in scopes:
        permissions |= {"erase", "mint"} if "call" in scopes else {"erase"}
    return Access(
        actor=f"client:{name}",
        realm=tenant,
        permissions=frozenset(permissions),
        tenants=(tenant,),
        agents=agents,
        rate=rate,
    )


def of_operator(name: str, role: Role, tenants: tuple[str, ...]) -> Access:
    realm, permissions = operator_realm(name), frozenset(_OF_ROLE[role])
    return Access(actor=realm, realm=realm, permissions=permissions, tenants=tenants, role=role)


def of_public(tenant: str) -> Access:
    """Return what a caller without a token has at a tenant's `public_ports`."""
    return Access(actor="public", realm=tenant, permissions=frozenset(), tenants=(tenant,))


def operator_realm(name: str) -> str:
    return f"operator:{name}"


def token_digest(token: bytes) -> bytes:
    """Return what identifies a token. It is all that a host gets of an operator's."""
    return hmac.digest(token, f"fleetspec/1/{TOKEN_PURPOSE}".encode(), "sha256").hex().encode()
