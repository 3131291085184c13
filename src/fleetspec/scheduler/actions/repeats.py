"""Finds the earlier actions that a new call repeats, as after a retry or a restore."""

from collections.abc import Iterable

from fleetspec.contract.actions import Action, State
from fleetspec.scheduler.actions import payloads
from fleetspec.scheduler.actions.errand import Reply
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.ledger import Ledger
from fleetspec.scheduler.state.rows import InstanceRow

_CAME_TO_NOTHING: tuple[State, ...] = ("failed", "rejected", "expired", "withdrawn")
# Services commonly let a key be used again after a day.
_KEY_SECONDS = 86400


def family(manager: InstanceManager, row: InstanceRow) -> str:
    """Return the first ancestor's id, since a fork remembers what its parent was about to do."""
    while row.forked_from and (parent := manager.database.instance(row.forked_from)):
        row = parent
    return row.forked_from or row.id


def alike(manager: InstanceManager, action: Action, also: Iterable[str] = ()) -> list[Action]:
    """Return the like actions that happened or still may, ignoring headers, newest first."""
    found = [
        earlier
        for fingerprint in {action.fingerprint, *also}
        for earlier in manager.ledger.alike(action.family, fingerprint)
        if earlier.state not in _CAME_TO_NOTHING
    ]
    return sorted(found, key=lambda earlier: -earlier.created)


def equal(action: Action, earlier: list[Action]) -> list[Action]:
    """Return the earlier actions whose headers also agree."""
    return [each for each in earlier if each.headers_digest in (None, action.headers_digest)]


def retried(
    ledger: Ledger, instance: Instance, action: Action, earlier: list[Action], *, reviewed: bool
) -> Action | None:
    """Return the attempt under the same idempotency key that succeeded, or is being sent."""
    for each in earlier if action.key else ():
        if each.key != action.key or action.created - each.created > _KEY_SECONDS:
            continue
        first = ledger.get(each.repeats) if each.repeats and not each.sent else each
        if first is None or (each.sent is None and each.state != "done"):
            continue
        if first.state == "dispatching" and not reviewed:
            return first
        reply = payloads.load(instance, first.id, Reply) if first.state == "done" else None
        if reply and reply.head.status < 400:
            return first
    return None


def forgotten(manager: InstanceManager, action: Action, earlier: list[Action]) -> Action | None:
    """Return a sent action that a restore undid, and that has answered no later call."""
    own = [each for each in earlier if each.instance_id == action.instance_id]
    undone = [each for each in own if manager.ledger.is_undone(each, each.created)]
    recalled = {each.repeats for each in own if each.sent is None and each not in undone}
    return next((each for each in reversed(undone) if each.sent and each.id not in recalled), None)
