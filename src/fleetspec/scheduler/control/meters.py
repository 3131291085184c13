"""The routes that copy a host's records of cost to another host."""

from aiohttp import web

from fleetspec.contract.metering import METER_PATH
from fleetspec.scheduler.control import accounts, downloads
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import files


def routes(manager: InstanceManager) -> list[web.RouteDef]:
    async def send(request: web.Request) -> web.StreamResponse:
        with manager.storage.borrowed() as scratch:
            path = await accounts.export(manager, request.query.get("name", ""), scratch)
            return await downloads.send(request, path)

    async def receive(request: web.Request) -> web.StreamResponse:
        name = request.query.get("name", "")
        manager.require_space(
            "another host's records", manager.reserve() + (request.content_length or 0)
        )
        with manager.storage.borrowed() as scratch:
            await files.receive(scratch / "meter.db", request.content.iter_any())
            await manager.metering.meter.keep_copy(name, scratch / "meter.db")
        return web.Response(body=b"{}")

    return [web.get(METER_PATH, send), web.put(METER_PATH, receive)]
