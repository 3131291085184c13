"""Plays activity through the scheduler's idle policy."""

import bisect
from dataclasses import dataclass

from fleetspec.contract.host import SuspendPolicy
from fleetspec.policy import idle
from fleetspec.simulate.activity import Activity, Pauses
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.outcome import Outcome, Size
from fleetspec.simulate.rents import Rents

ALWAYS_ON = SuspendPolicy(idle_after=None)
EVERY_CALL = SuspendPolicy(idle_after=0.0, waiting_after=0.0)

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


@dataclass(frozen=True)
class Simulator:
    prices: Rents | None

    def under(self, policy: SuspendPolicy, subject: Subject) -> Outcome:
        activity = subject.activity
        dormant = activity.dormant if policy.idle_after is None else 0.0
        outcome = Outcome(present=activity.present, awake=activity.working + dormant)
        outcome += self._through(activity.idle, policy, subject.cycle)
        # A wait holds its request open, as a turn of a conversation does.
        seen = idle.Observed(open_requests=1, holds=0, cpu_share=0.0, waits=idle.excused(policy, 1))
        waiting = ALWAYS_ON if idle.is_busy(seen) else idle.while_waiting(policy)
        outcome += self._through(activity.waits, waiting, subject.cycle)
        return self._priced(outcome, subject)

    def with_foresight(self, subject: Subject) -> Outcome:
        """Simulate sleeping through each pause longer than a cycle, and waking just in time."""
        activity = subject.activity
        outcome = Outcome(present=activity.present, awake=activity.working)
        for pauses in (activity.idle, activity.waits):
            short = bisect.bisect_right(pauses.lengths, subject.cycle.cost + _TIE)
            wakes = len(pauses) - short
            work = wakes * subject.cycle.cost
            outcome += Outcome(awake=pauses.total(0, short) + work, snapshot_work=work, wakes=wakes)
        return self._priced(outcome, subject)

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
        return outcome.priced(subject.size, byte_seconds, self.prices)
