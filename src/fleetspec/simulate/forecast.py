"""What a trace would cost."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from fleetspec.contract.bench import Results
from fleetspec.contract.host import SuspendPolicy
from fleetspec.contract.names import agent_of
from fleetspec.contract.pauses import LONGEST_THRESHOLD, DelayBudget, PauseKind
from fleetspec.errors import UsageError
from fleetspec.simulate import activity, benchmarks, cycles, report
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.outcome import Size
from fleetspec.simulate.replay import ALWAYS_ON, Simulator, Subject
from fleetspec.simulate.report import Line, Report
from fleetspec.simulate.trace import Span, Trace
from fleetspec.spec import Agent, Fleet
from fleetspec.spec.model.tenants import DEFAULT_SUSPEND, Blueprint
from fleetspec.spec.policies import suspend_policies
from fleetspec.spec.problems import shown, suggest

Threshold = float | Literal["auto"] | None

USUAL_BUDGET = DelayBudget(of_busy_time=0.01)
_USUAL = Blueprint()


@dataclass(frozen=True)
class Assumptions:
    """The command's options, which override the fleet's settings."""

    fleet: Fleet | None = None
    agent: str | None = None
    policy: str | None = None
    thresholds: Mapping[PauseKind, Threshold] = dataclasses.field(default_factory=dict)
    delay_budget: tuple[DelayBudget | None] | None = None  # It holds the option, if that is given.
    snapshot_size: int | None = None
    written: int | None = None
    read: int | None = None
    cycle_cost: float | None = None
    wake_delay: float | None = None
    bench: Results | None = None

    def subjects(self, trace: Trace) -> dict[str, Subject]:
        """A name such as TENANT/AGENT/ID is taken for that agent of the fleet."""
        agents = {agent.id: agent for agent in self.fleet.agents()} if self.fleet else {}
        if self.agent and self.agent not in agents:
            remedy = suggest(self.agent, agents, "name its fleet with -f")
            raise UsageError(f"--agent: there is no agent {shown(self.agent)}; {remedy}")
        named = self._named(self.policy) if self.policy else None
        in_use = {agent.suspend for agent in agents.values()}
        usual = in_use.pop() if len(in_use) == 1 else self._named(DEFAULT_SUSPEND)
        if "idle" in self.thresholds and not self.agent:
            named = named or ALWAYS_ON  # as in a spec, `waiting_after` is then off unless given
        subjects = {}
        for name, spans in sorted(trace.spans.items()):
            agent = agents.get(self.agent or agent_of(name))
            policy = named or (agent.suspend if agent else usual)
            subjects[name] = self._subject(name, spans, policy, agent, trace.cycles.get(name))
        return subjects

    def _named(self, name: str) -> SuspendPolicy:
        policies = self.fleet.suspend_policies if self.fleet else suspend_policies({})
        if name not in policies:
            remedy = suggest(name, policies)
            raise UsageError(f"--policy: there is no suspend policy {shown(name)}; {remedy}")
        return policies[name]

    def _subject(
        self,
        name: str,
        spans: list[Span],
        policy: SuspendPolicy,
        agent: Agent | None,
        measured: Cycle | None,
    ) -> Subject:
        like = agent or _USUAL
        snapshot = like.memory
        if self.bench:
            agent_id = agent.id if agent else agent_of(name)
            figures = benchmarks.closest(self.bench, agent_id, like.memory)
            snapshot, measured = figures.snapshot_bytes, benchmarks.cycle(figures)
        snapshot = snapshot if self.snapshot_size is None else self.snapshot_size
        return Subject(
            activity=activity.of(spans),
            policy=self._overridden(policy),
            size=Size(like.vcpus, like.memory),
            stored=like.disk,
            snapshot=snapshot,
            cycle=self._cycle(measured or cycles.estimated(snapshot)),
            written=snapshot if self.written is None else self.written,
            read=snapshot if self.read is None else self.read,
        )

    def _overridden(self, policy: SuspendPolicy) -> SuspendPolicy:
        given: dict[PauseKind, Threshold] = {
            "idle": policy.idle_after,
            "waiting": policy.waiting_after,
        }
        given |= {**dict.fromkeys(policy.auto, "auto"), **self.thresholds}
        auto = tuple(kind for kind in get_args(PauseKind) if given[kind] == "auto")
        idle, waiting = (LONGEST_THRESHOLD if each == "auto" else each for each in given.values())
        (budget,) = self.delay_budget or (policy.delay_budget if policy.auto else USUAL_BUDGET,)
        return SuspendPolicy(
            idle_after=idle, waiting_after=waiting, auto=auto, delay_budget=budget if auto else None
        )

    def _cycle(self, otherwise: Cycle) -> Cycle:
        cost = self.cycle_cost
        cycle = otherwise if cost is None else Cycle(cost, cost / 2)
        if self.wake_delay is None:
            return cycle
        if self.wake_delay > cycle.cost:
            raise UsageError(
                f"--wake-delay: it is a part of --cycle-cost ({cycle.cost:g}s); raise that"
            )
        return cycle._replace(wake=self.wake_delay)


def forecast(title: str, simulator: Simulator, subjects: Mapping[str, Subject]) -> Report:
    agents = {
        name: Line(simulator.under(one.policy, one), simulator.under(ALWAYS_ON, one))
        for name, one in subjects.items()
    }
    whole = report.summed(agents.values())
    strategies = {"policy": whole.outcome, "always_on": whole.always_on}
    strategies |= report.alternatives(simulator, list(subjects.values()))
    return Report(title, simulator.prices, agents, strategies)
