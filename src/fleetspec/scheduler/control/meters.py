"""The routes that copy a host's records of cost to another host."""

from aiohttp import web

from fleetspec.contract.metering import METER_PATH
from fleetspec.scheduler.control import downloads
from fleetspec.scheduler.lifecycle import accounts
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.system import files


def routes(host: Host) -> list[web.RouteDef]:
    async def send(request: web.Request) -> web.StreamResponse:
        with host.storage.borrowed() as scratch:
            path = await accounts.export(host, request.query.get("name", ""), scratch)
            return await downloads.send(request, path)

    async def receive(request: web.Request) -> web.StreamResponse:
        name = request.query.get("name", "")
        host.require_space("another host's records", host.reserve() + (request.content_length or 0))
        with host.storage.borrowed() as scratch:
            await files.receive(scratch / "meter.db", request.content.iter_any())
            await host.meter.keep_copy(name, scratch / "meter.db")
        return web.Response(body=b"{}")

    return [web.get(METER_PATH, send), web.put(METER_PATH, receive)]
