"""Takes the checkpoints that risk tiers ask for."""

from typing import Literal

from fleetspec.contract.control import VM_ALONE
from fleetspec.scheduler.lifecycle import checkpoints, retention
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.tasks import uninterrupted


async def checkpoint(
    manager: InstanceManager, instance: Instance, depth: Literal["vm", "group"]
) -> str:
    async with manager.lock_to_save(instance) as locked:
        config = instance.agent.config
        reason = VM_ALONE if config.group and depth == "vm" else "action"
        saved = await uninterrupted(checkpoints.create(manager, locked, reason))
        surplus = retention.surplus_action_checkpoints(manager, instance.row)
        await checkpoints.prune(manager, locked, surplus)
    return saved.id
