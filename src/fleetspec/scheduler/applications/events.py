"""Reads a tenant's events from the audit trail."""

import asyncio
import contextlib

from fleetspec.contract import api
from fleetspec.contract.control import AuditEvent
from fleetspec.scheduler.lifecycle.manager import InstanceManager

WAIT_SECONDS = 20.0

_TYPES: dict[str, api.EventType] = {
    **dict.fromkeys(("start", "wake", "cold-start"), "wake"),
    **dict.fromkeys(("restore", "go-back"), "restore"),
    "sleep": "sleep",
    "lose-memory": "crash",
    "action": "approval",
    "checkpoint": "checkpoint",
    "fork": "fork",
    "erase": "erase",
    "quarantine": "quarantine",
}
_BATCH_SECONDS = 0.1


async def following(manager: InstanceManager, order: api.Order, after: int | None) -> api.Events:
    """Return the events after a position, and wait a while if there are none yet."""
    database, found = manager.database, list[tuple[int, api.Event]]()
    if after is None:
        await database.settled()
        return api.Events(events=[], position=database.last_event())
    position = after if after <= database.last_event() else 0  # The database was rebuilt.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WAIT_SECONDS):
            while True:
                recorded = database.event_recorded
                numbered, position = database.events_after(position, order.tenant)
                found = [(n, event) for n, e in numbered.items() if (event := _event(e, order))]
                if found:
                    break
                if position >= database.last_event():
                    await recorded.wait()
                    await asyncio.sleep(_BATCH_SECONDS)
                await asyncio.sleep(0)
    return api.Events(events=found, position=position)


def _event(event: AuditEvent, order: api.Order) -> api.Event | None:
    kind, agent = _TYPES.get(event.action), [*event.instance.split("/"), ""][1]
    if kind is None or (order.agents and agent not in order.agents):
        return None
    if kind == "approval" and event.approval is None:
        return None
    action, state = event.approval or (None, None)
    about = {"instance": event.instance_id, "agent": agent}
    at = event.at + event.seconds
    return api.Event(type=kind, at=at, outcome=event.outcome, action=action, state=state, **about)
