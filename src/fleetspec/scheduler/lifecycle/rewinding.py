"""Making a checkpoint the instance's sleep, in one commit."""

import asyncio

from fleetspec.contract.manifest import Disk, Manifest
from fleetspec.scheduler.lifecycle import capture, disks, journal
from fleetspec.scheduler.lifecycle.groups import switching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.storage import new_id


async def rewind(
    host: Host,
    instance: Instance,
    vault: Vault,
    manifest: Manifest,
    without_memory: str | None,
    token: str | None = None,
    **also: object,
) -> None:
    """The VM must have ended. `also` changes the row in the same commit.

    The stores follow before the agent next runs. `token` is that of their stage, if they have one.
    """
    group = switching.intent(host.agent(instance.row), instance.row, manifest, token or new_id())
    disk, snapshot = disks.new_disk(instance), new_id()

    def unpack() -> int:
        vault.unseal_disk(manifest, disk)
        disks.hand_over(instance, disk)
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
        today = host.boot(instance.row)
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
    changes |= {"group": group, "awaited_calls": ()}
    # First: if we die between the two, actions only seem undone, which is the safe mistake.
    await host.ledger.restored(instance.row.id, manifest.created)
    await host.commit(
        instance, disk=disk.name, parent=manifest.id, sleep_bytes=stored, **(changes | also)
    )
