"""Open actions, as time passes and things die; and waking the agents that wait on them."""

import asyncio
import contextlib
import logging
import time

from fleetspec.contract.actions import UNDECIDED, UNSENT, Action
from fleetspec.scheduler.actions import announcements, book, reviewing
from fleetspec.scheduler.lifecycle import waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

# A tool in a guest that has not reported by now never will.
_LONGEST_TOOL_SECONDS = 86400
_LOOK_SECONDS = 2
_LONGEST_PAUSE = 60


async def recover(host: Host) -> None:
    """Before any guest can ask."""
    for action in list(host.ledger.open.values()):
        if not action.in_guest:
            await book.lose_track(host, action, "the scheduler stopped while it was being sent")


async def mind_forever(host: Host) -> None:
    for row in filter(None, map(host.database.instance, list(host.database.census.waiting))):
        undecided = sum(action.state in UNDECIDED for action in host.ledger.open_of(row.id))
        if len(row.awaited_calls) > undecided:  # the others' replies went with the last scheduler
            host.spawn(rouse(host, host.take(row)))
    announced: set[tuple[str, str]] = set()
    while True:
        announcements.begin_due(host, announced)
        for action in list(host.ledger.open.values()):
            try:
                await _look_at(host, action)
            except Refused as error:
                log.warning("%s", error)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS if host.ledger.open else None):
                await host.ledger.next_change()
        await asyncio.sleep(_LOOK_SECONDS / 4)


async def rouse(host: Host, instance: Instance) -> None:
    """Wake it if it sleeps on a call. A wake that is refused is tried again."""
    pause = 1.0
    while not (instance.erased or instance.quarantined):
        if instance.is_changing:
            await instance.next_change()
            continue
        if instance.row.state != "asleep" or not instance.row.awaited_calls:
            return
        with contextlib.suppress(Refused):
            async with waking.admitted(host, instance, as_use=False):
                return
        await asyncio.sleep(pause := min(_LONGEST_PAUSE, pause * 2))


def follow_up(host: Host, action: Action) -> None:
    """Once a person or the clock has decided."""
    if instance := book.instance_of(host, action):
        rolls_back = action.state == "rolling_back"
        host.spawn(
            reviewing.roll_back(host, instance, action) if rolls_back else rouse(host, instance)
        )


async def forget_calls(host: Host, instance: Instance, before: float) -> None:
    """For an agent that has lost its memory, and with it every call that it had open."""
    for action in host.ledger.open_of(instance.row.id):
        if action.created < before:
            await _give_up(host, action, "its agent lost its memory")


async def _look_at(host: Host, action: Action) -> None:
    now, row = time.time(), host.database.instance(action.instance_id)
    overdue = action.expires is not None and now > action.expires
    if row is None or row.state == "stopped":
        await _give_up(host, action, "its agent lost its memory")
    elif host.ledger.is_undone(action, action.sent or action.created):
        await _give_up(host, action, "a restore took its agent back to before it", undone=True)
    elif overdue and action.state in UNSENT:
        late = "nobody decided" if action.state == "pending" else "its agent did not ask again"
        if moved := await book.move(host, action, [action.state], "expired", f"{late} in time"):
            follow_up(host, moved)
    elif overdue and action.state == "breached":
        detail = f"{action.detail}; nobody decided in time"
        moved = await book.move(
            host, action, ["breached"], "rolling_back", detail, spares_callers=True
        )
        if moved:
            follow_up(host, moved)
    elif action.in_guest and action.sent and now - action.sent > _LONGEST_TOOL_SECONDS:
        await book.lose_track(host, action, "its agent never said how it ended")


async def _give_up(host: Host, action: Action, why: str, *, undone: bool = False) -> None:
    if action.state in UNSENT:
        await book.move(host, action, UNSENT, "withdrawn", why)
    elif action.state == "dispatching" and action.in_guest:
        await book.lose_track(host, action, why)
    elif undone and action.state in ("executed", "breached", "rolling_back"):
        detail = why if action.state == "executed" else action.detail
        await book.move(host, action, [action.state], "rolled_back", detail)
    elif action.state == "executed":
        await book.move(host, action, ["executed"], "done", f"not reviewed: {why}")
