"""Each change of an action's state goes to the ledger, the audit trail and whoever must know."""

from collections.abc import Collection
from typing import Any

from fleetspec.contract.actions import Action, State
from fleetspec.contract.risk import TierName
from fleetspec.scheduler.lifecycle import journal
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import harmless

# How long an action that may go waits for its agent to ask for it again.
APPROVED_SECONDS = 3600

_WELL: tuple[State, ...] = ("pending", "approved", "dispatching", "executed", "done")


def instance_of(host: Host, action: Action) -> Instance | None:
    row = host.database.instance(action.instance_id)
    return host.take(row) if row else None


async def enter(host: Host, action: Action) -> Action:
    await host.ledger.add(action)
    if action.state != "approved":  # which, for a new action, only says that it needs nobody
        _report(host, action)
    return action


async def move(
    host: Host, action: Action, of: Collection[State], state: State, detail: str, **also: Any
) -> Action | None:
    """None if it was in none of those states."""
    detail = harmless(detail)
    moved = await host.ledger.change(action.id, of, state=state, detail=detail, **also)
    if moved:
        _report(host, moved)
    return moved


async def lose_track(host: Host, action: Action, why: str) -> None:
    """For one that may have happened. An operator is asked only where that could matter."""
    matters = action.needs_an_outcome
    if (
        await move(host, action, ["dispatching"], "unknown" if matters else "interrupted", why)
        and matters
    ):
        text = f"{action.id}, {action.what}: {why}; find out, and run `fleetspec action resolve`"
        host.spawn(host.alerts.send(host.release, "unknown outcome", action.instance, text))


def note_call(
    host: Host, instance: Instance, tier: TierName, detail: str, *, failed: bool = False
) -> None:
    """For a call that has no row in the ledger."""
    entry = journal.Entry(harmless(detail), "failed" if failed else "ok", tier)
    journal.record(host, instance.row, "call", entry)


def _report(host: Host, action: Action) -> None:
    words = [f"{action.id} {action.what}", action.state.replace("_", " "), action.detail]
    outcome = journal.Entry(": ".join(filter(None, words)), tier=action.tier)
    outcome.outcome = "ok" if action.state in _WELL else "failed"
    journal.record(host, host.database.instance(action.instance_id), "action", outcome)
