"""The approvers' door: a page, and one route for it and for signed statements."""

import base64
import functools
import hashlib
import re
from pathlib import Path

import msgspec
from aiohttp import hdrs, web

from fleetspec.contract import actions
from fleetspec.scheduler.actions import approvers, deciding
from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.ingress.throttle import Throttle
from fleetspec.scheduler.lifecycle.manager import InstanceManager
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


class Approvals:
    def __init__(self, manager: InstanceManager, throttle: Throttle) -> None:
        self._manager = manager
        self._throttle = throttle
        self._signatures = approvers.Signatures(manager)

    async def handle(self, request: web.BaseRequest, path: str) -> web.Response:
        if (request.method, path) == (hdrs.METH_GET, actions.PAGE_PATH):
            page, policy = _page()
            headers = {**_HEADERS, "Content-Security-Policy": policy}
            return web.Response(text=page, content_type="text/html", headers=headers)
        length = request.content_length
        if request.method != hdrs.METH_POST or length is None or length > _MOST_BYTES:
            raise Rejection("invalid", f"POST a statement of up to {_MOST_BYTES} bytes")
        try:
            seats, statement = await self._identify(request, await request.read())
            shown = await deciding.hear(self._manager, seats, statement)
        except approvers.Stranger as error:
            raise Rejection("unauthorized", str(error)) from None
        except OperationError as error:
            raise Rejection(
                "invalid" if error.code != "limited" else "limited", str(error)
            ) from None
        body = msgspec.json.encode([{**msgspec.structs.asdict(s), "seen": s.seen} for s in shown])
        return web.Response(body=body, content_type="application/json", headers=_HEADERS)

    async def _identify(
        self, request: web.BaseRequest, body: bytes
    ) -> tuple[list[approvers.Seat], actions.Statement]:
        if token := request.headers.get(hdrs.AUTHORIZATION, "").removeprefix("Bearer ").strip():
            with self._throttle.attempt(request.remote, token):
                seats = approvers.by_token(self._manager.release, token.encode(errors="replace"))
            return seats, approvers.read(body)
        try:
            signed = msgspec.json.decode(body, type=actions.Signed)
        except (ValueError, RecursionError):
            raise approvers.Stranger("send an approver's token, or a signed statement") from None
        return await self._signatures.open(signed)


@functools.cache
def _page() -> tuple[str, str]:
    """With a policy that lets nothing run but its own script."""
    page = Path(__file__).with_name("approvals.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"]
    rules += ["form-action 'none'", "base-uri 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return page, "; ".join(rules)
