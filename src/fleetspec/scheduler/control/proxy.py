"""`agent call`: passes one request to an agent, waking it first."""

from urllib.parse import quote, unquote

from aiohttp import web

from fleetspec.contract import control
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.relay.forwarding import Exchange, Relay
from fleetspec.scheduler.system.errors import OperationError

_URL_CHARACTERS = "/?%:@!$&'()*+,;=[]"


class Proxy:
    def __init__(self, manager: InstanceManager, relay: Relay) -> None:
        self._manager = manager
        self._relay = relay

    async def handle(self, request: web.Request) -> web.StreamResponse:
        target = unquote(request.headers.get(control.TARGET_HEADER, "/"))
        if not target.startswith("/"):
            raise OperationError("invalid", f"the path {target[:80]!r} must start with /")
        name = unquote(request.headers.get(control.INSTANCE_HEADER, ""))
        instance = await self._manager.registry.find(name, new_user=True)
        async with self._manager.lease(instance) as vm:
            target = quote(target, safe=_URL_CHARACTERS)
            return await self._relay.forward(Exchange(request), instance.row, vm, target)
