"""A request with a valid token, and the reasons for which the ingress ends it early."""

import asyncio
import time
from typing import Literal

from aiohttp import HttpVersion11, hdrs, web

from fleetspec.contract.access import Access
from fleetspec.e2b import targets
from fleetspec.ingress import browsers
from fleetspec.ingress.tokens import Caller
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection

# New callers wait while the ingress stops, so these are short.
STOP_REPLY_SECONDS = 20.0
STOP_STREAM_SECONDS = 5.0

Ending = Literal["revoked", "cut", "stopped"]


class Visit(Exchange):
    def __init__(
        self, request: web.BaseRequest, caller: Caller, hops: int, *, is_bearer: bool = True
    ) -> None:
        """`hops` counts the hosts that forwarded it. E2B's tokens come in headers of their own."""
        super().__init__(request)
        for credential in (*[hdrs.AUTHORIZATION] * is_bearer, hdrs.PROXY_AUTHORIZATION):
            self.headers.popall(credential, None)
        self.caller, self.hops, self.is_bearer = caller, hops, is_bearer
        self.agent: str | None = None  # the one that it calls, if its address names one
        self._arrived = time.monotonic()
        self.limit = asyncio.timeout(None)
        self._ending: Ending = "stopped"
        self._is_hurried = self._has_asked = False

    def answering(self, response: web.StreamResponse) -> None:
        super().answering(response)
        if not targets.has_own_origin(self.request):
            browsers.confine(response.headers)
        if self.caller.access.instance and self.is_bearer:
            browsers.share(response.headers)
        if self._is_hurried:
            response.force_close()
            self.end_within(STOP_STREAM_SECONDS, "stopped")

    def seconds(self) -> float:
        return time.monotonic() - self._arrived

    def ask_for_body(self) -> None:
        """The body is asked for this late so that a refused caller has sent none of it."""
        request = self.request
        expected = request.headers.get(hdrs.EXPECT, "").lower()
        is_owed = expected == "100-continue" and not self._has_asked
        self._has_asked = True
        if is_owed and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def hurry(self, seconds_left: float) -> None:
        self._is_hurried = True
        self.end_within(seconds_left if self.response is None else STOP_STREAM_SECONDS, "stopped")

    def end_within(self, seconds: float, ending: Ending) -> None:
        when, planned = asyncio.get_running_loop().time() + seconds, self.limit.when()
        if not self.limit.expired() and (planned is None or when < planned):
            self._ending = ending
            self.limit.reschedule(when)

    def is_still_allowed(self, now: Access | None) -> bool:
        """Whether its token can still do all that this request may need."""
        was = self.caller.access
        if now is None or (now.realm, now.role) != (was.realm, was.role):
            return False
        if self.agent:
            return "call" in now.permissions and _covers(now, was.tenants, (self.agent,))
        return was.permissions <= now.permissions and _covers(now, was.tenants, was.agents)

    def rejection(self) -> Rejection:
        """Return the answer to a request that `limit` ended before any reply."""
        if self._ending == "revoked":
            return Rejection("unauthorized", detail="its token was withdrawn, or has expired")
        if self._ending == "cut":
            return Rejection("interrupted" if self.sent else "unavailable", detail="its VM ended")
        if self.sent:
            return Rejection("restarting")
        return Rejection("unavailable", detail="the ingress stopped before it was awake")


def _covers(access: Access, tenants: tuple[str, ...], agents: tuple[str, ...]) -> bool:
    pairs = ((access.tenants, tenants), (access.agents, agents))
    return all(not own or (bool(wanted) and set(wanted) <= set(own)) for own, wanted in pairs)
