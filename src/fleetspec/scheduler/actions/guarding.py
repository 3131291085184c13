"""The checkpoints that tiers ask for."""

from typing import Literal

from fleetspec.contract.control import VM_ALONE
from fleetspec.scheduler.lifecycle import checkpoints, expiry
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance


async def checkpoint(host: Host, instance: Instance, depth: Literal["vm", "group"]) -> str:
    """Takes the lock itself."""
    async with host.saving(instance):
        config = host.agent(instance.row).config
        reason = VM_ALONE if config.group and depth == "vm" else "action"
        saved = await checkpoints.create(host, instance, reason)
        surplus = expiry.surplus_action_checkpoints(host, instance.row)
        await checkpoints.prune(host, instance, surplus)
    return saved.id
