"""The files that an apply keeps in a host's storage directory."""

import secrets

import msgspec
from pyinfra.api.operation import operation

from fleetspec.contract.lifetimes import EARLIER_LIFETIMES_FILE
from fleetspec.engine.operations import Commands, Step
from fleetspec.engine.scripts import script
from fleetspec.planning import lifetimeplan
from fleetspec.planning.observed import HANDOVERS_FILE, IN_BACKUP, STORAGE_ID_FILE, Handovers
from fleetspec.rollout.target import Target


@operation()
def prepared_storage(target: Target) -> Commands:
    """Write what must be on the host before its scheduler loads the new release."""
    yield Step(lambda: _prepare(target))


@operation()
def recorded_id(target: Target) -> Commands:
    """Record the id of the host's storage in fleet.lock."""
    yield Step(lambda: target.record_storage_id(target.storage_id))


@operation()
def no_earlier_lifetimes(target: Target) -> Commands:
    yield Step(lambda: drop_earlier_lifetimes(target))


def _prepare(target: Target) -> None:
    plan, storage = target.plan, target.observed.storage
    if plan.recovers and not storage.unrecovered:
        # The scheduler serves no unit that it has handed over, so none can start blank.
        handovers = Handovers(owners=dict.fromkeys(plan.recovers, IN_BACKUP))
        _write(target, HANDOVERS_FILE, msgspec.json.encode(handovers))
    if plan.marks_storage:
        target.storage_id = secrets.token_hex(8)
        _write(target, STORAGE_ID_FILE, f"{target.storage_id}\n".encode())
    if plan.earlier_lifetimes:
        earlier = lifetimeplan.file_for(plan, target.observed)
        _write(target, EARLIER_LIFETIMES_FILE, msgspec.json.encode(earlier))


def drop_earlier_lifetimes(target: Target) -> None:
    """Let the host expire and prune by its current release alone."""
    found = target.observed.storage.earlier_lifetimes
    if target.plan.earlier_lifetimes or found.agents or found.damaged:
        target.run(script("storage", "remove", target.host.storage.path, EARLIER_LIFETIMES_FILE))


def _write(target: Target, name: str, content: bytes) -> None:
    target.run(script("storage", "put", target.host.storage.path, name, str(len(content))), content)
