"""The staged rollout: wave after wave, until a group has had more failures than it allows."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fleetspec.contract import control
from fleetspec.engine import runner
from fleetspec.engine.scripts import PATIENCE, script
from fleetspec.errors import FleetspecError
from fleetspec.placement.waves import Wave
from fleetspec.planning import losses
from fleetspec.rollout import deploy_context, health_check
from fleetspec.rollout.target import Interrupted, Target
from fleetspec.ssh.errors import HostError, UnreachableError, printable

Outcome = Literal["changed", "unchanged", "failed", "unreachable", "not attempted"]

ERASE_SECONDS = 600


@dataclass
class Rollout:
    targets: dict[str, Target]
    waves: Sequence[Wave]
    announce: Callable[[str], None]
    interrupted: Callable[[], bool]
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    stopped_because: str = ""

    def run(self) -> None:
        for name, target in self.targets.items():
            if target.plan.errors:
                unreachable = target.plan.state == "unreachable"
                self.outcomes[name] = "unreachable" if unreachable else "failed"
                self.reasons[name] = "\n".join(target.plan.errors)
            else:
                self.outcomes[name] = "not attempted" if target.plan.has_changes else "unchanged"
        failures: Counter[str] = Counter()
        total = max((wave.number for wave in self.waves), default=0)
        for index, wave in enumerate(self.waves):
            if self._is_waiting(wave):
                hosts = ", ".join(wave.hosts)
                self.announce(f"Wave {wave.number} of {total} ({wave.group}): {hosts}")
            runner.in_parallel(self._apply, self._healthy(wave))
            within_limit = failures[wave.group] + self._failed(wave) <= wave.max_failures
            more_to_do = any(map(self._is_waiting, self.waves[index + 1 :]))
            if not wave.soak or (within_limit and self._soak(wave, more_to_do)):
                runner.in_parallel(self._erase, self._healthy(wave))
                runner.in_parallel(self._retire, self._healthy(wave))
            failures[wave.group] += self._failed(wave)
            if self.interrupted():
                self.stopped_because = "interrupted"
                return
            if failures[wave.group] > wave.max_failures:
                self.stopped_because = (
                    f"{failures[wave.group]} failed in group {wave.group}, "
                    f"and its max_failures is {wave.max_failures}"
                )
                return

    def fail(self, name: str, reason: str) -> None:
        self.outcomes[name] = "failed"
        self.reasons[name] = "\n".join(filter(None, [self.reasons.get(name), reason]))

    def _is_waiting(self, wave: Wave) -> bool:
        return any(self.outcomes[name] == "not attempted" for name in wave.hosts)

    def _healthy(self, wave: Wave) -> list[Target]:
        return [self.targets[name] for name in wave.hosts if name not in self.reasons]

    def _failed(self, wave: Wave) -> int:
        return sum(name in self.reasons for name in wave.hosts)

    def _apply(self, target: Target) -> None:
        if not target.plan.has_changes:
            with self._recording_failure(target):
                health_check.record_commit(target)
            return
        with self._recording_failure(target, undo=lambda: _revert(target, even_confirmed=False)):
            deploy_context.deploy(target)
            self.outcomes[target.name] = "changed"
            target.say("done", "healthy")

    def _soak(self, wave: Wave, more_to_do: bool) -> bool:
        """The soak counts from each host's health check, so a rerun cannot skip the rest."""
        left = {}
        for target in self._healthy(wave):
            passed_at, applied = target.progress.passed_at, target.observed.applied
            if passed_at is None and more_to_do and applied:
                passed_at = applied.at
            if passed_at is not None and self.outcomes[target.name] != "not attempted":
                left[target] = min(wave.soak, passed_at + wave.soak - target.host_time())
        soaking = [each for each in left if left[each] > 0 or each.progress.passed_at is not None]
        if not soaking:
            return True
        seconds = max(0.0, *left.values())
        self.announce(f"Soaking group {wave.group} for {math.ceil(seconds)} s")
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self.interrupted():
            time.sleep(0.1)
        if self.interrupted():
            return False
        runner.in_parallel(self._recheck, soaking)
        return True

    def _recheck(self, target: Target) -> None:
        is_new = target.progress.switched or not target.observed.confirmed
        with self._recording_failure(target, undo=lambda: _revert(target, even_confirmed=is_new)):
            health_check.check_after_soak(target)
            target.say("soak", "still healthy")

    def _retire(self, target: Target) -> None:
        with self._recording_failure(target):
            health_check.retire_previous(target)

    def _erase(self, target: Target) -> None:
        if self.outcomes[target.name] != "changed":
            return
        with self._recording_failure(target):
            health_check.drop_earlier_lifetimes(target)
        if not target.plan.destroys:
            return
        with self._recording_failure(target), target.scheduler() as scheduler:
            target.connector.change(["true"])  # Fails if the lock is lost.
            present = scheduler.call(control.INSTANCES)
            erased: set[str] = set()
            for name in _to_erase(target, present):
                if name not in erased:
                    target.say("erase", name)
                    subject = control.Target(instance=name)
                    result = scheduler.call(control.ERASURE, subject, timeout=ERASE_SECONDS)
                    erased.update(result.names)
                    for what in result.unreached:
                        target.say("erase", f"warning: not reached: {printable(what)}")

    @contextlib.contextmanager
    def _recording_failure(
        self, target: Target, undo: Callable[[], str] | None = None
    ) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            target.say("stopped", "interrupted before the switch")
        except (FleetspecError, OSError) as error:
            reason = error.problem if isinstance(error, HostError) else str(error)
            outcome: Outcome = "unreachable" if isinstance(error, UnreachableError) else "failed"
            target.say(outcome, reason)
            if undo:
                undone = undo()
                if undone != reason:
                    target.say("revert", undone)
                    reason += f"\n{undone}"
            self.outcomes[target.name], self.reasons[target.name] = outcome, reason


def _to_erase(target: Target, present: list[control.InstanceInfo]) -> list[str]:
    planned = losses.planned(target.plan.destroys, target.observed.instances or [], present)
    for instance in present:
        if instance.forked_from in planned and instance.name not in planned:
            problem = f"{instance.name} would be erased too, which the plan did not say"
            raise HostError(target.name, f"{problem}; apply again")
    return planned


def _revert(target: Target, *, even_confirmed: bool) -> str:
    command = script("release", "revert", "confirmed" if even_confirmed else "")
    try:
        return target.connector.change(command)
    except HostError as error:
        if target.connector.connection.alive:
            return error.problem
        progress = target.progress
        if progress.switched and progress.passed_at is None and target.observed.release:
            return f"unless it was confirmed, it goes back by itself within {PATIENCE} s"
        return "run `fleetspec plan` to see what it has"
