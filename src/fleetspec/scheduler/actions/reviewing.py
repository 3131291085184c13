"""After an action: what it changed on the disk, and what a breach leads to."""

import time

from fleetspec.contract.actions import Action
from fleetspec.contract.risk import Review, Tier
from fleetspec.policy import review
from fleetspec.scheduler.actions import book, guarding
from fleetspec.scheduler.actions.errand import Denied, Errand
from fleetspec.scheduler.lifecycle import checkpoints, copies, quarantine, restoring
from fleetspec.scheduler.lifecycle.groups import comparing
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused, describe


def rules(host: Host, instance: Instance, action: Action) -> Review | None:
    agent = host.declared(instance.row)
    policy = agent and agent.config.risk
    return policy.tiers.get(action.tier, Tier()).review if policy and action.checkpoint else None


async def conclude(host: Host, errand: Errand, action_id: str) -> Action:
    """Takes it on from wherever its review had got to."""
    while action := host.ledger.get(action_id):
        if action.state == "executed":
            await _review(host, errand, action)
        elif action.state == "breached":
            await host.ledger.next_change()
        elif action.state == "rolling_back":
            await roll_back(host, errand.instance, action)
        else:
            return action
    raise Denied("forbidden", "this instance was erased")


async def roll_back(host: Host, instance: Instance, action: Action) -> None:
    """The checkpoint holds the call, so the agent asks again, and is told."""
    try:
        async with host.saving(instance):
            if not host.ledger.is_undone(action, action.sent):
                info = checkpoints.find(host, instance, action.checkpoint).info
                await restoring.restore(host, instance, info.id, partial=info.leaves_out_stores)
    except Refused as error:
        if not host.ledger.is_undone(action, action.sent):
            text = f"{action.detail}; it could not be rolled back, so it is quarantined: {error}"
            await book.move(host, action, ["rolling_back"], "done", text)
            host.spawn(host.alerts.send(host.release, "rollback failed", action.instance, text))
            await quarantine.begin(host, instance)
            return
    await book.move(host, action, ["rolling_back"], "rolled_back", action.detail)


async def _review(host: Host, errand: Errand, action: Action) -> None:
    instance, limits = errand.instance, rules(host, errand.instance, action)
    if limits is None or host.ledger.is_undone(action, action.sent):
        await book.move(host, action, ["executed"], "done", "there was nothing left to review")
        return
    breach = await _breach(host, instance, action, limits)
    policy = host.agent(instance.row).config.risk
    asked = policy and policy.asked_about(action.tier)
    if breach is None:
        await book.move(host, action, ["executed"], "done", "its review passed")
    elif limits.otherwise == "ask" and asked:
        question = {"approvers": asked.by, "expires": time.time() + asked.within}
        await book.move(host, action, ["executed"], "breached", breach, announced=False, **question)
    else:
        if limits.otherwise == "sandbox":
            breach += await _keep_in_sandbox(host, instance)
        await book.move(host, action, ["executed"], "rolling_back", breach)


async def _breach(host: Host, instance: Instance, action: Action, limits: Review) -> str | None:
    assert action.checkpoint is not None
    try:
        after = await guarding.checkpoint(host, instance, "vm")
        changed = await comparing.changed_paths(host, instance, action.checkpoint, after)
    except (Refused, OSError) as error:
        return f"its changes could not be reviewed: {describe(error)}"
    return review.breach(limits, changed)


async def _keep_in_sandbox(host: Host, instance: Instance) -> str:
    try:
        (fork,) = await copies.fork(host, instance, 1, sandbox=True)
    except Refused as error:
        return f"; no sandbox could be made: {error}"
    return f"; it goes on in the sandbox {fork.row.name}"
