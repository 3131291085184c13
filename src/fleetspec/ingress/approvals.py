"""The approvers' page, and the route that takes their statements."""

import base64
import functools
import hashlib
import re
from pathlib import Path

from aiohttp import hdrs, web

from fleetspec.contract import actions
from fleetspec.contract.ingress import AskApproval
from fleetspec.ingress import tokens
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.throttle import Throttle
from fleetspec.relay.rejections import RefusedError, Rejection

PATHS = (actions.PAGE_PATH, actions.APPROVALS_PATH)

_MOST_BYTES = 2**14
# It is read at the import, while the process is root.
_PAGE = Path(__file__).with_name("approvals.html").read_text("utf-8")
_HEADERS = {
    hdrs.SERVER: "fleetspec",
    hdrs.CACHE_CONTROL: "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


async def handle(
    scheduler: Scheduler,
    throttle: Throttle,
    approvers: frozenset[bytes],
    request: web.BaseRequest,
    path: str,
) -> web.Response:
    def check(token: str) -> None:
        if tokens.digest_of(token) not in approvers:
            raise Rejection("unauthorized", "that is not the token of an approver on this host")

    if (request.method, path) == (hdrs.METH_GET, actions.PAGE_PATH):
        headers = {**_HEADERS, "Content-Security-Policy": _policy()}
        return web.Response(text=_PAGE, content_type="text/html", headers=headers)
    length = request.content_length
    if request.method != hdrs.METH_POST or length is None or length > _MOST_BYTES:
        raise Rejection("invalid", f"POST a statement of up to {_MOST_BYTES} bytes")
    statement = await request.read()
    token = request.headers.get(hdrs.AUTHORIZATION, "").removeprefix("Bearer ").strip()
    if token:
        throttle.attempt(request.remote, token, check)
    try:
        answer = await scheduler.ask(AskApproval(token=token.encode(), statement=statement))
    except RefusedError as error:
        code = error.refused.code
        kind = code if code in ("limited", "unauthorized") else "invalid"
        raise Rejection(kind, str(error)) from None
    return web.Response(body=answer.body, content_type="application/json", headers=_HEADERS)


@functools.cache
def _policy() -> str:
    """Return a content security policy that allows only the page's own script."""
    rules = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"]
    rules += ["form-action 'none'", "base-uri 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", _PAGE, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)
