"""Recognises the requests of E2B's SDKs, and says where each goes and which token it has."""

import re
from dataclasses import dataclass

from aiohttp import hdrs, web

from fleetspec.contract import layout

ENVD_PORT = 49983
ID = f"[0-9a-f]{{{layout.INSTANCE_ID_LENGTH}}}"

API_KEY, ACCESS_TOKEN, TRAFFIC_TOKEN = "X-API-Key", "X-Access-Token", "E2b-Traffic-Access-Token"
ID_HEADER, PORT_HEADER = "E2b-Sandbox-Id", "E2b-Sandbox-Port"

_HOST = re.compile(rf"([0-9]{{1,5}})-({ID})\.")
_CONTROL = re.compile(r"(/v2)?/(sandboxes|snapshots|templates|files)([/?]|\Z)")


@dataclass(frozen=True)
class Target:
    token: str
    sandbox: str | None = None  # None: the control API
    port: int = ENVD_PORT

    @property
    def is_port(self) -> bool:
        return self.port != ENVD_PORT


def has_own_origin(request: web.BaseRequest) -> bool:
    """Whether the request's host name is a sandbox's, where the console is not served."""
    return _HOST.match(request.headers.get(hdrs.HOST, "")) is not None


def of(request: web.BaseRequest) -> Target | None:
    """A request for one of fleetspec's own routes is E2B's only if its host names a sandbox."""
    headers, is_own = request.headers, request.raw_path.startswith(("/v1/agents/", "/v1/tenants/"))
    if named := _HOST.match(headers.get(hdrs.HOST, "")):
        port, sandbox = named.groups()
    elif is_own:
        return None
    elif ID_HEADER in headers:
        port, sandbox = headers.get(PORT_HEADER, str(ENVD_PORT)), headers[ID_HEADER]
    elif API_KEY in headers or _CONTROL.match(request.raw_path):
        return Target(headers.get(API_KEY, "").strip())
    else:
        return None
    number = int(port) if re.fullmatch("[0-9]{1,5}", port) else 0
    token = headers.get(ACCESS_TOKEN if number == ENVD_PORT else TRAFFIC_TOKEN, "")
    return Target(token, sandbox if re.fullmatch(ID, sandbox) else "0", number)
