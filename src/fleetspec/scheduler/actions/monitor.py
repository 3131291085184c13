"""Open actions, as time passes and things die; and waking the agents that wait on them."""

import asyncio
import contextlib
import logging
import time

from fleetspec.contract.actions import UNDECIDED, UNSENT, Action
from fleetspec.scheduler.actions import announcements, book, reviewing
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

# A tool in a guest that has not reported by now never will.
_LONGEST_TOOL_SECONDS = 86400
_LOOK_SECONDS = 2
_LONGEST_PAUSE = 60


async def recover(manager: InstanceManager) -> None:
    """Before any guest can ask."""
    for action in list(manager.ledger.open.values()):
        if not action.in_guest:
            await book.lose_track(manager, action, "the scheduler stopped while it was being sent")


async def mind_forever(manager: InstanceManager) -> None:
    for row in filter(None, map(manager.database.instance, list(manager.database.counts.waiting))):
        undecided = sum(action.state in UNDECIDED for action in manager.ledger.open_of(row.id))
        if len(row.awaited_calls) > undecided:  # the others' replies went with the last scheduler
            manager.tasks.spawn(rouse(manager, manager.registry.load(row)))
    announced: set[tuple[str, str]] = set()
    while True:
        announcements.begin_due(manager, announced)
        for action in list(manager.ledger.open.values()):
            try:
                await _look_at(manager, action)
            except OperationError as error:
                log.warning("%s", error)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS if manager.ledger.open else None):
                await manager.ledger.next_change()
        await asyncio.sleep(_LOOK_SECONDS / 4)


async def rouse(manager: InstanceManager, instance: Instance) -> None:
    """Wake it if it sleeps on a call. A wake that is refused is tried again."""
    pause = 1.0
    while not (instance.erased or instance.quarantined):
        if instance.is_locked:
            await instance.next_change()
            continue
        if instance.row.state != "asleep" or not instance.row.awaited_calls:
            return
        with contextlib.suppress(OperationError):
            await manager.wake(instance)
            return
        await asyncio.sleep(pause := min(_LONGEST_PAUSE, pause * 2))


def follow_up(manager: InstanceManager, action: Action) -> None:
    """Once a person or the clock has decided."""
    if instance := book.instance_of(manager, action):
        rolls_back = action.state == "rolling_back"
        manager.tasks.spawn(
            reviewing.roll_back(manager, instance, action)
            if rolls_back
            else rouse(manager, instance)
        )


async def forget_calls(manager: InstanceManager, instance: Instance, before: float) -> None:
    """For an agent that has lost its memory, and with it every call that it had open."""
    for action in manager.ledger.open_of(instance.row.id):
        if action.created < before:
            await _give_up(manager, action, "its agent lost its memory")


async def _look_at(manager: InstanceManager, action: Action) -> None:
    now, row = time.time(), manager.database.instance(action.instance_id)
    overdue = action.expires is not None and now > action.expires
    if row is None or row.state == "stopped":
        await _give_up(manager, action, "its agent lost its memory")
    elif manager.ledger.is_undone(action, action.sent or action.created):
        await _give_up(manager, action, "a restore took its agent back to before it", undone=True)
    elif overdue and action.state in UNSENT:
        late = "nobody decided" if action.state == "pending" else "its agent did not ask again"
        if moved := await book.move(manager, action, [action.state], "expired", f"{late} in time"):
            follow_up(manager, moved)
    elif overdue and action.state == "breached":
        detail = f"{action.detail}; nobody decided in time"
        moved = await book.move(
            manager, action, ["breached"], "rolling_back", detail, spares_callers=True
        )
        if moved:
            follow_up(manager, moved)
    elif action.in_guest and action.sent and now - action.sent > _LONGEST_TOOL_SECONDS:
        await book.lose_track(manager, action, "its agent never said how it ended")


async def _give_up(
    manager: InstanceManager, action: Action, why: str, *, undone: bool = False
) -> None:
    if action.state in UNSENT:
        await book.move(manager, action, UNSENT, "withdrawn", why)
    elif action.state == "dispatching" and action.in_guest:
        await book.lose_track(manager, action, why)
    elif undone and action.state in ("executed", "breached", "rolling_back"):
        detail = why if action.state == "executed" else action.detail
        await book.move(manager, action, [action.state], "rolled_back", detail)
    elif action.state == "executed":
        await book.move(manager, action, ["executed"], "done", f"not reviewed: {why}")
