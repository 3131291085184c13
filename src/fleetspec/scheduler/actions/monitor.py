"""Closes open actions that expire or lose their agent, and wakes agents that wait for one."""

import asyncio
import contextlib
import heapq
import logging
import math
import time

from fleetspec.contract.actions import UNDECIDED, UNSENT, Action
from fleetspec.scheduler.actions import announcements, book, reviews
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

# A tool in a guest that has not reported by now never will.
_LONGEST_TOOL_SECONDS = 86400
# The monitor notices a reload, or a change of the system's clock, within this time.
_LONGEST_WAIT = 2
_LONGEST_PAUSE = 60


async def recover(manager: InstanceManager) -> None:
    """Mark the actions that the last scheduler was sending. This runs before any guest asks."""
    for action in list(manager.ledger.open.values()):
        if not action.in_guest:
            await book.lose_track(manager, action, "the scheduler stopped while it was being sent")


async def run(manager: InstanceManager) -> None:
    for row in filter(None, map(manager.database.instance, list(manager.database.counts.waiting))):
        undecided = sum(action.state in UNDECIDED for action in manager.ledger.open_of(row.id))
        if len(row.awaited_calls) > undecided:  # The last scheduler took the others' replies along.
            manager.tasks.spawn(rouse(manager, manager.registry.load(row)))
    await _Monitor(manager).run()


class _Monitor:
    """Checks an instance's actions only when they change, it stops, or a deadline passes."""

    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._marked: set[str] = set()
        self._has_marked = asyncio.Event()
        self._deadlines: list[tuple[float, str]] = []  # a heap of times and instances' ids
        self._earliest: dict[str, float] = {}  # each instance's first time in that heap
        self._announcing: set[tuple[str, str]] = set()  # actions' ids and states
        manager.ledger.watchers["monitor"] = manager.database.counts.on_stopped = self._mark

    async def run(self) -> None:
        manager, release = self._manager, None
        while True:
            if release is not manager.release:  # It may add a webhook that is owed a message.
                release = manager.release
                self._marked |= {action.instance_id for action in manager.ledger.open.values()}
            while self._deadlines and self._deadlines[0][0] < time.time():
                at, instance_id = heapq.heappop(self._deadlines)
                if self._earliest.get(instance_id) == at:
                    del self._earliest[instance_id]
                    self._marked.add(instance_id)
            self._has_marked.clear()
            while self._marked:
                await self._check(self._marked.pop())
                await asyncio.sleep(0)
            wait = self._deadlines[0][0] - time.time() if self._deadlines else math.inf
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(max(wait, 0.01), _LONGEST_WAIT)):
                    await self._has_marked.wait()

    def _mark(self, instance_id: str) -> None:
        self._marked.add(instance_id)
        self._has_marked.set()

    async def _check(self, instance_id: str) -> None:
        manager, deadline = self._manager, math.inf
        for listed in manager.ledger.open_of(instance_id):
            if (action := manager.ledger.open.get(listed.id)) is None:
                continue
            key = action.id, action.state
            if key not in self._announcing and announcements.webhook_owed(manager, action):
                self._announcing.add(key)
                manager.tasks.spawn(self._announce(action))
            try:
                deadline = min(deadline, await _look_at(manager, action))
            except OperationError as error:
                log.warning("%s", error)
                deadline = min(deadline, time.time() + _LONGEST_WAIT)
        if deadline < self._earliest.get(instance_id, math.inf):
            self._earliest[instance_id] = deadline
            heapq.heappush(self._deadlines, (deadline, instance_id))

    async def _announce(self, action: Action) -> None:
        try:
            await announcements.announce(self._manager, action)
        finally:
            self._announcing.discard((action.id, action.state))


async def rouse(manager: InstanceManager, instance: Instance) -> None:
    """Wake an instance if it sleeps on a call. A wake that is refused is tried again."""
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
    """Roll back or wake an action's agent, after a decision or an expiry."""
    if instance := manager.registry.load_id(action.instance_id):
        if action.state == "rolling_back":
            manager.tasks.spawn(reviews.roll_back(manager, instance, action))
        else:
            manager.tasks.spawn(rouse(manager, instance))


async def forget_calls(manager: InstanceManager, instance: Instance, before: float) -> None:
    """Close the actions of an agent that has lost its memory, and so all its open calls."""
    for action in manager.ledger.open_of(instance.row.id):
        if action.created < before:
            await _give_up(manager, action, "its agent lost its memory")


async def _look_at(manager: InstanceManager, action: Action) -> float:
    """Close an action or move it on, if that is due. Return when to look at it again."""
    now, row = time.time(), manager.database.instance(action.instance_id)
    if row is None and (manager.storage.instances / action.instance_id).exists():
        return now + _LONGEST_WAIT  # It is arriving from another host, and its row comes last.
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
    tool_ends = action.sent + _LONGEST_TOOL_SECONDS if action.in_guest and action.sent else None
    return min((at for at in (action.expires, tool_ends) if at and at >= now), default=math.inf)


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
