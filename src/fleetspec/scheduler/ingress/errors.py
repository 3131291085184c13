"""The errors that the ingress returns to applications. Their details go only to the journal."""

import msgspec
from aiohttp import hdrs, web

from fleetspec.contract import control
from fleetspec.scheduler.system.errors import CrashLoopError, OperationError

_ERRORS = {
    "invalid": (400, "the request is malformed, or its headers are too large"),
    "unauthorized": (401, "send one of this tenant's tokens as `Authorization: Bearer TOKEN`"),
    "forbidden": (403, "this client may not call that agent"),
    "unknown": (404, "there is no such instance"),
    "stalled": (408, "the request's body stopped arriving"),
    "quarantined": (423, "this instance is in quarantine"),
    "limited": (429, "the tenant or the agent is at a limit"),
    "interrupted": (502, "the agent gave no reply, and may have acted on the request"),
    "unavailable": (503, "the agent cannot take requests now; this one did not reach it"),
    "restarting": (503, "the host restarted before the reply; the agent may have acted"),
}
_CRASH_LOOP = "the agent is crash-looping; this request did not reach it"
_RETRY_SECONDS = "2"


class Rejection(Exception):
    def __init__(self, error: str, message: str = "", *, detail: str = "") -> None:
        """The application sees `message`; only the journal sees `detail`."""
        self.error = error
        self.status, usual = _ERRORS[error]
        self.message = message or usual
        super().__init__(detail or self.message)

    @classmethod
    def of(cls, refused: OperationError) -> "Rejection":
        error = refused.code if refused.code in _ERRORS else "unavailable"
        message = _CRASH_LOOP if isinstance(refused, CrashLoopError) else ""
        return cls(error, message, detail=str(refused))

    def response(self) -> web.Response:
        body = msgspec.json.encode({"error": self.error, "message": self.message})
        headers = {control.REFUSED_HEADER: self.error, hdrs.SERVER: "fleetspec"}
        if self.status in (429, 503):
            headers[hdrs.RETRY_AFTER] = _RETRY_SECONDS
        if self.status == 401:
            headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
        return web.Response(
            status=self.status, body=body, content_type="application/json", headers=headers
        )
