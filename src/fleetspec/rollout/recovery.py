"""Restores units from the bucket, for a lost host or for one whose storage was replaced."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fleetspec.contract import control, transit
from fleetspec.engine import runner
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.placement.ownership import Move, Ownership
from fleetspec.rollout.target import Target
from fleetspec.rollout.transfer import STEP_SECONDS
from fleetspec.spec import Fleet
from fleetspec.spec.problems import suggest
from fleetspec.ssh.errors import HostError

_NOTICE = transit.POLL_SECONDS + 2
_INCOMPLETE = "some instances were not recovered; fix that, or give them up with --partial"


def fence_earlier_machine(target: Target) -> None:
    """Stop the machine that had this host's name, in case it still runs somewhere.

    The name is declared lost, and the declaration is then lifted for the present storage alone.
    """
    with target.scheduler() as scheduler:
        scheduler.call(control.FENCE, transit.Loss(host=target.name))
        scheduler.call(control.VOUCH, transit.Vouch(as_lost=True), timeout=STEP_SECONDS)
    target.progress.vouched = True


@dataclass
class Rescue:
    hosts: tuple[str, ...]  # the lost ones
    living: tuple[str, ...]  # those to recover onto, if their storage was replaced
    partial: bool
    reports: list[transit.Recovered] = field(default_factory=list)

    @classmethod
    def of(cls, fleet: Fleet, name: str | None, *, partial: bool) -> "Rescue":
        if name is not None and name not in fleet.hosts:
            raise UsageError(f"there is no host {name[:100]!r}; {suggest(name, fleet.hosts)}")
        named = [name] if name else list(fleet.hosts)
        lost = tuple(each for each in named if fleet.hosts[each].state == "lost")
        if fleet.backup is None:
            raise UsageError(
                "the fleet has no `backup` to recover from; to start blank, run "
                f"`fleetspec lock --forget {name or next(iter(lost), 'HOST')}` and apply"
            )
        return cls(lost, tuple(each for each in named if each not in lost), partial)

    def require_loss(self, ownership: Ownership) -> None:
        if not self.hosts and ownership.missing.keys().isdisjoint(self.living):
            subject = f"{self.living[0]} is not" if len(self.living) == 1 else "no host is"
            raise UsageError(
                f"{subject} declared lost, or answers with replaced storage; once you are sure "
                "that a host is lost, set its `state: lost`"
            )

    def refill(self, healthy: Sequence[Target], say: Callable[[str], None]) -> dict[str, str]:
        """Recover onto the hosts whose storage was replaced. Return the failures, by host."""

        def work(target: Target) -> str:
            target.say("recover", "taking what its earlier storage had from the bucket")
            moves = [Move(unit, target.name, target.name) for unit in target.plan.recovers]
            return next(filter(None, self._recover(target, target.name, moves).values()), "")

        if replaced := [target for target in healthy if target.plan.recovers]:
            self._fence(healthy, say)
        failures = zip(replaced, runner.in_parallel(work, replaced), strict=True)
        return {target.name: failure for target, failure in failures if failure}

    def carry_out(
        self, moves: Iterable[Move], healthy: Sequence[Target], say: Callable[[str], None]
    ) -> dict[Move, str | None]:
        """Recover the lost hosts' units. Map each attempted move to its failure or None."""
        self._fence(healthy, say)
        outcomes: dict[Move, str | None] = {}
        queues: dict[str, dict[str, list[Move]]] = defaultdict(lambda: defaultdict(list))
        for move in moves:
            queues[move.target][move.source].append(move)

        def work(target: Target) -> None:
            for lost, own in queues[target.name].items():
                target.say("recover", f"taking what {lost} had from the bucket")
                outcomes.update(self._recover(target, lost, own))

        runner.in_parallel(work, healthy)
        return outcomes

    def _fence(self, healthy: Sequence[Target], say: Callable[[str], None]) -> None:
        if not healthy:
            raise FleetspecError("no living host is healthy, so nothing was recovered")
        with healthy[0].scheduler() as scheduler:
            for host in healthy[0].intent.fleet.hosts.values():
                if host.state == "lost":
                    scheduler.call(control.FENCE, transit.Loss(host=host.name))
        say(f"Declared the loss in the bucket; a host that still runs gets {_NOTICE} s to stop")
        time.sleep(_NOTICE)

    def _recover(self, target: Target, lost: str, moves: list[Move]) -> dict[Move, str | None]:
        units = tuple(move.unit for move in moves)
        seen = target.observed.health.failovers if target.observed.health else 0
        request = transit.Recovery(host=lost, units=units, partial=self.partial, failovers=seen)
        try:
            with target.scheduler() as scheduler:
                self.reports += scheduler.call(control.RECOVER, request, timeout=STEP_SECONDS)
                owners = scheduler.call(control.HEALTH).handovers
        except HostError as error:
            return dict.fromkeys(moves, f"the recovery failed: {error}")
        return {m: None if owners.get(m.unit) == target.name else _INCOMPLETE for m in moves}
