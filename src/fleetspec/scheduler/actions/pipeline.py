"""Takes an action through its steps: classify, checkpoint, approve, record, send and review.

Nothing is sent unless its agent is asking for it at that moment. So a restart resumes no work:
the guest asks again, and the ledger says how far the call had got.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

import msgspec

from fleetspec.contract.actions import UNSENT, Action, Intent, State
from fleetspec.contract.risk import RiskPolicy, Tier, TierName
from fleetspec.policy import intents, risk, sameness
from fleetspec.scheduler.actions import (
    book,
    classifier,
    payloads,
    repeats,
    reviews,
    tier_checkpoints,
)
from fleetspec.scheduler.actions.errand import AgentCall, Denied, Interrupted, Reply
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe, harmless
from fleetspec.scheduler.system.storage import new_id

MOST_OPEN = 64  # of one instance

_SMALL_BYTES = 2**14
_REPLICATION_PAUSE = 5

_Result = TypeVar("_Result")


class Send(Protocol):
    def __call__(self, key: str, /, *, withhold: bool) -> Awaitable[Reply | None]:
        """Pass the reply on, unless it is withheld, and return it if it is small enough to keep.

        Raise Denied if nothing was sent, and Interrupted if something may have been.
        """


async def perform(
    manager: InstanceManager, errand: AgentCall, intent: Intent, send: Send, key: str | None = None
) -> Reply | None:
    """Return a recorded reply, or None if `send` has passed one on."""
    action = await clear(manager, errand, intent, key)
    if not isinstance(action, Action):
        await _send_plainly(manager, errand, intent, action, send)
        return None
    if released := await release(manager, errand, action, intent):
        await _send(manager, errand.instance, released, send)
    action = await reviews.conclude(manager, errand, action.id)
    if released and action.state == "done":
        return None
    if action.state == "done" and action.sent is None and action.repeats:
        action = await _settled(manager, action.repeats)
    return outcome(errand.instance, action)


async def clear(
    manager: InstanceManager, errand: AgentCall, intent: Intent, key: str | None = None
) -> Action | TierName:
    """Return the call's row in the ledger, adding it if new. A plain call gets only its tier."""
    row, attempt = errand.instance.row, errand.attempt
    if action := manager.ledger.of_call(row.id, attempt.id):
        return action
    policy = _policy(manager, errand.instance)
    tier = await examine(len(intent.body), lambda: risk.classify(policy, intent))
    tier = await classifier.raised(manager, errand.instance, policy, intent, tier)
    if risk.is_plain(policy, intent, tier):
        return tier
    if attempt.origin != row.id:
        raise Denied("not_run", "this call began before the fork, and belongs to the parent")
    if attempt.repeat and not (manager.ledger.remembers(attempt.began, row.ledger_since)):
        raise Denied("unknown_outcome", "this call is older than the ledger, so it is not sent")
    if len(manager.ledger.open_of(row.id)) >= MOST_OPEN:
        raise Denied("limited", f"this instance has {MOST_OPEN} open actions", retry_after=60)
    await errand.until_asked(coherent=tier != "low")
    action = Action(
        id=new_id(),
        call=attempt.id,
        key=key,
        instance=row.name,
        instance_id=row.id,
        family=repeats.family(manager, row),
        tenant=row.tenant,
        tier=tier,
        what=harmless(intent.what),
        in_guest=intent.in_guest,
        digest=intent.digest,
        fingerprint=await examine(len(intent.body), lambda: intents.fingerprint(intent)),
        headers_digest=sameness.headers_digest(intent),
        state="approved",
        created=time.time(),
    )
    return await _open(manager, errand, action, intent, risk.precautions(policy, intent, tier))


async def release(
    manager: InstanceManager, errand: AgentCall, action: Action, intent: Intent
) -> Action | None:
    """Wait for approval, and record the dispatch. Return None if the action must not be sent."""
    while (now := manager.ledger.get(action.id)) and now.state == "pending":
        await manager.ledger.next_change()
    if now is None or now.state != "approved":
        return None
    await errand.until_asked(coherent=now.tier != "low")
    if (now := await _checkpoint_again(manager, errand, now)) is None:
        return None
    while now.is_replicated and not await _replicated(manager, errand.instance, now):
        await asyncio.sleep(_REPLICATION_PAUSE)
        if (now := manager.ledger.get(action.id)) is None or now.state != "approved":
            return None
        await errand.until_asked(coherent=now.tier != "low")
    policy = _policy(manager, errand.instance)
    tier = await examine(len(intent.body), lambda: risk.classify(policy, intent))
    if policy.classifier:  # It was asked once, when the action was opened.
        tier = risk.at_least(policy, tier, now.tier)
    if manager.ledger.is_closing:
        await asyncio.Event().wait()  # The next scheduler sends the action.
    is_same = _is_same(errand.instance, now, intent)
    if not is_same or not _still_holds(manager, now, policy, intent, tier):
        await book.move(manager, now, UNSENT, "withdrawn", "the call or the spec changed meanwhile")
        return None
    failpoints.reach("action.approved")
    released = await book.move(manager, now, ["approved"], "dispatching", "", sent=time.time())
    failpoints.reach("action.recorded")
    return released


