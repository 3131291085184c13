"""Having living hosts take a lost host's units from the bucket."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fleetspec.contract import control, transit
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.plan.custody import Move
from fleetspec.rollout import engine
from fleetspec.rollout.moving import STEP_SECONDS
from fleetspec.rollout.target import Target
from fleetspec.spec import Fleet
from fleetspec.spec.problems import suggest
from fleetspec.ssh.errors import HostError

_NOTICE = transit.POLL_SECONDS + 2


@dataclass
class Rescue:
    hosts: tuple[str, ...]  # the lost ones
    partial: bool
    reports: list[transit.Recovered] = field(default_factory=list)

    @classmethod
    def of(cls, fleet: Fleet, name: str | None, *, partial: bool) -> "Rescue":
        lost = tuple(host.name for host in fleet.hosts.values() if host.state == "lost")
        if name is not None and name not in fleet.hosts:
            raise UsageError(f"there is no host {name[:100]!r}; {suggest(name, fleet.hosts)}")
        if not lost or name not in (None, *lost):
            raise UsageError(
                f"{name or 'no host'} is {'not ' * bool(name)}declared lost; "
                "once you are sure that it is, set its `state: lost`"
            )
        if fleet.backup is None:
            raise UsageError(
                "the fleet has no `backup` to recover from; to start blank elsewhere, run "
                f"`fleetspec lock --forget {name or lost[0]}` and apply"
            )
        return cls((name,) if name else lost, partial)

    def carry_out(
        self, moves: Iterable[Move], healthy: Sequence[Target], say: Callable[[str], None]
    ) -> dict[Move, str | None]:
        """As `moving.carry_out`."""
        self._fence(healthy, say)
        outcomes: dict[Move, str | None] = {}
        queues: dict[str, dict[str, list[Move]]] = defaultdict(lambda: defaultdict(list))
        for move in moves:
            queues[move.target][move.source].append(move)

        def work(target: Target) -> None:
            for lost, own in queues[target.name].items():
                target.say("recover", f"taking what {lost} had from the bucket")
                outcomes.update(self._recover(target, lost, own))

        engine.in_parallel(work, healthy)
        return outcomes

    def _fence(self, healthy: Sequence[Target], say: Callable[[str], None]) -> None:
        if not healthy:
            raise FleetspecError("no living host is healthy, so nothing was recovered")
        with healthy[0].scheduler() as scheduler:
            for host in healthy[0].fleet.hosts.values():
                if host.state == "lost":
                    scheduler.call(control.FENCE, transit.Loss(host=host.name))
        say(f"Declared the loss in the bucket; a host that still runs gets {_NOTICE} s to stop")
        time.sleep(_NOTICE)

    def _recover(self, target: Target, lost: str, moves: list[Move]) -> dict[Move, str | None]:
        units = tuple(move.unit for move in moves)
        request = transit.Recovery(host=lost, units=units, partial=self.partial)
        try:
            with target.scheduler() as scheduler:
                self.reports += scheduler.call(control.RECOVER, request, timeout=STEP_SECONDS)
                owners = scheduler.call(control.HEALTH).handovers
        except HostError as error:
            return dict.fromkeys(moves, f"the recovery failed: {error}")
        failure = "some instances were not recovered; mend that, or give them up with --partial"
        return {move: None if owners.get(move.unit) == target.name else failure for move in moves}
