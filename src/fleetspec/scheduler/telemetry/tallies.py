"""Counts how each side of an agent does, from the last change to how the agent starts."""

import bisect
from dataclasses import dataclass, field

from fleetspec.contract.releases import LATENCY_BOUNDS, Side, SideReport
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.telemetry.views import InstanceView


@dataclass
class Tally:
    requests: int = 0
    errors: int = 0
    crashes: int = 0
    latency: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    instances: set[str] = field(default_factory=set)
    causes: dict[str, str] = field(default_factory=dict)  # of failed instances, by id
    lasting: set[str] = field(default_factory=set)  # those that a later start does not clear

    def note_request(self, status: int | None, seconds: float = 0.0) -> None:
        """`status` is None if the agent gave no reply."""
        self.requests += 1
        self.errors += status is None or status >= 500
        if status is not None:
            self.latency[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def note_start(self, instance_id: str, failure: str | None, *, lasts: bool = False) -> None:
        self.instances.add(instance_id)
        if failure:
            self.causes[instance_id] = failure
            self.lasting.update([instance_id] * lasts)
        elif instance_id not in self.lasting:
            self.causes.pop(instance_id, None)


@dataclass
class _Period:
    """The time for which an agent has had the same boot, and its canary too."""

    boots: object
    earlier_error_share: float
    sides: dict[Side, Tally] = field(default_factory=dict)


class Tallies:
    def __init__(self) -> None:
        self._periods: dict[tuple[str, str], _Period] = {}

    def of(self, agent: Agent) -> Tally:
        sides = self._period(agent).sides
        return sides.get(agent.side) or sides.setdefault(agent.side, Tally())

    def for_requests(self, instance: InstanceView) -> Tally:
        """An instance that runs an earlier boot, as after a rollback, counts for neither side."""
        agent = instance.declared
        return self.of(agent) if agent and agent.config.boot == instance.row.boot else Tally()

    def report(self, agent: Agent, restarting: int) -> SideReport:
        tally = self.of(agent)
        return SideReport(
            agent=f"{agent.config.tenant}/{agent.config.name}",
            side=agent.side,
            requests=tally.requests,
            errors=tally.errors,
            crashes=tally.crashes,
            latency=tuple(tally.latency) if tally.requests else (),
            instances=len(tally.instances),
            failed_instances=len(tally.causes),
            cause=next(reversed(tally.causes.values()), ""),
            restarting=restarting,
            earlier_error_share=self._period(agent).earlier_error_share,
        )

    def _period(self, agent: Agent) -> _Period:
        config = (agent.stable or agent.origin or agent).config
        name, boots = (
            (config.tenant, config.name),
            (config.boot, config.canary and config.canary.boot),
        )
        period = self._periods.get(name)
        if period is None or period.boots != boots:
            stable = period.sides.get("stable") if period else None
            share = stable.errors / stable.requests if stable and stable.requests else 0.0
            period = self._periods[name] = _Period(boots, share)
        return period
