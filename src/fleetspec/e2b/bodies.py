"""The bodies of E2B's control API. A field that is not here is refused, and never ignored."""

import datetime
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import field

from fleetspec.api import inputs
from fleetspec.contract import api
from fleetspec.contract.sandboxes import DEFAULT_TIMEOUT, Timeout, View
from fleetspec.e2b import errors
from fleetspec.relay.rejections import Rejection

# The SDKs choose their features by this: the last is a watch's entries.
ENVD_VERSION = "0.6.4"
MIB = 2**20

_UNKNOWN_FIELD = "Object contains unknown field "
_Body = TypeVar("_Body")


class Body(msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


class AutoResume(Body, frozen=True, kw_only=True):
    enabled: bool


class Network(Body, frozen=True, kw_only=True):
    allow_public_traffic: bool | None = None


class Creation(Body, frozen=True, kw_only=True):
    template: str = field(name="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT
    metadata: api.Labels | None = None
    env_vars: api.Environment | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")
    allow_internet_access: bool = field(default=True, name="allow_internet_access")
    network: Network | None = None
    secure: bool = True  # A sandbox always needs its token.
    mcp: dict[str, Any] | None = None  # The SDK itself starts the image's gateway.


class Resumption(Body, frozen=True, kw_only=True):
    timeout: Timeout = DEFAULT_TIMEOUT
    memory: bool = True


class Pause(Body, frozen=True, kw_only=True):
    memory: bool = True
    require_healthy_guest: bool = True  # A sleep always needs its guest to answer.


class NewTimeout(Body, frozen=True, kw_only=True):
    timeout: Timeout


class Fork(Body, frozen=True, kw_only=True):
    timeout: Timeout = DEFAULT_TIMEOUT
    count: int = 1


class Snapshot(Body, frozen=True, kw_only=True):
    name: str | None = None
    memory: bool = True


async def parse(request: web.BaseRequest, kind: type[_Body]) -> _Body:
    return decode((await inputs.read_body(request)).strip() or b"{}", kind)


def decode(content: bytes, kind: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(content, type=kind)
    except (ValueError, RecursionError) as error:
        cause = str(error)[:300].encode(errors="replace").decode()
        if cause.startswith(_UNKNOWN_FIELD):
            raise errors.unsupported(f"the field {cause.removeprefix(_UNKNOWN_FIELD)}") from None
        raise Rejection("invalid", f"the body is not valid: {cause}") from None


def moment(at: float) -> str:
    """A guest may give any number, so it is kept within the years that a timestamp can have."""
    when = datetime.datetime.fromtimestamp(min(max(0.0, at), 2.0**37), datetime.UTC)
    return when.isoformat(timespec="microseconds").replace("+00:00", "Z")


def describe(view: View) -> dict[str, object]:
    sandbox, terms = view.sandbox, view.sandbox.terms
    is_running = sandbox.state == "running"
    return {
        "sandboxID": view.id,
        "templateID": view.agent,
        "alias": view.agent,
        "clientID": "fleetspec",
        "envdVersion": ENVD_VERSION,
        "state": "running" if is_running else "paused",
        "startedAt": moment(view.created),
        "endAt": moment(min(sandbox.ends, view.expires or sandbox.ends)),
        "expiresAt": moment(view.expires) if view.expires and not is_running else None,
        "pausedRetentionSeconds": None,
        "cpuCount": view.size.vcpus,
        "memoryMB": view.size.memory // MIB,
        "diskSizeMB": view.size.disk // MIB,
        "metadata": view.labels,
        "lifecycle": {
            "onTimeout": "kill" if terms.on_timeout == "killed" else "pause",
            "autoResume": terms.auto_resume,
        },
    }
