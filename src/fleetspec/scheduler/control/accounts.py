"""What a host tells `cost`: its own records, and its copies of drained hosts' records."""

import asyncio
import time
from pathlib import Path

import msgspec

from fleetspec.contract.control import AuditQuery
from fleetspec.contract.metering import HostUse, Period
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state import meter_copies

_MOST_MOVES = 1_000_000


def own_name(manager: InstanceManager) -> str:
    return meter_copies.name_of(manager.release.host.host, manager.metering.meter.began)


async def use(manager: InstanceManager, period: Period) -> HostUse:
    await manager.metering.write()
    actions = [action for action, _ in await _moves(manager, period.since)]
    return msgspec.structs.replace(
        await manager.metering.meter.use(period),
        meter=own_name(manager),
        arrivals=actions.count("arrive"),
        departures=actions.count("depart"),
        copies=tuple(
            [
                await manager.metering.meter.use_in_copy(name, period)
                for name in manager.metering.meter.copies()
            ]
        ),
    )


async def export(manager: InstanceManager, name: str, scratch: Path) -> Path:
    """The file to send to another host."""
    if name != own_name(manager):
        return manager.metering.meter.path_of_copy(name)
    await manager.metering.write()
    target, moves = scratch / "meter.db", await _moves(manager, 0)
    await asyncio.to_thread(meter_copies.write, manager.storage.meter, target, time.time(), moves)
    return target


async def _moves(manager: InstanceManager, since: float) -> list[tuple[str, float]]:
    """From the audit trail, which also has the moves that an earlier fleetspec made."""
    await manager.database.settled()
    return [
        (action, event.at)
        for action in ("arrive", "depart")
        for event in manager.database.events(
            AuditQuery(action=action, since=since, limit=_MOST_MOVES)
        )
    ]
