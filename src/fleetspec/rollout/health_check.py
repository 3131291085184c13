"""The health check that confirms a release, and the cleanup once its soak has passed.

The check always uses a new connection, which proves that the host still accepts one.
"""

import contextlib
import time

import msgspec

from fleetspec.contract import control, layout
from fleetspec.contract.host import Applied
from fleetspec.contract.lifetimes import EARLIER_LIFETIMES_FILE
from fleetspec.engine.scripts import script
from fleetspec.rollout import agent_check, tryouts
from fleetspec.rollout.target import Target
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.control import JOURNAL, Control, actor
from fleetspec.ssh.errors import HostError, RefusedError

HEALTH_SECONDS = 60
PROBE_SECONDS = 900


def confirm(target: Target) -> None:
    with _new_connection(target) as connection:
        _check(target, connection)
        tryouts.after_switch(target, Control(connection))
        agent_check.require_healthy(target, Control(connection))
        target.progress.invocation = _invocation(connection)
        target.progress.passed_at = now = target.host_time()
        target.connector.change(_confirmation(target, now), connection=connection)


def check_after_soak(target: Target) -> None:
    with _new_connection(target) as connection:
        if target.progress.invocation and _invocation(connection) != target.progress.invocation:
            raise HostError(target.name, f"the scheduler died during the soak; see {JOURNAL}")
        _check(target, connection)
        agent_check.require_healthy(target, Control(connection))


def retire_previous(target: Target) -> None:
    """Delete the previous release's secrets, also if an earlier apply stopped short of that."""
    if target.progress.switched or target.observed.previous_secrets:
        target.connector.change(script("release", "retire"))


def drop_earlier_lifetimes(target: Target) -> None:
    """Let the host expire and prune by its current release alone."""
    found, storage = target.observed.storage.earlier_lifetimes, target.host.storage.path
    if target.plan.earlier_lifetimes or found.agents or found.damaged:
        target.connector.change(script("storage", "remove", storage, EARLIER_LIFETIMES_FILE))


def record_commit(target: Target) -> None:
    """A host that needs no change still learns of a newer commit, so it can refuse older ones."""
    applied = target.observed.applied
    if target.intent.commit and (applied is None or applied.commit != target.intent.commit):
        at = applied.at if applied else target.host_time()
        target.connector.change(_confirmation(target, at))


def _confirmation(target: Target, at: float) -> list[str]:
    applied = target.observed.applied
    commit = target.intent.commit or (applied.commit if applied else None)
    deploys = target.host.deploys.digest
    record = msgspec.json.encode(Applied(commit=commit, actor=actor(), at=at, deploys=deploys))
    return script("release", "confirm", record.decode())


def _new_connection(target: Target) -> Connection:
    with contextlib.suppress(HostError):
        return Connection(target.host)
    time.sleep(1)  # One dropped attempt is not worth a revert.
    try:
        return Connection(target.host)
    except HostError as error:
        raise HostError(target.name, f"a new SSH connection failed: {error.problem}") from None


def _check(target: Target, connection: Connection) -> None:
    scheduler = Control(connection)
    health = scheduler.call(control.HEALTH, timeout=HEALTH_SECONDS)
    if (health.digest, health.runtime) != (target.release.digest, target.desired.config.runtime):
        raise HostError(target.name, f"the scheduler serves another release; see {JOURNAL}")
    if target.desired.config.ingress:
        scheduler.call(control.CHECK_INGRESS)
    if target.desired.config.backup:
        scheduler.call(control.CHECK_BACKUP)
    if not target.host.kvm:
        target.say("probe", "skipped: this host boots no guests (kvm: false)")
        return
    target.say("probe", "starting, sleeping and waking a scratch VM")
    try:
        probed = scheduler.call(control.PROBE, timeout=PROBE_SECONDS)
    except RefusedError as error:
        raise HostError(target.name, f"the probe VM failed: {error.problem}") from None
    slept, woke = probed.sleep_seconds, probed.wake_seconds
    target.say("probe", f"slept in {slept:.2f} s, woke in {woke:.2f} s")


def _invocation(connection: Connection) -> bytes:
    return connection.run(["systemctl", "show", "-p", "InvocationID", layout.SCHEDULER_UNIT]).stdout
