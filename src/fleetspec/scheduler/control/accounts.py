"""Answers `cost` from the host's own records, and from its copies of other hosts' records."""

import asyncio
import time
from pathlib import Path

import msgspec
from aiohttp import web

from fleetspec.contract.control import AuditQuery
from fleetspec.contract.metering import METER_PATH, HostUse, Period
from fleetspec.scheduler.control import downloads
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state import meter_copies
from fleetspec.scheduler.system import files

_MOST_MOVES = 1_000_000


async def use(manager: InstanceManager, period: Period) -> HostUse:
    await manager.metering.write()
    actions = [action for action, _ in await _moves(manager, period.since)]
    meter = manager.metering.meter
    return msgspec.structs.replace(
        await meter.use(period),
        meter=manager.metering.meter_name,
        arrivals=actions.count("arrive"),
        departures=actions.count("depart"),
        copies=tuple([await meter.use_in_copy(name, period) for name in meter.copies()]),
    )


def routes(manager: InstanceManager) -> list[web.RouteDef]:
    """These routes copy a host's records of cost to another host."""

    async def send(request: web.Request) -> web.StreamResponse:
        with manager.storage.temporary_directory() as scratch:
            path = await export(manager, request.query.get("name", ""), scratch)
            return await downloads.send(request, path)

    async def receive(request: web.Request) -> web.StreamResponse:
        name, size = request.query.get("name", ""), request.content_length or 0
        manager.require_space("another host's records", manager.reserve() + size)
        with manager.storage.temporary_directory() as scratch:
            await files.receive(scratch / "meter.db", request.content.iter_any())
            await manager.metering.meter.keep_copy(name, scratch / "meter.db")
        return web.Response(body=b"{}")

    return [web.get(METER_PATH, send), web.put(METER_PATH, receive)]


async def export(manager: InstanceManager, name: str, scratch: Path) -> Path:
    """Return the file to send to another host."""
    if name != manager.metering.meter_name:
        return manager.metering.meter.path_of_copy(name)
    await manager.metering.write()
    target, moves = scratch / "meter.db", await _moves(manager, 0)
    await asyncio.to_thread(meter_copies.write, manager.storage.meter, target, time.time(), moves)
    return target


async def _moves(manager: InstanceManager, since: float) -> list[tuple[str, float]]:
    """Read the audit trail, which also has the moves that an earlier fleetspec made."""
    await manager.database.settled()
    queries = (AuditQuery(action=a, since=since, limit=_MOST_MOVES) for a in ("arrive", "depart"))
    return [(event.action, event.at) for q in queries for event in manager.database.events(q)]
