"""The paths that lead to an agent. They are split before anything in them is decoded."""

import re
from collections.abc import Container
from urllib.parse import unquote_to_bytes

from fleetspec.contract import users
from fleetspec.contract.access import Access
from fleetspec.contract.ingress import Address
from fleetspec.relay.rejections import Rejection

_BY_NAME = re.compile(r"/v1/agents/([\w.-]+)/([\w.-]+)(/.*)", re.DOTALL | re.ASCII)
_BY_ID = re.compile(r"/v1/tenants/([\w.-]+)/instances/(\w+)/-(?=[/?]|\Z)", re.ASCII)
_KEYLESS = re.compile(r"/-(?=[/?]|\Z)")
_KEYED = re.compile(r"/([^/?]*)/-(?=[/?]|\Z)")
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
_FORM = "the path must be /v1/agents/TENANT/AGENT[/KEY]/-/PATH, with KEY percent-encoded"


def is_by_id(raw_path: str) -> bool:
    return _BY_ID.match(raw_path) is not None


def resolve(
    access: Access, raw_path: str, per_user: Container[tuple[str, str]]
) -> tuple[Address, str]:
    """Return the address, and the agent's path and query. `-` is a key only in `per_user`.

    This looks nothing up, so a refusal is the same whether or not the target exists.
    """
    if match := _BY_ID.match(raw_path):
        address, rest = Address(tenant=match[1], id=match[2]), raw_path
        _authorize(access, address)
    elif match := _BY_NAME.fullmatch(raw_path):
        tenant, agent, rest = match.groups()
        _authorize(access, address := Address(tenant=tenant, agent=agent))
        if (tenant, agent) in per_user or not (match := _KEYLESS.match(rest)):
            if not (match := _KEYED.match(rest)):
                advice = "this agent is per user, so it needs a KEY; " * bool(_KEYLESS.match(rest))
                raise Rejection("invalid", advice + _FORM)
            address = Address(tenant=tenant, agent=agent, key=_key(match[1]))
    else:
        raise Rejection("invalid", _FORM)
    return address, "/" + rest[match.end() :].removeprefix("/")


def _authorize(access: Access, address: Address) -> None:
    if not access.reaches(address.tenant):
        raise Rejection.for_tenant(access)
    if "call" not in access.permissions:
        raise Rejection.for_permission(access, "call")
    if access.instance and access.instance != address.id:
        raise Rejection("forbidden", "this token calls only its own instance, by its id")
    # An id also leads to forks, which a token that only calls could never reach.
    if address.id and not access.instance and "read" not in access.permissions:
        raise Rejection.for_permission(access, "read")
    if address.agent and access.agents and address.agent not in access.agents:
        raise Rejection("forbidden")


def _key(encoded: str) -> str:
    if _BAD_ESCAPE.search(encoded):
        raise Rejection("invalid", "the key is not percent-encoded; write % as %25")
    raw = unquote_to_bytes(encoded.encode(errors="surrogateescape"))
    key = raw.decode(errors="surrogateescape")
    if why := users.why_not_a_key(key):
        raise Rejection("invalid", why)
    return key
