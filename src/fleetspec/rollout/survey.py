"""Connect to hosts, lock them if they are to change, and plan each against what it has."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host as PyinfraHost

from fleetspec.errors import FleetspecError, HostLockedError
from fleetspec.rollout import engine, history, hostplan, release
from fleetspec.rollout.facts import HostState
from fleetspec.rollout.intent import Intent, Secrets
from fleetspec.rollout.lock import HostLock
from fleetspec.rollout.preflight import PYTHONS
from fleetspec.rollout.target import Target
from fleetspec.ssh.errors import HostError

OBSERVE_SECONDS = 300


@contextlib.contextmanager
def surveyed(intent: Intent, secrets: Secrets, *, lock: bool) -> Iterator[dict[str, Target]]:
    """Targets in rollout order. One that cannot be planned has its error in its plan."""
    hosts = engine.start(intent.host_names)
    targets = {name: target_for(intent, host) for name, host in hosts.items()}
    try:
        _each(targets, lambda target: target.pyinfra_host.connect())
        if lock:
            _lock_all(targets)
        _each(targets, lambda target: examine(target, secrets))
        yield targets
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


def examine(target: Target, secrets: Secrets) -> None:
    desired = target.desired
    candidates = {n for python in PYTHONS.values() for n in hostplan.artifacts(desired, python)}
    try:
        observed = target.pyinfra_host.get_fact(
            HostState, target.host.storage.path, sorted(candidates), _timeout=OBSERVE_SECONDS
        )
    except PyinfraError:
        observed = None
    if observed is None:
        cause = target.connector.complaint or "the answer was cut short"
        raise HostError(target.name, f"cannot be examined ({cause}); is it Debian or Ubuntu?")
    # The fact waits for steps to end, so it cannot itself be one.
    target.connector.lock = target.lock
    target.observed, target.observed_at = observed, time.monotonic()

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
    target.plan = hostplan.make(
        target.host,
        desired,
        target.release,
        observed,
        unresolved={path: str(why) for path, why in found.items() if not isinstance(why, bytes)},
        commit=ours,
        rolls_back=bool(older),
    )


def _attempt(target: Target, work: Callable[[Target], object]) -> None:
    if target.error is None:
        try:
            work(target)
        except FleetspecError as error:
            target.error = error
            target.plan = hostplan.failed(target.host, error)


def _each(targets: Mapping[str, Target], work: Callable[[Target], object]) -> None:
    engine.in_parallel(lambda target: _attempt(target, work), targets.values())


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
