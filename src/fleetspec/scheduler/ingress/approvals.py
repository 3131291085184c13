"""The approvers' page, and the route that takes their statements."""

import base64
import functools
import hashlib
import re
from pathlib import Path

import msgspec
from aiohttp import hdrs, web

from fleetspec.contract import actions
from fleetspec.scheduler.ingress.backend import Backend, NotAnApprover
from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.ingress.throttle import Throttle
from fleetspec.scheduler.system.errors import OperationError

PATHS = (actions.PAGE_PATH, actions.APPROVALS_PATH)

_MOST_BYTES = 2**14
_HEADERS = {
    hdrs.SERVER: "fleetspec",
    hdrs.CACHE_CONTROL: "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


async def handle(
    backend: Backend, throttle: Throttle, request: web.BaseRequest, path: str
) -> web.Response:
    if (request.method, path) == (hdrs.METH_GET, actions.PAGE_PATH):
        page, policy = _page()
        headers = {**_HEADERS, "Content-Security-Policy": policy}
        return web.Response(text=page, content_type="text/html", headers=headers)
    length = request.content_length
    if request.method != hdrs.METH_POST or length is None or length > _MOST_BYTES:
        raise Rejection("invalid", f"POST a statement of up to {_MOST_BYTES} bytes")
    statement = await request.read()
    token = request.headers.get(hdrs.AUTHORIZATION, "").removeprefix("Bearer ").strip()
    try:
        if token:
            with throttle.attempt(request.remote, token):
                backend.check_approver(token.encode(errors="replace"))
        shown = await backend.answer_approver(token.encode(errors="replace"), statement)
    except NotAnApprover as error:
        raise Rejection("unauthorized", str(error)) from None
    except OperationError as error:
        raise Rejection("limited" if error.code == "limited" else "invalid", str(error)) from None
    body = msgspec.json.encode([{**msgspec.structs.asdict(s), "seen": s.seen} for s in shown])
    return web.Response(body=body, content_type="application/json", headers=_HEADERS)


@functools.cache
def _page() -> tuple[str, str]:
    """Return the page, and a content security policy that allows only its own script."""
    page = Path(__file__).with_name("approvals.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"]
    rules += ["form-action 'none'", "base-uri 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return page, "; ".join(rules)
