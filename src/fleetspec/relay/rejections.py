"""The errors that the ingress and the API return. Their details go only to the journal."""

import msgspec
from aiohttp import hdrs, web

from fleetspec.contract import control
from fleetspec.contract.access import Access, Permission
from fleetspec.contract.ingress import Refused

ERRORS = {
    "invalid": (400, "the request is malformed, or its headers are too large"),
    "unauthorized": (401, "send one of this tenant's tokens as `Authorization: Bearer TOKEN`"),
    "forbidden": (403, "this token may not call that agent"),
    "denied": (403, "the guest's user or its risk policy does not allow this"),
    "not_found": (404, "the instance has no such file or process"),
    "unknown": (404, "there is no such instance"),
    "unsupported": (405, "this route does not take that method"),
    "stalled": (408, "the request's body stopped arriving"),
    "conflict": (409, "the instance's state does not allow this"),
    "exists": (409, "the file exists already"),
    "too_large": (413, "the request's body is too large"),
    "quarantined": (423, "this instance is in quarantine"),
    "limited": (429, "the tenant or the agent is at a limit"),
    "failed": (500, "the operation failed; an operator finds the cause with `fleetspec audit`"),
    "incomplete": (500, "some of the instance's data was not reached"),
    "unimplemented": (501, "fleetspec does not support this"),
    "closed": (502, "nothing listens on that port"),
    "interrupted": (502, "the agent gave no reply, and may have acted on the request"),
    "unavailable": (503, "the agent cannot take requests now; this one did not reach it"),
    "restarting": (503, "the host restarted before the reply; the request may have had its effect"),
    "full": (507, "the instance's disk is full"),
}
_RETRY_SECONDS = "2"


class Rejection(Exception):
    def __init__(self, error: str, message: str = "", *, detail: str = "") -> None:
        """The application sees `message`; only the journal sees `detail`."""
        self.error = error
        self.status, usual = ERRORS[error]
        self.message = message or usual
        self.headers = {control.REFUSED_HEADER: error, hdrs.SERVER: "fleetspec"}
        super().__init__(detail or self.message)

    @classmethod
    def for_tenant(cls, access: Access) -> "Rejection":
        if access.role:
            return cls("forbidden", f"this operator is limited to {', '.join(access.tenants)}")
        return cls("unauthorized", detail="the path names another tenant")

    @classmethod
    def for_permission(cls, access: Access, permission: Permission) -> "Rejection":
        if access.instance:
            return cls("forbidden", "a minted token only reaches its own instance")
        if access.role:
            return cls("forbidden", f"the role `{access.role}` does not allow this")
        scopes = {"erase": "scope `manage`", "mint": "scopes `call` and `manage`"}
        needed = scopes.get(permission, f"scope `{permission}`")
        return cls("forbidden", f"this needs the {needed}; add that to the client's `scopes`")

    def response(self) -> web.Response:
        body = msgspec.json.encode({"error": self.error, "message": self.message})
        if self.status in (429, 503):
            self.headers[hdrs.RETRY_AFTER] = _RETRY_SECONDS
        if self.status == 401:
            self.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
        return web.Response(
            status=self.status, body=body, content_type="application/json", headers=self.headers
        )


class RefusedError(Exception):
    """A scheduler declined. Its message may name the host's files, so not every caller sees it."""

    def __init__(self, refused: Refused) -> None:
        super().__init__(refused.message)
        self.refused = refused
