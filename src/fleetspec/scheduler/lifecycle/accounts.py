"""What a host tells `cost`: its own records, and its copies of drained hosts' records."""

import asyncio
import time
from pathlib import Path

import msgspec

from fleetspec.contract.control import AuditQuery
from fleetspec.contract.metering import HostUse, Period
from fleetspec.scheduler.lifecycle import metering
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.state import meter_copies

_MOST_MOVES = 1_000_000


def own_name(host: Host) -> str:
    return meter_copies.name_of(host.release.host.host, host.meter.began)


async def use(host: Host, period: Period) -> HostUse:
    await metering.write(host)
    actions = [action for action, _ in await _moves(host, period.since)]
    return msgspec.structs.replace(
        await host.meter.use(period),
        meter=own_name(host),
        arrivals=actions.count("arrive"),
        departures=actions.count("depart"),
        copies=tuple([await host.meter.use_in_copy(name, period) for name in host.meter.copies()]),
    )


async def export(host: Host, name: str, scratch: Path) -> Path:
    """The file to send to another host."""
    if name != own_name(host):
        return host.meter.path_of_copy(name)
    await metering.write(host)
    target, moves = scratch / "meter.db", await _moves(host, 0)
    await asyncio.to_thread(meter_copies.write, host.storage.meter, target, time.time(), moves)
    return target


async def _moves(host: Host, since: float) -> list[tuple[str, float]]:
    """From the audit trail, which also has the moves that an earlier fleetspec made."""
    await host.database.settled()
    return [
        (action, event.at)
        for action in ("arrive", "depart")
        for event in host.database.events(AuditQuery(action=action, since=since, limit=_MOST_MOVES))
    ]
