"""`/v1/agents/TENANT/AGENT[/KEY]/-/PATH`, split before anything in it is decoded."""

import re
from collections.abc import Container
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from fleetspec.contract import users
from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.state.rows import instance_name

_AGENT = re.compile(r"/v1/agents/([^/?]+)/([^/?]+)(/.*)", re.DOTALL)
_KEYLESS = re.compile(r"/-(?=[/?]|\Z)")
_KEYED = re.compile(r"/([^/?]*)/-(?=[/?]|\Z)")
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
_FORM = "the path must be /v1/agents/TENANT/AGENT[/KEY]/-/PATH, with KEY percent-encoded"


@dataclass(frozen=True)
class Address:
    tenant: str
    agent: str
    key: str

    @property
    def name(self) -> str:
        return instance_name(self.tenant, self.agent, self.key)


def split(raw_path: str) -> tuple[str, str, str]:
    """Return the tenant, the agent and the rest, which is enough to check a token."""
    if match := _AGENT.fullmatch(raw_path):
        return match[1], match[2], match[3]
    raise Rejection("invalid", _FORM)


def parse(raw_path: str, per_user: Container[tuple[str, str]]) -> tuple[Address, str]:
    """Return the address, and the agent's path and query. `-` is a key only in `per_user`."""
    tenant, agent, rest = split(raw_path)
    if (tenant, agent) not in per_user and (match := _KEYLESS.match(rest)):
        key = ""
    elif match := _KEYED.match(rest):
        key = _key(match[1])
    elif _KEYLESS.match(rest):
        raise Rejection("invalid", f"this agent is per user, so it needs a KEY; {_FORM}")
    else:
        raise Rejection("invalid", _FORM)
    return Address(tenant, agent, key), "/" + rest[match.end() :].removeprefix("/")


def _key(encoded: str) -> str:
    if _BAD_ESCAPE.search(encoded):
        raise Rejection("invalid", "the key is not percent-encoded; write % as %25")
    raw = unquote_to_bytes(encoded.encode(errors="surrogateescape"))
    key = raw.decode(errors="surrogateescape")
    if why := users.why_not_a_key(key):
        raise Rejection("invalid", why)
    return key
