"""Tracks which instances a recurring job must visit, so that its rounds skip all the others."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator

from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.tasks import for_each

NEXT_ROUND, NEVER = 0.0, math.inf
UNPACED_ROWS = 1000

_BATCH = 20  # visits between two yields to the event loop
_REST, _LONGEST_REST = 40, 2.0  # as a multiple of a batch's CPU time, and in seconds

Job = Callable[[InstanceRow], Awaitable[float]]


class Agenda:
    """The due times of one agent's instances, or of all.

    Every instance is due in the first round. Afterwards it is due at the time that its last visit
    returned, and whenever its row or one of its checkpoints is saved.
    """

    def __init__(self, database: Database, agent: tuple[str, str] | None = None) -> None:
        self._database, self._agent = database, agent
        self.has_seen_all, self._seen = False, 0
        self._unseen = database.instances_of(*agent) if agent else database.instances()
        self._next: dict[str, None] = {}  # those that are due in the next round, in order
        self._times, self._job = database.due_times, database.due_times.new_job(self)
        database.watchers[agent].add(self)

    def add(self, instance_id: str) -> None:
        self._next[instance_id] = None

    async def visit(self, until: float, job: Job, at_once: int = 1) -> None:
        """Run the job for each instance that is due by `until`. It returns the next due time.

        If the job raises, the round ends, and that instance is retried after the others.
        """
        rows = itertools.chain(self._unseen_rows(), self._take(list(self._next), until))
        await self._run(rows, until, job, at_once)

    async def visit_gently(self, until: float, job: Job, seconds: float = NEVER) -> None:
        """Like `visit`, but a long first pass takes little CPU, so that it slows no wake.

        After `seconds`, the round turns to the instances that are due or awake, and leaves the
        rest of that pass to the next round.
        """
        due, end = list(self._next), time.monotonic() + seconds
        while not self.has_seen_all and (self._seen < UNPACED_ROWS or time.monotonic() < end):
            began = time.thread_time()
            await self._run(itertools.islice(self._unseen_rows(), _BATCH), until, job)
            if self._seen >= UNPACED_ROWS:
                await asyncio.sleep(min(_LONGEST_REST, _REST * (time.thread_time() - began)))
        if not self.has_seen_all:
            due = list(dict.fromkeys((*self._next, *self._database.counts.may_run)))
        await self._run(self._take(due, until), until, job)

    async def _run(
        self, rows: Iterator[InstanceRow], until: float, job: Job, at_once: int = 1
    ) -> None:
        async def visit_one(numbered: tuple[int, InstanceRow]) -> None:
            (count, row), at = numbered, NEXT_ROUND
            try:
                at = await job(row)
            finally:
                if at <= max(until, NEXT_ROUND):
                    self.add(row.id)
                elif at != NEVER:
                    self._times.add(self._job, row.id, at)
            if count % _BATCH == 0:
                await asyncio.sleep(0)

        await for_each(enumerate(rows, 1), visit_one, at_once)

    def _unseen_rows(self) -> Iterator[InstanceRow]:
        for row in self._unseen:
            self._seen += 1
            yield row
        self.has_seen_all = True

    def _take(self, ids: list[str], until: float) -> Iterator[InstanceRow]:
        while ids or (ids := self._times.due(self._job, until, _BATCH)):
            for instance_id in ids:
                self._next.pop(instance_id, None)
                self._times.remove(self._job, instance_id)
                row = self._database.instance(instance_id)
                if row and self._agent in (None, (row.tenant, row.agent)):
                    yield row
            ids = []
