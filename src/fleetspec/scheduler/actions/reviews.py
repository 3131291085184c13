"""Reviews what an action changed on the disk, and handles a breach of the review's limits."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from fleetspec.contract.actions import Action
from fleetspec.contract.risk import Review, Tier
from fleetspec.policy import review
from fleetspec.scheduler.actions import book, tier_checkpoints
from fleetspec.scheduler.actions.errand import AgentCall, Denied
from fleetspec.scheduler.inspection import diffs
from fleetspec.scheduler.lifecycle import checkpoints, restore
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.tasks import uninterrupted

_SERVED = "a rollback would undo the work of requests that it has served since"


def rules(instance: Instance, action: Action) -> Review | None:
    agent = instance.declared
    policy = agent and agent.config.risk
    return policy.tiers.get(action.tier, Tier()).review if policy and action.checkpoint else None


async def conclude(manager: InstanceManager, errand: AgentCall, action_id: str) -> Action:
    """Continue an action's review from its recorded state, and return the action at the end."""
    while action := manager.ledger.get(action_id):
        if action.state == "executed":
            await _review(manager, errand, action)
        elif action.state == "breached":
            await manager.ledger.next_change()
        elif action.state == "rolling_back":
            await roll_back(manager, errand.instance, action)
        else:
            return action
    raise Denied("forbidden", "this instance was erased")


async def roll_back(manager: InstanceManager, instance: Instance, action: Action) -> None:
    """Restore the action's checkpoint. The agent then asks again, and learns of the rollback."""
    try:
        async with manager.lock_to_save(instance) as locked:
            if not manager.ledger.is_undone(action, action.sent):
                if action.spares_callers and _has_served_others(instance, action):
                    raise OperationError("conflict", _SERVED)
                info = checkpoints.find(manager, instance, action.checkpoint).info
                with _holding_requests(instance):
                    await uninterrupted(
                        restore.restore(manager, locked, info.id, partial=info.leaves_out_stores)
                    )
    except OperationError as error:
        if not manager.ledger.is_undone(action, action.sent):
            why = f"{action.detail}; it could not be rolled back: {error}"
            await _quarantine(manager, instance, action, why)
            return
    await book.move(manager, action, ["rolling_back"], "rolled_back", action.detail)


async def _review(manager: InstanceManager, errand: AgentCall, action: Action) -> None:
    instance, limits = errand.instance, rules(errand.instance, action)
    if limits is None or manager.ledger.is_undone(action, action.sent):
        await book.move(manager, action, ["executed"], "done", "there was nothing left to review")
        return
    by_default = limits.otherwise is None
    try:
        breach = review.breach(limits, await _changed_paths(manager, instance, action))
        in_doubt = by_default and _has_served_others(instance, action)
        if breach and in_doubt:
            breach += f"; {_SERVED}"
    except (OperationError, OSError) as error:
        breach, in_doubt = f"its changes could not be reviewed: {describe(error)}", by_default
    policy = instance.agent.config.risk
    asked = policy and policy.asked_about(action.tier)
    if breach is None:
        await book.move(manager, action, ["executed"], "done", "its review passed")
    elif asked and (in_doubt or limits.otherwise == "ask"):
        question = {"approvers": asked.by, "expires": time.time() + asked.within}
        await book.move(
            manager, action, ["executed"], "breached", breach, announced=False, **question
        )
    elif in_doubt:
        await _quarantine(manager, instance, action, breach)
    else:
        if limits.otherwise == "sandbox":
            breach += await _keep_in_sandbox(manager, instance)
        await book.move(
            manager, action, ["executed"], "rolling_back", breach, spares_callers=by_default
        )


async def _changed_paths(
    manager: InstanceManager, instance: Instance, action: Action
) -> Mapping[str, str]:
    assert action.checkpoint is not None
    after = await tier_checkpoints.checkpoint(manager, instance, "vm")
    return await diffs.changed_paths(manager, instance, action.checkpoint, after)


def _has_served_others(instance: Instance, action: Action) -> bool:
    """Whether a caller may have been told of work that the action's checkpoint lacks.

    One request that has been open since before the checkpoint is taken to be the action's own.
    """
    callers = instance.vm.callers if instance.vm else instance.held_callers
    if callers and (callers.open > 1 or callers.sending):
        return True
    # The checkpoint's own time is too late, since the agent runs on while it is sealed.
    return instance.used > (action.frozen_at or action.created)


@contextlib.contextmanager
def _holding_requests(instance: Instance) -> Iterator[None]:
    """A restore stages its stores first, and would undo any request answered meanwhile."""
    if vm := instance.vm:
        vm.draining = True
    try:
        yield
    finally:
        if vm and instance.vm is vm:
            vm.draining = False


async def _quarantine(
    manager: InstanceManager, instance: Instance, action: Action, why: str
) -> None:
    """The action is closed last, so that a crash cannot leave a suspect agent running."""
    text = f"its agent is quarantined, and can be restored to {action.checkpoint}: {why}"
    try:
        if not instance.quarantined:
            await manager.quarantine(instance)
    except OperationError as error:
        text += f"; {error}"
    if await book.move(manager, action, [action.state], "done", text):
        manager.alert("rollback failed", action.instance, text)


async def _keep_in_sandbox(manager: InstanceManager, instance: Instance) -> str:
    try:
        (fork,) = await manager.fork(instance, 1, sandbox=True)
    except OperationError as error:
        return f"; no sandbox could be made: {error}"
    return f"; it goes on in the sandbox {fork.row.name}"
