"""Tracks which instances a recurring job must visit, so that its rounds skip all the others."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator

from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import InstanceRow

NEXT_ROUND, NEVER = 0.0, math.inf

_VISITS_BETWEEN_YIELDS = 50


class Agenda:
    """The due times of one agent's instances, or of all.

    Every instance is due in the first round. Afterwards it is due at the time that its last visit
    returned, and whenever its row or one of its checkpoints is saved.
    """

    def __init__(self, database: Database, agent: tuple[str, str] | None = None) -> None:
        self._database, self._agent = database, agent
        self._unseen = database.instances_of(*agent) if agent else database.instances()
        self._due: dict[str, float] = {}
        database.watchers[agent].add(self)

    def add(self, instance_id: str, at: float = NEXT_ROUND) -> None:
        if at < self._due.get(instance_id, NEVER):
            self._due[instance_id] = at

    async def visit(self, until: float, job: Callable[[InstanceRow], Awaitable[float]]) -> None:
        """Run the job for each instance that is due by `until`. It returns the next due time."""
        due = [instance_id for instance_id, at in self._due.items() if at <= until]
        for count, row in enumerate(itertools.chain(self._unseen, self._take(due)), 1):
            at = NEXT_ROUND  # If the job raises, the instance is retried after the others.
            try:
                at = await job(row)
            finally:
                self.add(row.id, at)
            if count % _VISITS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

    def _take(self, ids: list[str]) -> Iterator[InstanceRow]:
        for instance_id in ids:
            self._due.pop(instance_id, None)
            row = self._database.instance(instance_id)
            if row and self._agent in (None, (row.tenant, row.agent)):
                yield row
