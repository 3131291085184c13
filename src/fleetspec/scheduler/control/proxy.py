"""`agent call`: passes one request to an agent, waking it first."""

from urllib.parse import quote, unquote

from aiohttp import web

from fleetspec.contract import control
from fleetspec.scheduler.lifecycle import waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.relay.forwarding import Exchange, Relay
from fleetspec.scheduler.system.refusal import Refused

_URL_CHARACTERS = "/?%:@!$&'()*+,;=[]"


class Proxy:
    def __init__(self, host: Host, relay: Relay) -> None:
        self._host = host
        self._relay = relay

    async def handle(self, request: web.Request) -> web.StreamResponse:
        target = unquote(request.headers.get(control.TARGET_HEADER, "/"))
        if not target.startswith("/"):
            raise Refused("invalid", f"the path {target[:80]!r} must start with /")
        name = unquote(request.headers.get(control.INSTANCE_HEADER, ""))
        instance = await self._host.find(name, new_user=True)
        async with waking.admitted(self._host, instance) as run:
            target = quote(target, safe=_URL_CHARACTERS)
            return await self._relay.forward(Exchange(request), instance.row, run, target)
