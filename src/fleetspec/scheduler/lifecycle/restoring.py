"""Going back to a checkpoint: it becomes the instance's sleep, in one commit, and is woken."""

import asyncio

from fleetspec.contract.manifest import Disk, Manifest
from fleetspec.scheduler.lifecycle import (
    capture,
    checking,
    checkpoints,
    garbage,
    journal,
    sleeping,
    waking,
)
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.system.storage import new_id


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
            await sleeping.stop(host, instance, instance.run, "restore")
        undo = None
        if instance.disk.exists():
            undo = (await checkpoints.create(host, instance, "before-restore", salvage=True)).id
        journal.step("restore.saved")
        try:
            await _go_back(host, instance, vault, manifest, without_memory)
            journal.step("restore.committed")
        finally:
            garbage.sweep(host, instance)
        entry.detail = f"to {manifest.name or target}; undo with {undo}"
    try:
        await waking.bring_up(host, instance)
    except Refused as error:
        message = f"restored to {target} (undo with {undo}), but it did not come up: {error}"
        raise Refused(error.code, message) from None
    return target, undo


async def _go_back(
    host: Host, instance: Instance, vault: Vault, manifest: Manifest, without_memory: str | None
) -> None:
    disk, snapshot = waking.new_disk(instance), new_id()

    def unpack() -> int:
        vault.unseal_disk(manifest, disk)
        waking.hand_over(instance, disk)
        if without_memory:
            return 0
        payloads = vault.copy_memory(manifest, snapshot)
        asleep = capture.new_manifest(
            host,
            instance,
            payloads,
            id=snapshot,
            kind="sleep",
            reason="restore",
            parent=manifest.id,
            boot=manifest.boot,
            disk=Disk(
                size=manifest.disk.size, digest=manifest.disk.digest, stamp=files.stamp(disk)
            ),
            **capture.described_by(manifest),
        )
        vault.write_manifest(asleep)
        return payloads.stored_bytes

    stored = await asyncio.to_thread(unpack)
    journal.step("restore.unpacked")
    changes: dict[str, object]
    if without_memory or manifest.template is None:
        text = f"only the disk was restored: {without_memory}"
        notice = journal.notice(text, instance.row.generation + 1)
        today = host.agent(instance.row).config.boot
        changes = {"state": "stopped", "sleep": None, "boot": today, "notice": notice}
    else:
        changes = {
            "state": "asleep",
            "sleep": snapshot,
            "restored": snapshot,
            "boot": manifest.boot,
            "template": manifest.template.id,
            "firecracker": manifest.template.firecracker,
        }
    await host.commit(instance, disk=disk.name, parent=manifest.id, sleep_bytes=stored, **changes)
