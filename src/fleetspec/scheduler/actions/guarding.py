"""The checkpoints that tiers ask for."""

from typing import Literal

from fleetspec.contract.control import VM_ALONE
from fleetspec.scheduler.lifecycle import checkpoints
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance

# Where no `keep` prunes them.
KEPT = 50


async def checkpoint(host: Host, instance: Instance, depth: Literal["vm", "group"]) -> str:
    """Takes the lock itself."""
    async with host.saving(instance):
        config = host.agent(instance.row).config
        reason = VM_ALONE if config.group and depth == "vm" else "action"
        saved = await checkpoints.create(host, instance, reason)
        has_own_keep = config.snapshots.keep and not config.snapshots.implicit
        reasons = (VM_ALONE,) if has_own_keep else (VM_ALONE, "action")
        infos = (row.info for row in host.database.checkpoints(instance.row.id))
        ours = [info.id for info in infos if info.reason in reasons and not info.pinned]
        await checkpoints.prune(host, instance, set(ours[:-KEPT]))
    return saved.id
