"""Writes each change of an action's state to the ledger and to the audit trail."""

from collections.abc import Collection
from typing import Any

from fleetspec.contract.actions import Action, State
from fleetspec.contract.risk import TierName
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import harmless
from fleetspec.scheduler.system.tasks import uninterrupted
from fleetspec.scheduler.telemetry import audit

# How long an approved action waits for its agent to ask for it again.
APPROVED_SECONDS = 3600

_AUDITED_AS_OK: tuple[State, ...] = ("pending", "approved", "dispatching", "executed", "done")


async def enter(manager: InstanceManager, action: Action) -> Action:
    async def add() -> Action:
        await manager.ledger.add(action)
        if action.state != "approved":  # A new action in that state merely needs no approver.
            _report(manager, action)
        return action

    return await uninterrupted(add())


async def move(
    manager: InstanceManager,
    action: Action,
    of: Collection[State],
    state: State,
    detail: str,
    **also: Any,
) -> Action | None:
    """Change and audit an action together. Return None if it was in none of those states."""

    async def change() -> Action | None:
        changes = {"state": state, "detail": harmless(detail), **also}
        if moved := await manager.ledger.change(action.id, of, **changes):
            _report(manager, moved)
        return moved

    return await uninterrupted(change())


async def lose_track(manager: InstanceManager, action: Action, why: str) -> None:
    """Close an action that may have happened. An operator is asked if its outcome matters."""
    matters = action.needs_an_outcome
    state: State = "unknown" if matters else "interrupted"
    if await move(manager, action, ["dispatching"], state, why) and matters:
        text = f"{action.id}, {action.what}: {why}; find out, and run `fleetspec action resolve`"
        manager.alert("unknown outcome", action.instance, text)


def note_call(
    manager: InstanceManager, instance: Instance, tier: TierName, text: str, *, failed: bool = False
) -> None:
    """Audit a call that has no row in the ledger."""
    entry = audit.Entry(harmless(text), "failed" if failed else "ok", tier)
    manager.audit.record(instance.row, "call", entry)


def _report(manager: InstanceManager, action: Action) -> None:
    words = [f"{action.id} {action.what}", action.state.replace("_", " "), action.detail]
    outcome = audit.Entry(": ".join(filter(None, words)), tier=action.tier)
    outcome.outcome = "ok" if action.state in _AUDITED_AS_OK else "failed"
    outcome.approval = (action.id, action.state) if action.approvers else None
    manager.audit.record(manager.database.instance(action.instance_id), "action", outcome)
