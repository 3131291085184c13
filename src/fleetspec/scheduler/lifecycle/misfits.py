"""Tracks the instances that the release does not fit, so that `status` reads only a few rows."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

from fleetspec.scheduler.lifecycle.registry import Registry, declared_in
from fleetspec.scheduler.lifecycle.slots import Slots
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.tasks import Tasks

# A problem: the spec lacks the instance or its tenant key. A warning: its pins are not the spec's.
Severity = Literal["problem", "warning"]
_Agent = tuple[str, str]

CHECKED_IN_RELOAD = 2000  # rows; the others are checked in the background
SAMPLED = 20  # for each agent and severity


class Misfits:
    """A row is checked whenever it is saved, and whenever its agent's terms change."""

    def __init__(self, registry: Registry, slots: Slots, tasks: Tasks) -> None:
        self._registry, self._slots, self._tasks = registry, slots, tasks
        self._ids: dict[Severity, dict[_Agent, set[str]]] = {
            "problem": defaultdict(set),
            "warning": defaultdict(set),
        }
        self._terms: dict[_Agent, object] = {}
        self._worker: asyncio.Task[None] | None = None
        self._unchecked: dict[_Agent, Iterator[list[InstanceRow]]] = {}  # the pages that are left
        registry.database.counts.on_change = self._note

    @property
    def pending(self) -> list[_Agent]:
        """The agents whose rows are being checked in the background."""
        return list(self._unchecked) if self._worker and not self._worker.done() else []

    def sample(self) -> set[str]:
        groups = (ids for by_agent in self._ids.values() for ids in by_agent.values())
        return {each for ids in groups for each in itertools.islice(ids, SAMPLED)}

    def count_apart_from(self, read: set[str], severity: Severity) -> Counter[_Agent]:
        by_agent = self._ids[severity].items()
        return +Counter({agent: len(ids) - len(ids & read) for agent, ids in by_agent})

    async def follow_release(self) -> None:
        """Check the rows of each agent whose terms have changed, the smallest agents first."""
        database = self._registry.database
        for agent in database.counts.of_agent:
            terms = self._terms_of(agent)
            if agent not in self._terms or self._terms[agent] != terms:
                self._terms[agent], self._unchecked[agent] = terms, database.pages_of(*agent)
        size = database.counts.of_agent
        self._unchecked = dict(sorted(self._unchecked.items(), key=lambda entry: size[entry[0]]))
        checked = 0
        while self._unchecked and checked < CHECKED_IN_RELOAD:
            checked += self._check_next_page()
            await asyncio.sleep(0)
        if self._unchecked and not self.pending:
            self._worker = self._tasks.spawn(self._check_the_rest())

    async def _check_the_rest(self) -> None:
        while self._unchecked:
            self._check_next_page()
            await asyncio.sleep(0)
            await self._slots.lull()

    def _check_next_page(self) -> int:
        agent = next(iter(self._unchecked))
        if not (page := next(self._unchecked[agent], [])):
            del self._unchecked[agent]
        for row in page:
            self._note(row, row)
        return len(page)

    def _note(self, before: InstanceRow | None, after: InstanceRow | None) -> None:
        for by_agent in self._ids.values():
            if before and (ids := by_agent.get((before.tenant, before.agent))):
                ids.discard(before.id)
        if after and not after.scratch:
            for severity in self._severities(after):
                self._ids[severity][after.tenant, after.agent].add(after.id)

    def _severities(self, row: InstanceRow) -> Iterator[Severity]:
        agent = declared_in(self._registry.release, row)
        if agent is None or row.tenant_key not in self._registry.keyrings[row.tenant].by_id:
            yield "problem"
        if locations.differences(agent, row):
            yield "warning"

    def _terms_of(self, name: _Agent) -> object:
        """Return all that `_severities` reads of the release."""
        release = self._registry.release
        if (agent := release.agents.get(name)) is None:
            return None
        config, keys = agent.config, set(self._registry.keyrings[name[0]].by_id)
        shards = config.per_user and (config.per_user.owners, release.host.host)
        return config.keys, shards, config.group, agent.group_secrets, keys
