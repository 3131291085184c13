"""Plays activity through the scheduler's idle policy."""

import bisect
from dataclasses import dataclass, replace

from fleetspec.contract import pauses as learned
from fleetspec.contract.host import SuspendPolicy
from fleetspec.contract.prices import Prices
from fleetspec.policy import adaptive, idle, pricing
from fleetspec.simulate.activity import Activity, Pauses
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.outcome import Outcome, Size

ALWAYS_ON = SuspendPolicy(idle_after=None)
EVERY_CALL = SuspendPolicy(idle_after=0.0, waiting_after=0.0)
NO_MODELS = Outcome()

# A pause as long as its threshold is ended in time, however its subtraction was rounded.
_TIE = 1e-5


@dataclass(frozen=True)
class Subject:
    """One agent, or several that are alike."""

    activity: Activity
    policy: SuspendPolicy
    size: Size
    stored: float  # bytes for each instance, at all times
    snapshot: float  # the extra bytes while it sleeps
    cycle: Cycle
    written: float = 0.0  # the bytes of snapshot that a cycle moves
    read: float = 0.0
    models: Outcome = NO_MODELS  # its tokens and their cost, which no policy changes


@dataclass(frozen=True)
class Simulator:
    prices: Prices | None

    def under(self, policy: SuspendPolicy, subject: Subject) -> Outcome:
        if policy.auto:
            return self._priced(self._learning(policy, subject), subject)
        activity = subject.activity
        dormant = activity.dormant if policy.idle_after is None else 0.0
        outcome = Outcome(present=activity.present, awake=activity.working + dormant)
        outcome += self._through(activity.idle, policy, subject.cycle)
        outcome += self._through(activity.waits, _while_waiting(policy), subject.cycle)
        return self._priced(outcome, subject)

    def with_foresight(self, subject: Subject) -> Outcome:
        """Simulate sleeping through each pause that pays for a cycle, and waking just in time."""
        activity = subject.activity
        outcome = Outcome(present=activity.present, awake=activity.working)
        worthwhile = subject.cycle.cost
        if self.prices and (rate := subject.size.rate(self.prices)):
            worthwhile += pricing.of_transfers(self.prices, subject.written, subject.read) / rate
        for pauses in (activity.idle, activity.waits):
            short = bisect.bisect_right(pauses.lengths, worthwhile + _TIE)
            wakes = len(pauses) - short
            work = wakes * subject.cycle.cost
            outcome += Outcome(awake=pauses.total(0, short) + work, snapshot_work=work, wakes=wakes)
        return self._priced(outcome, subject)

    def _learning(self, policy: SuspendPolicy, subject: Subject) -> Outcome:
        """Choose the threshold of each pause before its length is known, as a scheduler does."""
        activity, cycle, budget = subject.activity, subject.cycle, policy.delay_budget
        moved = {"written": subject.written, "read": subject.read}
        measured = learned.Cycle(sleep=cycle.cost - cycle.wake, wake=cycle.wake, **moved)
        situation = adaptive.Situation(self.prices, *subject.size, subject.snapshot)
        history, awake, wakes, delay = learned.History(cycle=measured), 0.0, 0, 0.0
        fixed = {"idle": policy.idle_after, "waiting": _while_waiting(policy).idle_after}
        for state, length in activity.course:
            if state == "working":
                history, awake = adaptive.after_work(history, length, budget), awake + length
                continue
            is_auto = state in policy.auto
            after = (
                adaptive.threshold(history, state, budget, situation) if is_auto else fixed[state]
            )
            if after is None or length - _TIE < after:
                awake += length
            else:
                waited = cycle.wake + max(0.0, after + measured.sleep - length)
                awake, wakes, delay = awake + after + cycle.cost, wakes + 1, delay + waited
                history = adaptive.after_delay(history, waited)
            history = adaptive.after_pause(history, state, length, budget)
        return Outcome(activity.present, awake, wakes * cycle.cost, wakes, delay)

    def _through(self, pauses: Pauses, policy: SuspendPolicy, cycle: Cycle) -> Outcome:
        short = bisect.bisect_left(
            pauses.lengths, True, key=lambda length: idle.should_sleep(policy, length - _TIE)
        )
        wakes, threshold = len(pauses) - short, policy.idle_after or 0.0
        work = wakes * cycle.cost
        # A call that comes while the agent is being saved waits for that too.
        saved_after = threshold + cycle.cost - cycle.wake
        early = max(short, bisect.bisect_left(pauses.lengths, saved_after))
        held = (early - short) * saved_after - pauses.total(short, early)
        return Outcome(
            awake=pauses.total(0, short) + wakes * threshold + work,
            snapshot_work=work,
            wakes=wakes,
            delay=wakes * cycle.wake + max(0.0, held),
        )

    def _priced(self, outcome: Outcome, subject: Subject) -> Outcome:
        byte_seconds = outcome.present * subject.stored + outcome.asleep * subject.snapshot
        wakes = outcome.wakes
        outcome = replace(outcome, written=wakes * subject.written, read=wakes * subject.read)
        return outcome.priced(subject.size, byte_seconds, self.prices) + subject.models


def _while_waiting(policy: SuspendPolicy) -> SuspendPolicy:
    """A wait holds its request open, as a turn of a conversation does."""
    seen = idle.Observed(open_requests=1, holds=0, cpu_share=0.0, waits=idle.excused(policy, 1))
    return ALWAYS_ON if idle.is_busy(seen) else idle.while_waiting(policy)
