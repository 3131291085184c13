"""Connects to the hosts, locks them if they are to change, and observes and plans each."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from fleetspec import images
from fleetspec.engine import facts, runner
from fleetspec.errors import FleetspecError, HostLockedError
from fleetspec.planning import hostplan, preflight
from fleetspec.planning.intent import Intent
from fleetspec.planning.survey import Survey
from fleetspec.rollout.hostlock import HostLock
from fleetspec.rollout.target import Target

SPARE_BYTES = 256 * 2**20


@contextlib.contextmanager
def surveyed(
    intent: Intent, *, to_apply: bool, rescued: Collection[str] = (), refilled: Collection[str] = ()
) -> Iterator[Survey[Target]]:
    secrets = intent.secrets(required=to_apply)
    connectors = runner.start([intent.fleet.hosts[name] for name in intent.host_names])
    targets = {name: Target(intent, name, connector) for name, connector in connectors.items()}
    try:
        _each(targets, lambda target: target.connector.host.connect())
        if to_apply:
            _lock_all(targets)
        survey = Survey(intent, targets, secrets, to_apply, rescued, refilled)
        look(survey)
        yield survey
    finally:
        for connector in connectors.values():
            if connector.host.connected:
                connector.disconnect()


def look(survey: Survey[Target]) -> None:
    """Observe the hosts and plan each. A host that cannot be planned has the error in its plan."""
    artifacts = {
        name
        for desired in survey.intent.desired.values()
        for python in preflight.PYTHONS.values()
        for name in hostplan.artifacts(desired, python)
    }

    def observe(target: Target) -> None:
        progress, storage = target.progress, target.host.storage.path
        progress.switched, progress.invocation, progress.passed_at = False, b"", None
        target.observed = facts.observe(target.connector, storage, sorted(artifacts))
        target.observed_at = time.monotonic()

    _each(survey.targets, observe)
    plan = survey.planner()
    _each(survey.targets, lambda target: plan(target, target.connector.connection.run))


def build_artifacts(survey: Survey[Target], say: Callable[[str], None]) -> None:
    """Build every artifact, and check that it fits, before the first host changes."""
    intent, changing = survey.intent, [t for t in survey.targets.values() if t.plan.has_changes]
    names = dict.fromkeys(name for target in changing for name in target.plan.pushes)
    tars = {name: images.build(intent.fleet, name, say, intent.lock.inputs) for name in names}
    for target in changing:
        target.tars = {name: tars[name] for name in target.plan.pushes}
        needed = SPARE_BYTES + sum(tar.stat().st_size for tar in target.tars.values())
        machine = target.observed.machine
        if target.tars and machine.free_bytes < needed:
            target.exclude(preflight.lack_of_space(machine, target.host.storage.path, needed))


def take_lock(target: Target) -> None:
    target.connector.lock = target.connector.lock or HostLock(target.connector.connection)


def _attempt(target: Target, work: Callable[[Target], object]) -> None:
    if target.error is None:
        try:
            work(target)
        except FleetspecError as error:
            target.error, target.plan = error, hostplan.failed(target.host, error)


def _each(targets: Mapping[str, Target], work: Callable[[Target], object]) -> None:
    runner.in_parallel(lambda target: _attempt(target, work), targets.values())


def _lock_all(targets: Mapping[str, Target]) -> None:
    # Every apply first takes one host of each group, in the same order. So of two that
    # start at once, one gets all of its hosts, where they might each have got half.
    led: set[str] = set()
    for _, target in sorted(targets.items()):
        if target.host.group not in led:
            _attempt(target, take_lock)
            if isinstance(target.error, HostLockedError):
                raise target.error
            if target.connector.lock:
                led.add(target.host.group)
    _each(targets, take_lock)
    for target in targets.values():
        if isinstance(target.error, HostLockedError):
            raise target.error
