"""Measures the pauses and cycles of instances with `auto` thresholds, and gives their policies."""

import time
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from fleetspec.contract.host import SuspendPolicy
from fleetspec.contract.pauses import History, PauseKind
from fleetspec.policy import adaptive
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.telemetry.views import InstanceView, RegistryView


@dataclass
class _Watch:
    history: History
    since: float
    state: PauseKind | Literal["working"] = "idle"
    is_busy: bool = False  # It had CPU work or a hold at the last look.


class Pauses:
    def __init__(self, registry: RegistryView) -> None:
        self._registry = registry
        self._watches: dict[str, _Watch] = {}  # of the instances that run

    def resolved(self, row: InstanceRow, policy: SuspendPolicy) -> SuspendPolicy:
        if not (policy.auto and row.boot):
            return policy
        watch, prices = self._watches.get(row.id), self._registry.release.host.prices
        history = watch.history if watch else row.pauses or History()
        situation = adaptive.Situation(prices, row.boot.vcpus, row.boot.memory, history.snapshot)
        return adaptive.resolved(policy, history, situation)

    def note(self, instance: InstanceView, at: float, *, is_busy: bool | None = None) -> None:
        """Take account of what the instance has been doing since `at`."""
        row, policy = instance.row, _auto_policy(instance)
        if policy is None or not instance.is_running:
            self.forget(row.id)
            return
        watch = self._watches.setdefault(row.id, _Watch(row.pauses or History(), at))
        watch.is_busy = watch.is_busy if is_busy is None else is_busy
        ended, budget = watch.state, policy.delay_budget
        if watch.is_busy or instance.working_requests:
            watch.state = "working"
        else:
            watch.state = "waiting" if instance.awaited else "idle"
        if watch.state != ended:
            seconds, watch.since = max(0.0, at - watch.since), max(at, watch.since)
            if ended == "working":
                watch.history = adaptive.after_work(watch.history, seconds, budget)
            else:
                watch.history = adaptive.after_pause(watch.history, ended, seconds, budget)

    def forget(self, instance_id: str) -> None:
        self._watches.pop(instance_id, None)

    def at_sleep(
        self, instance: InstanceView, seconds: float, written: int, stored: int
    ) -> History | None:
        """Return the history for the commit of a sleep."""
        if (watch := self._watches.get(instance.row.id)) is None:
            return None
        history = adaptive.after_measuring(watch.history, sleep=seconds, written=written)
        pause = None if watch.state == "working" else (watch.state, watch.since)
        return replace(history, asleep_in=pause, snapshot=stored)

    def note_read(self, instance: InstanceView, read: int) -> None:
        if (watch := self._watches.get(instance.row.id)) and watch.history.cycle:
            watch.history = adaptive.after_measuring(watch.history, read=read)

    def came_up(self, instance: InstanceView, seconds: float, *, from_sleep: bool) -> None:
        """A start or a wake has just ended. Its time is no part of any pause."""
        watch, policy = self._watches.get(instance.row.id), _auto_policy(instance)
        if not (watch and policy):
            return
        watch.since, history = time.time(), watch.history
        if from_sleep and history.asleep_in:
            kind, began = history.asleep_in
            length = watch.since - seconds - began
            history = adaptive.after_pause(history, kind, length, policy.delay_budget)
            history = adaptive.after_measuring(adaptive.after_delay(history, seconds), wake=seconds)
        watch.history = replace(history, asleep_in=None)


def _auto_policy(instance: InstanceView) -> SuspendPolicy | None:
    agent = instance.declared
    return agent.config.suspend if agent and agent.config.suspend.auto else None
