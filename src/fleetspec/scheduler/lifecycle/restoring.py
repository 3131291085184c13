"""Going back to a checkpoint: it becomes the instance's sleep, in one commit, and is woken."""

import asyncio

from fleetspec.scheduler.lifecycle import (
    checking,
    checkpoints,
    garbage,
    journal,
    rewinding,
    sleeping,
    waking,
)
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused


async def restore(host: Host, instance: Instance, wanted: str | None) -> tuple[str, str | None]:
    """Gives the checkpoint's id, and that of the one that undoes the restore."""
    target, vault = checkpoints.find(host, instance, wanted).info.id, host.vault(instance)
    async with journal.audited(host, instance, "restore") as entry:
        # Checked before the present is touched.
        manifest = await asyncio.to_thread(checking.verified, host, instance, vault, target)
        without_memory = waking.must_cold_start(host, instance, manifest)
        if manifest.template is None:
            without_memory = "the checkpoint holds no memory"
        host.require_space("a restore", host.reserve() // 2)
        if instance.run:
            instance.refuse_if_quarantined()
            await sleeping.stop(host, instance, instance.run, "restore")
        undo = None
        if instance.disk.exists():
            undo = (await checkpoints.create(host, instance, "before-restore", salvage=True)).id
        journal.step("restore.saved")
        try:
            await rewinding.rewind(host, instance, vault, manifest, without_memory, trial=None)
            journal.step("restore.committed")
        finally:
            garbage.sweep(host, instance)
        entry.detail = f"to {manifest.name or target}; undo with {undo}"
    if instance.quarantined:
        return target, undo
    try:
        await waking.bring_up(host, instance)
    except Refused as error:
        message = f"restored to {target} (undo with {undo}), but it did not come up: {error}"
        raise Refused(error.code, message) from None
    return target, undo
