"""Serves the control calls over HTTP."""

import logging
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from fleetspec.contract import control, transit, workspace
from fleetspec.scheduler.control import accounts, reports
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError, describe, harmless
from fleetspec.scheduler.telemetry import audit

log = logging.getLogger(__name__)

_MOST_BYTES = 2**28  # An instance's export holds its whole ledger.
_STATUS: dict[control.RefusalCode, int] = {
    "invalid": 400,
    "unauthorized": 401,
    "unknown": 404,
    "conflict": 409,
    "misdirected": 421,
    "quarantined": 423,
    "limited": 429,
    "damaged": 500,
    "failed": 500,
    "unavailable": 503,
}


def application(manager: InstanceManager, calls: Calls) -> web.Application:
    async def call_agent(request: web.Request) -> web.StreamResponse:
        from fleetspec.scheduler.control import agent_calls

        return await agent_calls.relay(manager, request)

    async def call_workspace(request: web.Request) -> web.StreamResponse:
        from fleetspec.scheduler.control import workspace_calls

        return await workspace_calls.relay(manager, request)

    async def list_instances(request: web.Request) -> web.StreamResponse:
        """The whole list would take more memory than the scheduler does."""
        manager.registry.require_all_known()
        response, before = web.StreamResponse(headers={"Content-Type": "application/json"}), b""
        await response.prepare(request)
        await response.write(b"[")
        async for page in reports.instances(manager):
            await response.write(before + msgspec.json.encode(page)[1:-1])
            before = b","
        await response.write(b"]")
        return response

    app = web.Application(middlewares=[_refusals], client_max_size=_MOST_BYTES)
    for call in vars(control).values():
        if call is control.INSTANCES:
            app.router.add_post(call.path, list_instances)
        elif isinstance(call, control.Call):
            app.router.add_post(call.path, _handler(call, calls))
    app.router.add_route("*", control.CALL_PATH, call_agent)
    app.router.add_post(workspace.PIPE_PATH, call_workspace)
    app.router.add_get(transit.CARGO_PATH, calls.send_cargo)
    app.router.add_put(transit.CARGO_PATH, calls.receive_cargo)
    app.router.add_routes(accounts.routes(manager))
    return app


def _handler(call: control.Call[Any, Any], calls: Calls) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            arguments = msgspec.json.decode(await request.read() or b"{}", type=call.request)
        except ValueError as error:
            raise OperationError("invalid", f"a bad `{call.name}` request: {error}") from None
        body = msgspec.json.encode(await getattr(calls, call.name)(arguments))
        return web.Response(body=body, content_type="application/json")

    return handle


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    audit.actor.set(harmless(unquote(request.headers.get(control.ACTOR_HEADER, "root")), 200))
    try:
        return await handler(request)
    except OperationError as error:
        refusal = control.Refusal(code=error.code, message=str(error), owner=error.owner)
    except web.HTTPException as error:
        message = f"{error.reason}; if the host runs an older fleetspec, run `fleetspec apply`"
        refusal = control.Refusal(code="invalid", message=message)
    except Exception as error:
        log.exception("%s failed", request.path)
        message = f"{describe(error)}; see `journalctl -u fleetspec-scheduler` on the host"
        refusal = control.Refusal(code="failed", message=message)
    return web.Response(
        status=_STATUS[refusal.code],
        body=msgspec.json.encode(refusal),
        content_type="application/json",
        headers={control.REFUSED_HEADER: refusal.code},
    )
