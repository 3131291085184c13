"""Making a checkpoint the instance's sleep, in one commit."""

import asyncio

from fleetspec.contract.manifest import Disk, Manifest
from fleetspec.scheduler.lifecycle import capture, disks, journal
from fleetspec.scheduler.lifecycle.groups import switching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.storage import new_id


async def rewind(
    host: Host,
    instance: Instance,
    manifest: Manifest,
    without_memory: str | None,
    token: str | None = None,
    **also: object,
) -> None:
    """The VM must have ended. `also` changes the row in the same commit.

    The stores follow before the agent next runs. `token` is that of their stage, if they have one.
    """
    group = switching.intent(host.agent(instance.row), instance.row, manifest, token or new_id())
    changes = await unpack(host, instance, manifest, None if without_memory else "restore")
    failpoints.reach("restore.unpacked")
    if changes["sleep"]:
        changes["restored"] = changes["sleep"]
    else:
        text = f"only the disk was restored: {without_memory}"
        notice = journal.notice(text, instance.row.generation + 1)
        changes |= {"boot": host.boot(instance.row), "notice": notice}
    changes |= {"group": group, "awaited_calls": (), "owes_restore": None}
    # First: if we die between the two, actions only seem undone, which is the safe mistake.
    await host.ledger.restored(instance.row.id, manifest.created)
    await host.commit(instance, **(changes | also))


async def unpack(
    host: Host, instance: Instance, manifest: Manifest, reason: str | None
) -> dict[str, object]:
    """A new disk and, given a reason, a sleep snapshot. Gives what then changes in the row."""
    vault, disk, snapshot = host.vault(instance), disks.new_disk(instance), new_id()

    def unseal() -> dict[str, object]:
        vault.unseal_disk(manifest, disk)
        disks.hand_over(instance, disk)
        if reason is None or manifest.template is None:
            return {"state": "stopped", "sleep": None, "sleep_bytes": 0}
        payloads = vault.copy_memory(manifest, snapshot)
        asleep = capture.new_manifest(
            host,
            instance,
            payloads,
            id=snapshot,
            kind="sleep",
            reason=reason,
            parent=manifest.id,
            boot=manifest.boot,
            disk=Disk(
                size=manifest.disk.size, digest=manifest.disk.digest, stamp=files.stamp(disk)
            ),
            **capture.described_by(manifest),
        )
        vault.write_manifest(asleep)
        return {
            "state": "asleep",
            "sleep": snapshot,
            "sleep_bytes": payloads.stored_bytes,
            "boot": manifest.boot,
            "template": manifest.template.id,
            "firecracker": manifest.template.firecracker,
        }

    return {"disk": disk.name, "parent": manifest.id, **await asyncio.to_thread(unseal)}
