"""Connects to the hosts, locks them if they are to change, and observes and plans each."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from fleetspec.engine import facts, own_deploys, runner
from fleetspec.errors import FleetspecError, HostLockedError
from fleetspec.images import promoted
from fleetspec.planning import hostplan, preflight
from fleetspec.planning.intent import Intent
from fleetspec.planning.survey import Survey
from fleetspec.rollout import fleet_deploys, promotion
from fleetspec.rollout.hostlock import HostLock
from fleetspec.rollout.target import Target
from fleetspec.spec.deploys import host_data
from fleetspec.ssh.errors import HostError

SPARE_BYTES = 256 * 2**20


@contextlib.contextmanager
def surveyed(
    intent: Intent, *, to_apply: bool, rescued: Collection[str] = (), refilled: Collection[str] = ()
) -> Iterator[Survey[Target]]:
    secrets = intent.secrets(required=to_apply)
    fleet, selected = intent.fleet, intent.host_names
    # A fleet's own deploys can read the whole inventory, also under --limit.
    has_deploys = any(fleet.hosts[name].deploys.every for name in selected)
    connectors = runner.start(
        fleet.living_hosts if has_deploys else [fleet.hosts[n] for n in selected]
    )
    for host in fleet.living_hosts if has_deploys else ():
        own_deploys.describe(connectors[host.name], host_data(fleet, host), host.group)
    targets = {name: Target(intent, name, connectors[name]) for name in selected}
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
    artifacts = hostplan.possible_artifacts(survey.intent.desired.values())

    def observe(target: Target) -> None:
        progress = target.progress
        progress.switched, progress.invocation, progress.passed_at = False, b"", None
        _observe(target, artifacts)

    _each(survey.targets, observe)
    plan = survey.planner()
    _each(survey.targets, lambda target: plan(target, target.connector.connection.run))
    _each(survey.targets, lambda target: fleet_deploys.add_to_plan(target, survey.secrets))


def look_again(survey: Survey[Target], target: Target) -> None:
    """Plan a host anew in mid-rollout, since its own deploys may have changed anything."""
    _observe(target, hostplan.possible_artifacts(survey.intent.desired.values()))
    ownership, plan = survey.ownership, survey.planner()
    if survey.ownership.moves != ownership.moves:
        survey.ownership = ownership
        raise HostError(target.name, "its deploys changed which instances move; apply again")
    plan(target, target.connector.connection.run)
    if target.plan.errors:
        raise HostError(target.name, "\n".join(target.plan.errors))
    target.plan = target.plan.amended(pending=True)


def _observe(target: Target, artifacts: list[str]) -> None:
    target.observed = facts.observe(target.connector, target.host.storage.path, artifacts)
    target.observed_at = time.monotonic()


def build_artifacts(survey: Survey[Target], say: Callable[[str], None]) -> None:
    """Build every artifact, and check that it fits, before the first host changes."""
    intent, changing = survey.intent, [t for t in survey.targets.values() if t.plan.has_changes]
    fleet, pins = intent.fleet, intent.lock.inputs
    names = dict.fromkeys(name for target in changing for name in _may_push(target))
    for image in fleet.images.values():
        if image.is_promoted and promoted.name(image, pins) in names:
            promotion.fetch(fleet, image.name, pins, promotion.holders(fleet), say)
    tars = intent.supply.get(names, say)
    for target in changing:
        target.tars = {name: tars[name] for name in target.plan.pushes}
        needed = SPARE_BYTES + sum(tar.stat().st_size for tar in target.tars.values())
        machine = target.observed.machine
        if target.tars and machine.free_bytes < needed:
            target.exclude(preflight.lack_of_space(machine, target.host.storage.path, needed))


def _may_push(target: Target) -> Collection[str]:
    """A host that awaits its deploys may turn out to have its artifacts, on a locked volume."""
    is_bare = target.plan.awaits_deploys and not target.observed.release
    return target.desired.artifacts if is_bare else target.plan.pushes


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