def outcome(instance: Instance, action: Action) -> Reply:
    """Return the reply to an action that has ended, or raise Denied with the reason."""
    about = f"action {action.id} ({action.what})"
    if action.state in ("unknown", "interrupted", "dispatching"):
        raise Denied(
            "unknown_outcome",
            f"{about} may or may not have happened: {action.detail or 'it was interrupted'}. "
            "Do not repeat it without checking",
        )
    if action.state in ("rolling_back", "rolled_back"):
        stands = "" if action.in_guest else ". What the service did stands"
        raise Denied("rolled_back", f"{about} was rolled back: {action.detail}{stands}")
    if action.sent is None or action.state == "failed":
        message = f"{about} did not run ({action.state}): {action.detail}"
        raise Denied("rejected" if action.state in ("rejected", "expired") else "not_run", message)
    if reply := payloads.load(instance, action.id, Reply):
        return reply
    raise Denied("reply_lost", f"{about} has happened, but its reply was not kept")


async def examine(size: int, work: Callable[[], _Result]) -> _Result:
    """Parsing a large body must not hold up other tenants' requests."""
    return work() if size < _SMALL_BYTES else await asyncio.to_thread(work)


async def _checkpoint_again(
    manager: InstanceManager, errand: AgentCall, action: Action
) -> Action | None:
    """A review must not see, or undo, what the agent did while it waited for an approval."""
    tier = _policy(manager, errand.instance).tiers.get(action.tier, Tier())
    if action.approvers is None or tier.review is None or tier.checkpoint == "none":
        return action
    try:
        saved = await tier_checkpoints.checkpoint(manager, errand.instance, tier.checkpoint)
    except (OperationError, OSError) as error:
        detail = f"it could not be saved first: {describe(error)}"
        await book.move(manager, action, ["approved"], "failed", detail)
        return None
    frozen_at = errand.instance.frozen_at
    await errand.until_asked(coherent=action.tier != "low")
    return await manager.ledger.change(
        action.id, ["approved"], checkpoint=saved, frozen_at=frozen_at
    )


async def _replicated(manager: InstanceManager, instance: Instance, action: Action) -> bool:
    try:
        if manager.hooks.backup:
            going = msgspec.structs.replace(action, state="dispatching", sent=time.time())
            await manager.hooks.backup.replicate(instance, going)
    except (OperationError, OSError) as error:
        if (detail := harmless(f"it waits for the bucket: {describe(error)}")) != action.detail:
            await manager.ledger.change(action.id, ["approved"], detail=detail)
        return False
    failpoints.reach("action.witnessed")
    return True


def _policy(manager: InstanceManager, instance: Instance) -> RiskPolicy:
    if manager.registry.membership != "member":
        raise Denied("forbidden", "its host has lost its place in the fleet")
    if policy := instance.agent.config.risk:
        return policy
    raise Denied("forbidden", "this agent no longer has a risk policy")


