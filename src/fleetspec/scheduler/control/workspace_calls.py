"""Relays an operator's request from the control socket to a workspace. It needs no ingress."""

import contextlib
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from fleetspec.contract import workspace
from fleetspec.contract.workspace import Purpose
from fleetspec.relay import lines, pipe
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection
from fleetspec.scheduler.applications import workspaces
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError


async def relay(manager: InstanceManager, request: web.Request) -> web.StreamResponse:
    @contextlib.asynccontextmanager
    async def lease(purpose: Purpose) -> AsyncIterator[lines.Line]:
        instance = await manager.registry.find(request.query.get("instance", ""))
        with contextlib.ExitStack() as held:
            callers = (await workspaces.admit(manager, instance, purpose, held)).callers
            own: socket.socket = held.enter_context(callers.namespace.socket())
            held.callback((line := lines.Line()).abort)
            callers.cut.add_done_callback(line.abort)
            held.callback(callers.cut.remove_done_callback, line.abort)
            await line.connect(own, workspace.PORT)
            yield line

    try:
        return await pipe.carry(Exchange(request), lease)
    except Rejection as error:
        code = "invalid" if error.status == 400 else "unavailable"
        raise OperationError(code, error.message) from None  # type: ignore[arg-type]
