"""The route that takes approvers' statements."""

from aiohttp import hdrs, web

from fleetspec.contract.ingress import AskApproval
from fleetspec.ingress import tokens
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.throttle import Throttle
from fleetspec.relay.rejections import RefusedError, Rejection

_MOST_BYTES = 2**14
_HEADERS = {hdrs.SERVER: "fleetspec", hdrs.CACHE_CONTROL: "no-store"}


async def handle(
    scheduler: Scheduler,
    throttle: Throttle,
    approvers: frozenset[bytes],
    request: web.BaseRequest,
) -> web.Response:
    def check(token: str) -> None:
        if tokens.digest_of(token) not in approvers:
            raise Rejection("unauthorized", "that is not the token of an approver on this host")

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
