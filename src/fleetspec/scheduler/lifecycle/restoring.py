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
from fleetspec.scheduler.lifecycle.groups import switching
from fleetspec.scheduler.lifecycle.groups.gates import ALONE, Party
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.stores.records import StoreError
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.refusal import Refused


async def restore(
    host: Host,
    instance: Instance,
    wanted: str,
    *,
    partial: bool = False,
    allow_disk_only: bool = False,
    party: Party = ALONE,
) -> tuple[str, str | None]:
    """Gives the checkpoint's id, and that of the one that undoes the restore."""
    target, vault = checkpoints.find(host, instance, wanted).info.id, host.vault(instance)
    async with journal.audited(host, instance, "restore") as entry:
        # Checked before the present is touched.
        manifest = await asyncio.to_thread(checking.verified, host, instance, vault, target)
        if not allow_disk_only and (why := checking.refused_memory(host, instance, manifest)):
            raise Refused(
                "conflict",
                f"the memory in {target} cannot be restored: {why}. To restore its disk alone, "
                f"run `fleetspec snapshot restore {instance.row.name} {target} --yes`",
            )
        without_memory = checking.incompatibility(host, manifest)
        if manifest.template is None:
            without_memory = "the checkpoint holds no memory"
        host.require_space("a restore", host.reserve() // 2)
        gaps = "; ".join(switching.gaps(host.agent(instance.row), instance.row, manifest))
        if gaps and not partial:
            message = f"{target} would take back only part of {instance.row.name}: {gaps}"
            raise Refused("conflict", f"{message}; pick another checkpoint, or add --partial")
        async with switching.staged(host, instance, manifest) as token:
            await party.wait_for_all()
            undo = await _save_present(host, instance, Party(party.cut), partial=partial)
            failpoints.reach("restore.saved")
            await party.wait_for_all()
            also = {"trial": None, "awaited_cut": target if party.cut else None}
            try:
                await rewinding.rewind(host, instance, manifest, without_memory, token, **also)
                failpoints.reach("restore.committed")
            finally:
                garbage.sweep(host, instance)
        disk_only = without_memory and f"the disk alone: {without_memory}"
        entry.detail = "; ".join(
            filter(None, [f"to {manifest.name or target}", disk_only, gaps, f"undo with {undo}"])
        )
    try:
        await switching.finish(host, instance)
        if party.cut:
            await party.wait_for_all()
            await host.commit(instance, awaited_cut=None)
        if not instance.quarantined:
            await waking.bring_up(host, instance)
    except Refused as error:
        message = f"restored to {target} (undo with {undo}), but it did not come up: {error}"
        raise Refused(error.code, message) from None
    return target, undo


async def _save_present(
    host: Host, instance: Instance, party: Party, *, partial: bool
) -> str | None:
    row = instance.row
    if row.group and row.group.switch:
        # It has not run since an unfinished restore, so its present is that checkpoint.
        return row.group.switch.checkpoint
    if instance.run:
        instance.refuse_if_quarantined()
        await sleeping.stop(host, instance, instance.run, "restore")
    if not instance.disk.exists():
        return None
    try:
        saved = await checkpoints.create(
            host, instance, "before-restore", salvage=True, whole=not partial, party=party
        )
    except StoreError as error:
        raise Refused(
            error.code,
            f"nothing was restored, as the present could not be saved first: {error}. "
            "With --partial, what the stores hold now is lost instead",
        ) from None
    return saved.id
