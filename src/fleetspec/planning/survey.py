"""Connect to hosts, lock them if they are to change, and plan each against what it has."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host as PyinfraHost

from fleetspec.engine import runner
from fleetspec.engine.facts import HostState
from fleetspec.errors import FleetspecError, HostLockedError
from fleetspec.placement import custody
from fleetspec.placement.custody import Custody, Witness
from fleetspec.placement.waves import Wave
from fleetspec.planning import (
    history,
    hostplan,
    inventory,
    lifetimeplan,
    losses,
    moveplan,
    notices,
    release,
    store_checks,
    tenant_keys,
)
from fleetspec.planning.credential_checks import CredentialChecks
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.intent import Intent, Secrets
from fleetspec.planning.observed import Observed
from fleetspec.planning.preflight import PYTHONS
from fleetspec.planning.storage_ids import StorageIds
from fleetspec.rollout.hostlock import HostLock
from fleetspec.rollout.target import Target
from fleetspec.ssh.errors import HostError

OBSERVE_SECONDS = 300


@dataclass
class Survey:
    intent: Intent
    targets: dict[str, Target]  # in rollout order. One that cannot be planned has its error there.
    secrets: Secrets
    to_apply: bool
    rescued: Collection[str] = ()  # the lost hosts that are being recovered
    refilled: Collection[str] = ()  # the hosts to recover onto, if their storage was replaced
    custody: Custody = field(init=False)
    storage_ids: StorageIds = field(init=False)

    def __post_init__(self) -> None:
        self.storage_ids = StorageIds(self.intent)
        for name, target in self.targets.items():
            target.record_storage_id = functools.partial(self.storage_ids.record, name)

    def look(self) -> None:
        """Examine the hosts, and plan each. Who holds what takes all of their answers."""
        intent, fleet = self.intent, self.intent.fleet
        artifacts = {
            name
            for desired in intent.desired.values()
            for python in PYTHONS.values()
            for name in hostplan.artifacts(desired, python)
        }
        _each(self.targets, lambda target: _examine(target, sorted(artifacts)))
        heard = {
            name: _witness(target.observed, self.storage_ids.lacking(name, target.observed))
            for name, target in self.targets.items()
            if not target.error
        }
        placement = intent.lock.placement
        self.custody = custody.find(fleet, placement, heard, recovering=bool(self.rescued))
        desired = intent.desired_under(self.custody)
        self.secrets = intent.secrets(required=self.to_apply, desired=desired, known=self.secrets)
        # The host that had a weak key may be the very one that a recovery replaces.
        judged = {} if self.rescued or self.refilled else self.secrets
        credentials = CredentialChecks(fleet, judged, [self.targets[n].observed for n in heard])

        def plan(target: Target) -> None:
            target.desired = desired[target.name]
            alone = _plan(target, self.secrets, self.custody)
            target.plan = moveplan.add(
                alone, target.observed, self.custody, fleet, heard=heard, rescued=self.rescued
            )
            if alone.before:  # Otherwise the machine is unfit, or is not this host.
                recover = target.name in self.refilled
                self.storage_ids.add_to_plan(target, self.custody, heard, recover=recover)
                target.plan = notices.add(target.plan, target.desired, target.observed)
                weak = credentials.refusals(target.desired.secrets)
                target.plan = target.plan.amended(refusals=weak)
                target.plan = _with_stored_state(target, self.secrets, self.custody)
                run = target.connector.connection.run
                target.plan = store_checks.add(target.plan, desired, self.secrets, run)

        _each(self.targets, plan)

    def waves(self) -> list[Wave]:
        busy = [name for name, each in self.targets.items() if each.plan.state != "unchanged"]
        return self.intent.waves(busy)


@contextlib.contextmanager
def surveyed(
    intent: Intent, *, to_apply: bool, rescued: Collection[str] = (), refilled: Collection[str] = ()
) -> Iterator[Survey]:
    secrets = intent.secrets(required=to_apply)
    hosts = runner.start(intent.host_names)
    targets = {name: target_for(intent, host) for name, host in hosts.items()}
    try:
        _each(targets, lambda target: target.pyinfra_host.connect())
        if to_apply:
            _lock_all(targets)
        survey = Survey(intent, targets, secrets, to_apply, rescued, refilled)
        survey.look()
        yield survey
    finally:
        for target in targets.values():
            if target.pyinfra_host.connected:
                target.connector.disconnect()


def target_for(intent: Intent, host: PyinfraHost) -> Target:
    fleet, desired = intent.fleet, intent.desired[host.name]
    target = Target(fleet, fleet.hosts[host.name], desired, intent.commit, host, intent.lock.inputs)
    target.connector.fleet_host = target.host
    return target


def take_lock(target: Target) -> None:
    target.lock = target.lock or HostLock(target.connector.connection)


def _examine(target: Target, artifacts: list[str]) -> None:
    # The fact waits for steps to end, so it cannot itself be one.
    target.connector.lock = None
    target.staged, target.switched, target.invocation, target.passed_at = "", False, b"", None
    try:
        observed = target.pyinfra_host.get_fact(
            HostState, target.host.storage.path, artifacts, _timeout=OBSERVE_SECONDS
        )
    except PyinfraError:
        observed = None
    if observed is None:
        cause = target.connector.complaint or "the answer was cut short"
        raise HostError(target.name, f"cannot be examined ({cause}); is it Debian or Ubuntu?")
    target.connector.lock = target.lock
    target.observed, target.observed_at = observed, time.monotonic()
    target.storage_id = observed.storage.id


def _witness(observed: Observed, lacks: frozenset[str]) -> Witness:
    agents = {f"{agent.tenant}/{agent.name}": agent for agent in observed.agents}
    routes, health = observed.config.routes if observed.config else {}, observed.health
    if health is None:
        return Witness(agents, routes, lacks=lacks)
    return Witness(agents, routes, health.handovers, health.standing, lacks)


def _plan(target: Target, secrets: Secrets, held: Custody) -> HostPlan:
    desired, observed = target.desired, target.observed

    found = {path: secrets[reference] for path, reference in desired.secrets.items()}
    target.release = release.WantedRelease.make(
        desired.config,
        {path: (file.content, file.mode) for path, file in desired.files.items()},
        {path: value if isinstance(value, bytes) else None for path, value in found.items()},
        observed.digest_key or release.new_digest_key(),
        observed.listing,
    )
    theirs = observed.applied.commit if observed.applied else None
    ours = target.commit
    older = ours and theirs and history.is_older(target.fleet.directory, ours, theirs)
    return hostplan.make(
        target.host,
        desired,
        target.release,
        observed,
        unresolved={path: str(why) for path, why in found.items() if not isinstance(why, bytes)},
        commit=ours,
        rolls_back=bool(older),
        fleet=target.fleet,
        custody=held,
    )


def _with_stored_state(target: Target, secrets: Secrets, held: Custody) -> HostPlan:
    """Add what the release would do to the instances and checkpoints that stay on the host."""
    plan, observed, agents = target.plan, target.observed, list(target.desired.agents.values())
    shortened = lifetimeplan.shortenings(agents, observed)
    stored = []
    if observed.storage.has_instances and (plan.switch or plan.unconfirmed or shortened):
        stored = inventory.read(target, (name for each in shortened for name in each.names))
        stored = losses.without(stored, observed.agents, held.stale.get(target.name, {}))
        doomed = {instance.name for instance in losses.doomed(stored, agents)}
        stored = [instance for instance in stored if instance.name not in doomed]
    plan = lifetimeplan.add(plan, shortened, stored, target.host_time())
    return plan.amended(refusals=tenant_keys.refusals(stored, target.desired, secrets))


def _attempt(target: Target, work: Callable[[Target], object]) -> None:
    if target.error is None:
        try:
            work(target)
        except FleetspecError as error:
            target.error = error
            target.plan = hostplan.failed(target.host, error)


def _each(targets: Mapping[str, Target], work: Callable[[Target], object]) -> None:
    runner.in_parallel(lambda target: _attempt(target, work), targets.values())


def _lock_all(targets: Mapping[str, Target]) -> None:
    # Every apply first takes one host of each group, in the same order. So of two that
    # start at once, one gets all of its hosts, where they might each have got half.
    led: set[str] = set()
    for name in sorted(targets):
        target = targets[name]
        if target.host.group not in led:
            _attempt(target, take_lock)
            if isinstance(target.error, HostLockedError):
                raise target.error
            if target.lock:
                led.add(target.host.group)
    _each(targets, take_lock)
    for target in targets.values():
        if isinstance(target.error, HostLockedError):
            raise target.error
