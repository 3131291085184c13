"""Shows actions to operators and approvers, and carries out their decisions."""

import time

import msgspec

from fleetspec.contract import actions
from fleetspec.contract.actions import UNDECIDED, Action, Intent, Query, Shown, Statement
from fleetspec.scheduler.actions import book, monitor, payloads
from fleetspec.scheduler.actions.approvers import Seat
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.tasks import uninterrupted
from fleetspec.scheduler.telemetry import audit

_MOST_LISTED = 100_000


def search(manager: InstanceManager, query: Query) -> list[Shown]:
    if query.id is not None:
        return [_whole(manager, action) for action in filter(None, [manager.ledger.get(query.id)])]
    if not 1 <= query.limit <= _MOST_LISTED:
        raise OperationError("invalid", f"--limit must be from 1 to {_MOST_LISTED}")
    return [_brief(manager, action) for action in manager.ledger.search(query)]


async def hear(manager: InstanceManager, seats: list[Seat], statement: Statement) -> list[Shown]:
    """Answer an approver's statement. The actions of other groups are hidden."""
    members = {(seat.tenant, seat.group): seat.member for seat in seats}

    def member_for(action: Action) -> str | None:
        return members.get((action.tenant, action.approvers or ""))

    if statement.id is None:
        undecided = (action for action in manager.ledger.open.values() if action.state in UNDECIDED)
        waiting = filter(member_for, undecided)
        return [_brief(manager, action) for action in sorted(waiting, key=lambda a: a.created)]
    action = manager.ledger.get(statement.id)
    if action is None or (member := member_for(action)) is None:
        if statement.decision:
            raise OperationError(
                "unknown",
                f"{manager.release.host.host} has no such action for you, so nothing was decided; "
                "decide at the action's own host, not through a load balancer",
            )
        return []
    if statement.decision:
        audit.actor.set(f"approver:{member}")
        # The agent must be woken or rolled back even if the approver disconnects.
        action = await uninterrupted(_decide(manager, action, member, statement))
    return [_whole(manager, action)]


async def resolve(manager: InstanceManager, resolution: actions.Resolution) -> Shown:
    if (action := manager.ledger.get(resolution.id)) is None:
        raise OperationError("unknown", "there is no such action here; see `fleetspec action list`")
    verdict = f"resolved: it {'happened' if resolution.happened else 'did not happen'}"
    detail = _with_reason(verdict, resolution.reason)
    state: actions.State = "done" if resolution.happened else "failed"
    if (moved := await book.move(manager, action, ["unknown"], state, detail)) is None:
        message = f"{action.id} is {action.state}; only an unknown one is resolved"
        raise OperationError("conflict", message)
    return _brief(manager, moved)


async def _decide(
    manager: InstanceManager, action: Action, member: str, statement: Statement
) -> Action:
    shown, approves = _whole(manager, action), statement.decision == "approve"
    late = action.state in UNDECIDED and time.time() > (action.expires or 0)
    if late or action.state not in UNDECIDED:
        state = "expired" if late else action.state
        raise OperationError("conflict", f"{action.id} is {state} already, so it takes no decision")
    if approves and (shown.intent is None or statement.seen != shown.seen):
        message = f"{action.id} is not what you were shown; look at it again"
        raise OperationError("conflict", message)
    detail = _with_reason(f"by {member}", statement.reason)
    if action.state == "pending":
        changes = {"decided_by": member, "expires": time.time() + book.APPROVED_SECONDS}
        state = "approved" if approves else "rejected"
    else:
        changes, state = {}, "done" if approves else "rolling_back"
        detail = f"{action.detail}; {'kept' if approves else 'refused'} {detail}"
    if moved := await book.move(manager, action, [action.state], state, detail, **changes):
        monitor.follow_up(manager, moved)
        return moved
    raise OperationError("conflict", f"{action.id} was decided meanwhile; look at it again")


def _with_reason(text: str, reason: str) -> str:
    if len(reason) > (most := actions.MAX_REASON_CHARACTERS):
        raise OperationError("invalid", f"a reason has up to {most} characters")
    return f"{text}: {reason}" if reason else text


def _brief(manager: InstanceManager, action: Action) -> Shown:
    return Shown(host=manager.release.host.host, action=action)


def _whole(manager: InstanceManager, action: Action) -> Shown:
    instance = manager.registry.load_id(action.instance_id)
    intent = payloads.load(instance, action.id, Intent) if instance else None
    return msgspec.structs.replace(_brief(manager, action), intent=intent)
