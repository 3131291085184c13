"""Turns fleetspec's errors into those that E2B's SDKs understand."""

import msgspec
from aiohttp import hdrs, web

from fleetspec.contract.control import REFUSED_HEADER
from fleetspec.e2b.targets import Target
from fleetspec.relay.rejections import Rejection

RPC_PREFIXES = ("/process.Process/", "/filesystem.Filesystem/")

_RPC_CODES = {
    "invalid": "invalid_argument",
    "too_large": "invalid_argument",
    "not_found": "not_found",
    "exists": "already_exists",
    "conflict": "failed_precondition",
    "quarantined": "failed_precondition",
    "unauthorized": "unauthenticated",
    "denied": "permission_denied",
    "forbidden": "permission_denied",
    "limited": "resource_exhausted",
    "full": "resource_exhausted",
    "stalled": "deadline_exceeded",
    "unimplemented": "unimplemented",
    "unknown": "unavailable",
}


def unsupported(what: str, advice: str = "") -> Rejection:
    return Rejection(
        "unimplemented", f"fleetspec does not support {what}{'; ' * bool(advice)}{advice}"
    )


def as_rpc(rejection: Rejection) -> dict[str, str]:
    return {"code": _RPC_CODES.get(rejection.error, "internal"), "message": rejection.message}


def response(rejection: Rejection, target: Target, request: web.BaseRequest) -> web.Response:
    """Inside a sandbox, 502 says that it is gone or paused, so no other error has that status."""
    status, message = rejection.status, rejection.message
    if rejection.error == "unauthorized":
        message = "the key is not the token of a client in the fleet's spec, or it was removed"
    elif target.sandbox and rejection.error == "unknown":
        status, message = 502, f"The sandbox was not found: {message}"
    elif rejection.error == "closed":
        message = f"The sandbox is running but port is not open: {message}"
    elif status == 502 or (status == 409 and not target.sandbox):  # 409 says `paused already`.
        status = 500
    body: object = {"code": status, "message": message}
    if request.path.startswith(RPC_PREFIXES) and status != 502 and not target.is_port:
        body = {**as_rpc(rejection), "message": message}
    headers = {hdrs.SERVER: "fleetspec", REFUSED_HEADER: rejection.error}
    if rejection.error not in ("limited", "unavailable"):  # Another may have had its effect.
        headers["Should-Retry"] = "false"
    content = msgspec.json.encode(body)
    return web.Response(
        status=status, body=content, content_type="application/json", headers=headers
    )