async def _open(
    manager: InstanceManager, errand: AgentCall, action: Action, intent: Intent, tier: Tier
) -> Action:
    def changed(**changes: object) -> Action:
        return msgspec.structs.replace(action, **changes)

    guarded = action.tier != "low" or tier.approval is not None
    verbatim = await examine(len(intent.body), lambda: intents.verbatim_fingerprints(intent))
    alike = repeats.alike(manager, action, verbatim) if guarded or action.key else []
    earlier, reviewed = repeats.equal(action, alike), tier.review is not None
    first = None
    if not action.in_guest:
        first = repeats.retried(manager.ledger, errand.instance, action, earlier, reviewed=reviewed)
    if first:
        detail = f"answered from {first.id}, which has the same idempotency key"
        return await book.enter(manager, changed(state="done", repeats=first.id, detail=detail))
    if guarded and not tier.approval:
        # Headers are ignored here, since one of them may change with each attempt.
        if unknown := next((each for each in alike if each.state == "unknown"), None):
            detail = f"it is equal to {unknown.id}, whose outcome an operator must resolve first"
            return await book.enter(manager, changed(state="failed", detail=detail))
        if not action.in_guest and (first := repeats.forgotten(manager, action, earlier)):
            detail = f"answered from {first.id}, which a restore made it forget"
            return await book.enter(manager, changed(state="done", repeats=first.id, detail=detail))
    try:
        manager.require_space("an action", manager.reserve() // 2)
        if tier.checkpoint != "none":
            saved = await tier_checkpoints.checkpoint(manager, errand.instance, tier.checkpoint)
            detail = f"after checkpoint {saved}"
            action = changed(checkpoint=saved, frozen_at=errand.instance.frozen_at, detail=detail)
        await payloads.save(errand.instance, action.id, intent)
    except (OperationError, OSError) as error:
        detail = harmless(f"it could not be saved first: {describe(error)}")
        return await book.enter(manager, changed(state="failed", detail=detail))
    failpoints.reach("action.saved")
    if why := errand.given_up(intent):
        action = changed(state="withdrawn", detail=why)
    elif approval := tier.approval:
        # The ledger is read again, since an equal call may have come during the checkpoint.
        first = next(iter(repeats.equal(action, repeats.alike(manager, action, verbatim))), None)
        action = changed(state="pending", approvers=approval.by, repeats=first and first.id)
    within = tier.approval.within if tier.approval else book.APPROVED_SECONDS
    action = await book.enter(manager, changed(expires=time.time() + within))
    # An agent that gave up while the row was being written found nothing to withdraw.
    if why := errand.given_up(intent):
        return await book.move(manager, action, UNSENT, "withdrawn", why) or action
    return action


def _is_same(instance: Instance, action: Action, intent: Intent) -> bool:
    """Whether the service gets what was sealed, which another release may have read otherwise."""
    if action.digest == intent.digest:
        return True
    sealed = None if action.in_guest else payloads.load(instance, action.id, Intent)
    if sealed is None:
        return False
    as_read = msgspec.structs.replace(intent, tool=sealed.tool, unreadable=sealed.unreadable)
    return as_read.digest == action.digest


def _still_holds(
    manager: InstanceManager, action: Action, policy: RiskPolicy, intent: Intent, tier: TierName
) -> bool:
    """The current spec decides, even if the approval was given under an earlier one."""
    current = risk.precautions(policy, intent, tier)
    if current.checkpoint != "none" and action.checkpoint is None:
        return False
    if current.approval is None:
        return True
    group = manager.registry.tenant(action.tenant).approvers.get(current.approval.by)
    listed = group is not None and action.decided_by in group.members
    return listed and action.approvers == current.approval.by


async def _send(manager: InstanceManager, instance: Instance, action: Action, send: Send) -> None:
    reviewed = reviews.rules(instance, action) is not None
    try:
        reply = await send(action.key or action.id, withhold=reviewed)
    except Denied as error:
        await book.move(manager, action, ["dispatching"], "failed", str(error))
        raise
    except Exception as error:
        await book.lose_track(manager, action, describe(error))
        if not isinstance(error, Interrupted):
            raise
    else:
        failpoints.reach("action.sent")
        await finish(manager, instance, action, reply)


async def finish(
    manager: InstanceManager, instance: Instance, action: Action, reply: Reply | None
) -> None:
    detail = f"status {reply.head.status}" if reply and not action.in_guest else ""
    try:
        if reply:
            await payloads.save(instance, action.id, reply)
    except (OperationError, OSError) as error:
        detail = f"its reply was not kept: {describe(error)}"
    reviewed = reviews.rules(instance, action) is not None
    state: State = "executed" if reviewed else "done"
    ended = await book.move(manager, action, ["dispatching"], state, detail)
    failpoints.reach("action.finished")
    if ended and ended.is_replicated and manager.hooks.backup:
        manager.tasks.spawn(manager.hooks.backup.replicate(instance, ended))


async def _send_plainly(
    manager: InstanceManager, errand: AgentCall, intent: Intent, tier: TierName, send: Send
) -> None:
    if errand.attempt.offset is not None:
        raise Denied("reply_lost", "the rest of the reply is lost")
    try:
        await send(errand.attempt.id, withhold=False)
    except (Denied, Interrupted) as error:
        book.note_call(manager, errand.instance, tier, f"{intent.what}: {error}", failed=True)
        raise error if isinstance(error, Denied) else Denied("unreachable", str(error)) from None
    book.note_call(manager, errand.instance, tier, intent.what)


async def _settled(manager: InstanceManager, action_id: str) -> Action:
    while (action := manager.ledger.get(action_id)) and action.state == "dispatching":
        await manager.ledger.next_change()
    if action is None:
        raise Denied("reply_lost", "this was done before, and its reply was not kept")
    return action
