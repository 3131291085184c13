"""Relays an operator's `agent call`, which works on a host without an ingress."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

from aiohttp import web

from fleetspec.contract import control
from fleetspec.relay import forwarding
from fleetspec.relay.forwarding import Exchange, Failure, Way
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError


async def relay(manager: InstanceManager, request: web.Request) -> web.StreamResponse:
    target = unquote(request.headers.get(control.TARGET_HEADER, "/"))
    if not target.startswith("/"):
        raise OperationError("invalid", f"the path {target[:80]!r} must start with /")
    name = unquote(request.headers.get(control.INSTANCE_HEADER, ""))
    instance, exchange = await manager.registry.find(name, new_user=True), Exchange(request)
    instance.refuse_if_portless()
    async with manager.lease(instance) as vm:
        row, callers, tally = instance.row, vm.callers, manager.tallies.for_requests(instance)
        assert row.boot is not None
        port, notice = vm.port or row.boot.port, row.current_notice
        way = Way(
            quote(target, safe=control.URL_CHARACTERS),
            silence=forwarding.SILENT_SECONDS + callers.patience,
            notice=notice.text if notice else None,
            on_reply=tally.note_request,
        )
        try:
            async with _until_cut(callers):
                await _carry(exchange, callers, port, way)
        except (Failure, TimeoutError) as error:
            if exchange.response is None:
                if not exchange.stalled:
                    tally.note_request(None)
                cause = "its VM ended" if callers.cut.done() else error
                message = f"{row.name} did not answer on port {port}: {cause}"
                advice = f"see `fleetspec agent logs {row.name}`"
                raise OperationError("unavailable", f"{message}; {advice}") from None
        callers.told = notice or callers.told
    assert exchange.response is not None
    return exchange.response


async def _carry(exchange: Exchange, callers: Callers, port: int, way: Way) -> None:
    with contextlib.ExitStack() as stack:
        way.on_sent = (sending := stack.enter_context(contextlib.ExitStack())).close
        if exchange.is_sending:
            sending.enter_context(callers.still_sending())
        upstream = await forwarding.connect_to_guest(callers.namespace.socket(), port)
        stack.callback(upstream.abort)
        await forwarding.carry(exchange, upstream, way)


@contextlib.asynccontextmanager
async def _until_cut(callers: Callers) -> AsyncIterator[None]:
    ended, inside = callers.cut, True

    def expire(_: object) -> None:
        if inside:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        ended.add_done_callback(expire)
        try:
            yield
        finally:
            inside = False
            ended.remove_done_callback(expire)
