"""What the hosts' records cost, and what other policies would have made of their activity."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fleetspec.contract.metering import ActivitySpan, AgentUse
from fleetspec.simulate import activity
from fleetspec.simulate.activity import Activity, Pauses
from fleetspec.simulate.outcome import Outcome, Size
from fleetspec.simulate.replay import ALWAYS_ON, Cycle, Simulator, Subject
from fleetspec.simulate.report import Line, Report, summed
from fleetspec.simulate.trace import Span
from fleetspec.spec import Fleet


class Records:
    """By today's TENANT/AGENT, over all hosts."""

    def __init__(
        self, fleet: Fleet, uses: Iterable[AgentUse], spans: Iterable[ActivitySpan]
    ) -> None:
        self._prices, renames = fleet.prices, fleet.renames
        self._uses: dict[str, list[AgentUse]] = defaultdict(list)
        self._spans: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
        for use in uses:
            name = f"{use.tenant}/{use.agent}"
            self._uses[renames.get(name, name)].append(use)
        for span in spans:
            name = f"{span.tenant}/{span.agent}"
            own = self._spans[renames.get(name, name)][span.instance]
            own.append(Span(span.start, span.end, span.state))

    def report(self, title: str) -> Report:
        agents = {name: summed([*map(self._line, own)]) for name, own in sorted(self._uses.items())}
        whole = summed(agents.values())
        strategies = {"recorded": whole.outcome, "always_on": whole.always_on}
        return Report(title, self._prices is not None, agents, strategies)

    def simulator(self) -> Simulator:
        """With the sleeps and wakes that were measured."""
        uses = [use for own in self._uses.values() for use in own]
        wakes, sleeps = sum(use.wakes for use in uses), sum(use.sleeps for use in uses)
        if not (wakes and sleeps):
            return Simulator(Cycle(), self._prices)
        wake = sum(use.delay for use in uses) / wakes
        sleep = sum(use.sleeping for use in uses) / sleeps
        return Simulator(Cycle(sleep + wake, wake), self._prices)

    def subjects(self) -> list[Subject]:
        return [self._subject(name, own) for name, own in self._uses.items()]

    def trace(self) -> dict[str, list[Span]]:
        """On one clock, which starts at the first span."""
        instances = {
            f"{name}/{instance}": spans
            for name, own in self._spans.items()
            for instance, spans in own.items()
        }
        first = min((span.start for spans in instances.values() for span in spans), default=0.0)
        return {
            name: activity.without_overlap(
                Span(round(start - first, 3), round(end - first, 3), state)
                for start, end, state in spans
            )
            for name, spans in instances.items()
        }

    def _line(self, use: AgentUse) -> Line:
        outcome = Outcome(
            present=use.present,
            awake=use.awake,
            snapshot_work=min(use.awake, use.delay + use.sleeping + use.checkpointing),
            wakes=use.wakes,
            delay=use.delay,
        )
        always_on = Outcome(present=use.present, awake=use.present)
        size = Size(use.vcpus, use.memory)
        return Line(*(o.priced(size, use.byte_seconds, self._prices) for o in (outcome, always_on)))

    def _subject(self, name: str, uses: Sequence[AgentUse]) -> Subject:
        present = sum(use.present for use in uses)
        used = [activity.of(spans) for spans in self._spans.get(name, {}).values()]
        # The time before an instance's first span and after its last is one more pause.
        rest = max(0.0, present - sum(one.present for one in used))
        pauses = Pauses(rest / len(used) for _ in used)
        outside = Activity(0.0, pauses, Pauses(()), dormant=0.0 if used else rest)
        usual = max(uses, key=lambda use: use.present)
        return Subject(
            activity=activity.pooled([*used, outside]),
            policy=ALWAYS_ON,
            size=Size(usual.vcpus, usual.memory),
            stored=sum(use.byte_seconds for use in uses) / present if present else 0.0,
            snapshot=0.0,
        )


def by_tenant(agents: Mapping[str, Line]) -> dict[str, dict[str, Line]]:
    tenants: dict[str, dict[str, Line]] = defaultdict(dict)
    for name, line in agents.items():
        tenant, _, agent = name.partition("/")
        tenants[tenant][agent] = line
    return tenants
