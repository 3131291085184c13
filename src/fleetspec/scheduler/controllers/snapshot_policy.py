"""Follows each agent's snapshot policy: scheduled checkpoints, pruning and drills."""

import asyncio
import logging
import math
import time

from fleetspec.contract.host import AgentConfig, DrillPolicy, SnapshotPolicy
from fleetspec.policy import checkpoint_schedule, lifetimes
from fleetspec.policy.retention import UNDO_SECONDS, to_prune
from fleetspec.scheduler.controllers import default_policy
from fleetspec.scheduler.lifecycle import checkpoints, retention
from fleetspec.scheduler.lifecycle.instance import LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.agenda import NEVER, NEXT_ROUND, Agenda
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError, logged

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60
_DEFAULT_POLICY_PAUSE = 900


async def follow_forever(manager: InstanceManager) -> None:
    """Each agent has its own rounds, so that a slow drill delays no other agent's checkpoint."""
    followers: dict[tuple[str, str], Follower] = {}
    release = None
    while True:
        if release is not manager.release:
            release, earlier, followers = manager.release, followers, {}
            adopted = default_policy.record_adoptions(manager)
            for name, agent in release.agents.items():
                policy, known = agent.config.snapshots, earlier.get(name)
                if known and known.policy == policy:
                    followers[name] = known
                elif policy != SnapshotPolicy():
                    followers[name] = Follower(manager, name, policy, adopted.get(name))
        for name, follower in followers.items():
            if follower.next_round <= time.monotonic():
                manager.tasks.start_round(f"snapshot policy of {'/'.join(name)}", follower.run)
        await asyncio.sleep(1)


class Follower:
    def __init__(
        self,
        manager: InstanceManager,
        name: tuple[str, str],
        policy: SnapshotPolicy,
        adopted: float | None,
    ) -> None:
        """`adopted` is when the agent got the default policy, if it has that policy."""
        self._manager, self._tenant, self.policy, self._adopted = manager, name[0], policy, adopted
        self.next_round = 0.0
        self._agenda = Agenda(manager.database, name)
        self._deferred: set[str] = set()  # Their checkpoints wait for a shortage to end.
        self._drilled: dict[str, float] = {}  # when each that has a checkpoint last had a drill
        self._last_drill = 0.0

    async def run(self) -> None:
        """Run one round."""
        policy = self.policy
        periods = (policy.every, policy.drill.every if policy.drill else None)
        longest = _DEFAULT_POLICY_PAUSE if policy.implicit else _LONGEST_PAUSE
        pause = min([longest, *(period / 4 for period in periods if period)])
        try:
            while self._deferred and not self._is_short():
                self._agenda.add(self._deferred.pop())
            await self._agenda.visit_gently(time.time(), self._visit, pause)
            if not self._agenda.has_seen_all:
                pause = 0  # The round has taken that long already.
            elif policy.drill:
                await self._drill(policy.drill)
        finally:
            self.next_round = time.monotonic() + pause

    async def _visit(self, row: InstanceRow) -> float:
        self._drilled.pop(row.id, None)
        if row.scratch or row.quarantined:
            return NEVER
        if not self._manager.registry.declared(row):
            return NEXT_ROUND  # A reload may declare it again without changing its row.
        if row.checkpointed and self.policy.drill:
            self._drilled[row.id] = row.drill.at if row.drill else 0.0
            self._last_drill = max(self._last_drill, self._drilled[row.id])
        return min(await self._checkpoint(row), await self._prune(row))

    async def _checkpoint(self, row: InstanceRow) -> float:
        """Take the checkpoint if it is due, and return when to look again."""
        every, adopted = self.policy.every, self._adopted

        def is_due(row: InstanceRow, now: float) -> bool:
            # An instance that owes a restore has not run since it was recovered.
            if every is None or row.owes_restore:
                return False
            times = (row.created, row.since, row.checkpointed)
            history = checkpoint_schedule.History(row.id, row.state, *times)
            return checkpoint_schedule.is_due(history, every, now, adopted)

        if not (every and is_due(row, NEVER)):
            return NEVER
        if is_due(row, time.time()):
            if self._is_short():
                self._deferred.add(row.id)
                return NEVER
            with logged(log):
                async with self._manager.lock_to_save(self._manager.registry.load(row)) as locked:
                    if is_due(locked.row, time.time()):
                        await _take_scheduled(self._manager, locked)
        return max(row.checkpointed, row.created) + every

    async def _prune(self, row: InstanceRow) -> float:
        """Prune the expired checkpoints, and return when the next may expire."""
        manager, policy, now = self._manager, self.policy, time.time()
        if policy.keep is None:
            return NEVER
        infos = [checkpoint.info for checkpoint in manager.database.checkpoints(row.id)]
        if not (to_prune(infos, policy, now) or lifetimes.surplus_of_actions(infos, policy)):
            unkept, ages = to_prune(infos, policy, NEVER), (policy.keep.within, UNDO_SECONDS)
            ends = (info.created + age for info in infos if info.id in unkept for age in ages)
            return min((end for end in ends if end >= now), default=NEVER)
        if retention.expired_checkpoints(manager, row):
            with logged(log):
                async with manager.lock(manager.registry.load(row), fetch=False) as locked:
                    expired = retention.expired_checkpoints(manager, locked.row)
                    await checkpoints.prune(manager, locked, expired)
        return NEXT_ROUND  # One may be in use, or kept until a new release has passed its soak.

    async def _drill(self, policy: DrillPolicy) -> None:
        """Drill those that were drilled longest ago, so that every instance has its turn."""
        if not self._drilled or time.time() - self._last_drill < policy.every:
            return
        from fleetspec.scheduler.inspection import drills  # It is not part of the core.

        for gone in list(self._manager.database.lacking(self._drilled)):
            del self._drilled[gone]
        ids = list(self._drilled)
        sample = sorted(ids, key=self._drilled.__getitem__)[: math.ceil(len(ids) * policy.sample)]
        for instance in self._manager.registry.load_ids(sample):
            with logged(log):
                await drills.drill(self._manager, instance, None)

    def _is_short(self) -> bool:
        return self.policy.implicit and bool(default_policy.shortage(self._manager, self._tenant))


async def _take_scheduled(manager: InstanceManager, instance: LockedInstance) -> None:
    """A checkpoint that fails or is not quiesced is alerted once, however often that happens."""
    earlier = instance.row.problems.get("checkpoint", "")
    if report := await _attempt(manager, instance):
        event, text = report
        if earlier.partition(":")[0] != text.partition(":")[0]:
            manager.alert(event, instance.row.name, text)
        await instance.set_problem("checkpoint", text)


async def _attempt(manager: InstanceManager, instance: LockedInstance) -> tuple[str, str] | None:
    """Return the alert's event and the problem's text, if there is something to report."""
    try:
        saved = await checkpoints.create(manager, instance, "scheduled")
    except OperationError as error:
        return "checkpoint failed", f"a scheduled checkpoint failed: {error}"
    config = instance.agent.config
    # An instance without memory has nothing to quiesce, and that loss was reported already.
    if saved.consistency == "crash" and saved.template and _expects_quiescing(config):
        cause = saved.note or "it has no `quiesce` hook or callback"
        remedy = "fix that, or set `consistency: crash`" if config.group else "fix that"
        text = f"its last scheduled checkpoint is only crash-consistent: {cause}; {remedy}"
        return "checkpoint not quiesced", text
    return None


def _expects_quiescing(config: AgentConfig) -> bool:
    return config.group.consistency == "application" if config.group else bool(config.hooks.quiesce)
