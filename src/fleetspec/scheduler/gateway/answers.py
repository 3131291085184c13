"""The gateway's own answers, in a form that stock clients show and do not retry by mistake."""

import msgspec

from fleetspec.contract.control import REFUSED_HEADER
from fleetspec.contract.wire import Head
from fleetspec.scheduler.actions.errand import Cause, Denied, Reply

_STATUS: dict[Cause, int] = {
    "invalid": 400,
    "forbidden": 403,
    "rejected": 403,
    "no_such_service": 404,
    "unsupported": 405,
    "not_run": 424,
    "unknown_outcome": 424,
    "reply_lost": 424,
    "rolled_back": 424,
    "limited": 429,
    "unreachable": 502,
}
_JSON_RPC_CODE = -32001
_LONGEST_RETRY_SECONDS = 60


def denial(denied: Denied, request_id: str | int | None = None) -> Reply:
    """An MCP request, which has an id, gets an error of its own protocol."""
    message, status = f"fleetspec: {denied}", _STATUS[denied.cause]
    body: dict[str, object] = {"error": {"type": denied.cause, "message": message}}
    if request_id is not None:
        error = {"code": _JSON_RPC_CODE, "message": message, "data": {"type": denied.cause}}
        body, status = {"jsonrpc": "2.0", "id": request_id, "error": error}, 200
    headers = [("Content-Type", "application/json"), (REFUSED_HEADER, denied.cause)]
    headers += [("Retry-After", str(denied.retry_after))] * bool(denied.retry_after)
    if (denied.retry_after or 0) > _LONGEST_RETRY_SECONDS:
        # Anthropic's SDK would otherwise sleep for hours, and tell its caller nothing.
        headers.append(("X-Should-Retry", "false"))
    return Reply(head=Head(status=status, headers=tuple(headers)), body=msgspec.json.encode(body))
