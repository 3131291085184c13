"""What the hosts' records cost, and what other policies would have made of their activity."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fleetspec.contract.metering import ActivitySpan, AgentUse
from fleetspec.policy import pricing
from fleetspec.simulate import activity, cycles
from fleetspec.simulate.activity import Activity, Pauses
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.outcome import Outcome, Size
from fleetspec.simulate.replay import ALWAYS_ON, Simulator, Subject
from fleetspec.simulate.report import Line, Report, summed
from fleetspec.simulate.trace import Span, Trace
from fleetspec.spec import Fleet
from fleetspec.spec.model import prices


class Records:
    """The records of all hosts, by each agent's current TENANT/AGENT name."""

    def __init__(
        self, fleet: Fleet, uses: Iterable[AgentUse], spans: Iterable[ActivitySpan]
    ) -> None:
        self._prices, renames = prices.complete(fleet.prices), fleet.renames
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
        return Report(title, self._prices, agents, strategies)

    def unpriced_models(self) -> list[str]:
        models = (model for own in self._uses.values() for use in own for model in use.tokens)
        return pricing.unpriced(self._prices, models) if self._prices else []

    def simulator(self) -> Simulator:
        return Simulator(self._prices)

    def subjects(self) -> list[Subject]:
        return [self._subject(name, own) for name, own in self._uses.items()]

    def trace(self) -> Trace:
        """Return the activity as a trace whose clock starts at the first span."""
        instances = (spans for own in self._spans.values() for spans in own.values())
        first = min((span.start for spans in instances for span in spans), default=0.0)
        flat, measured = {}, {}
        for name, own in self._spans.items():
            cycle = _measured(self._uses.get(name, ()))
            for instance, spans in own.items():
                flat[f"{name}/{instance}"] = activity.without_overlap(
                    Span(round(start - first, 3), round(end - first, 3), state)
                    for start, end, state in spans
                )
                if cycle:
                    measured[f"{name}/{instance}"] = cycle
        return Trace(flat, measured)

    def _line(self, use: AgentUse) -> Line:
        work = min(use.awake, use.delay + use.sleeping + use.checkpointing)
        outcome = Outcome(
            use.present, use.awake, work, use.wakes, use.delay, written=use.written, read=use.read
        )
        always_on = Outcome(present=use.present, awake=use.present)
        size = Size(use.vcpus, use.memory)
        return Line(
            outcome.priced(size, use.byte_seconds, self._prices) + self._models(use),
            always_on.priced(size, _without_snapshots(use), self._prices) + self._models(use),
        )

    def _models(self, use: AgentUse) -> Outcome:
        cost = pricing.of_tokens(self._prices, use.tokens) if self._prices else 0.0
        return Outcome(tokens=sum(each.total for each in use.tokens.values()), token_cost=cost)

    def _subject(self, name: str, uses: Sequence[AgentUse]) -> Subject:
        present = sum(use.present for use in uses)
        used = [activity.of(spans) for spans in self._spans.get(name, {}).values()]
        # The time before an instance's first span and after its last is one more pause.
        rest = max(0.0, present - sum(one.present for one in used))
        pauses = Pauses(rest / len(used) for _ in used)
        outside = Activity(0.0, pauses, Pauses(()), dormant=0.0 if used else rest)
        usual = max(uses, key=lambda use: use.present)
        stored = sum(map(_without_snapshots, uses))
        asleep = present - sum(use.awake for use in uses)
        snapshot: float = usual.memory  # An agent that has never slept might store all of it.
        if asleep > 0 and any(use.sleeps or use.snapshot_byte_seconds for use in uses):
            snapshot = min(snapshot, (sum(use.byte_seconds for use in uses) - stored) / asleep)
        sleeps, wakes = sum(use.sleeps for use in uses), sum(use.wakes for use in uses)
        return Subject(
            activity=activity.pooled([*used, outside]),
            policy=ALWAYS_ON,
            size=Size(usual.vcpus, usual.memory),
            stored=stored / present if present else 0.0,
            snapshot=snapshot,
            cycle=_measured(uses) or cycles.estimated(snapshot),
            written=sum(use.written for use in uses) / sleeps if sleeps else snapshot,
            read=sum(use.read for use in uses) / wakes if wakes else snapshot,
            models=sum(map(self._models, uses), Outcome()),
        )


def _without_snapshots(use: AgentUse) -> float:
    return max(0.0, use.byte_seconds - use.snapshot_byte_seconds)


def _measured(uses: Sequence[AgentUse]) -> Cycle | None:
    wakes, sleeps = sum(use.wakes for use in uses), sum(use.sleeps for use in uses)
    if not (wakes and sleeps):
        return None
    wake = sum(use.delay for use in uses) / wakes
    return Cycle(sum(use.sleeping for use in uses) / sleeps + wake, wake)
