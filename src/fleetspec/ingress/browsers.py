"""Keeps agents' pages out of the console's origin, and lets any page use a minted token."""

import re

from aiohttp import hdrs, web
from multidict import MutableMultiMapping

from fleetspec.contract.control import NOTICE_HEADER, REFUSED_HEADER
from fleetspec.ingress.tokens import MINTED_PREFIX

# EventSource and WebSocket cannot set a header. No other token may go where logs would keep it.
_IN_QUERY = re.compile(rf"(?<=[?&])fleetspec_token=({re.escape(MINTED_PREFIX)}[^&]*)(&?)")
_POLICY = "Content-Security-Policy"
# A page under this policy runs in an origin of its own.
_CONFINED = "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"
_SHARED = {
    hdrs.ACCESS_CONTROL_ALLOW_ORIGIN: "*",
    hdrs.ACCESS_CONTROL_EXPOSE_HEADERS: f"*, {REFUSED_HEADER}, {NOTICE_HEADER}",
    _POLICY: "sandbox",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_WITHHELD = (hdrs.SET_COOKIE, "Clear-Site-Data", "Alt-Svc")


def take_token(target: str) -> tuple[str, str]:
    """Return the minted token in a query, if any, and the target without it."""
    if found := _IN_QUERY.search(target, max(target.find("?"), 0)):
        return found[1], target[: found.start() - (not found[2])] + target[found.end() :]
    return "", target


def is_preflight(request: web.BaseRequest) -> bool:
    is_question = hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
    return request.method == hdrs.METH_OPTIONS and is_question


def preflight() -> web.Response:
    """This looks nothing up, since a preflight has no token."""
    headers = {
        hdrs.SERVER: "fleetspec",
        hdrs.ACCESS_CONTROL_ALLOW_ORIGIN: "*",
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "*",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: "*, Authorization",
        hdrs.ACCESS_CONTROL_MAX_AGE: "7200",
    }
    return web.Response(status=204, headers=headers)


def confine(headers: MutableMultiMapping[str]) -> None:
    """Every tenant's replies come from the console's address, so none may run in its origin."""
    headers.popall("Service-Worker-Allowed", None)
    if _CONFINED not in headers.getall(_POLICY, ()):
        headers.add(_POLICY, _CONFINED)


def share(headers: MutableMultiMapping[str]) -> None:
    for name in _WITHHELD:
        headers.popall(name, None)
    headers.update(_SHARED)
