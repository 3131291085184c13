"""Checks a snapshot before it is used. The checks block, so callers run them in a thread."""

from __future__ import annotations

import asyncio
import contextlib
import math
from typing import TYPE_CHECKING

from fleetspec.contract.control import Verified
from fleetspec.contract.manifest import Manifest
from fleetspec.policy import compatibility
from fleetspec.scheduler.lifecycle import templates
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.snapshots.vault import Vault, check_disk_in_place, distrust
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry.audit import Entry

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


def verified(
    manager: InstanceManager,
    instance: Instance,
    vault: Vault,
    snapshot: str,
    *,
    to_wake: bool = False,
) -> Manifest:
    """Return a snapshot's manifest, or raise if its signature, its owner or a digest is wrong.

    A wake does not hash untouched layers: it either leaves them unread, or authenticates each byte
    as it unseals them.
    """
    manifest = vault.read_manifest(snapshot)
    always = manifest.kind == "sleep" and instance.agent.config.suspend.verify_disk == "always"
    manifest = vault.check_payloads(manifest, since=0 if to_wake and not always else math.inf)
    if manifest.template and not incompatibility(manager, manifest):
        templates.verify(manager, manifest.template)
    manager.hooks.groups.verify(manifest)
    if manifest.kind == "sleep":
        check_disk_in_place(instance.disk, manifest.disk, always=always)
    return manifest


async def read_verified(manager: InstanceManager, instance: Instance, snapshot: str) -> Manifest:
    return await asyncio.to_thread(verified, manager, instance, instance.vault(), snapshot)


def examine(manager: InstanceManager, instance: Instance, snapshots: list[str]) -> list[Verified]:
    """Verify snapshots by hashing every file again, which also finds decay of the storage."""
    vault = instance.vault()
    sound_templates: set[str] = set()

    def problem(snapshot: str) -> str | None:
        try:
            manifest = verified(manager, instance, vault, snapshot)
            if why := incompatibility(manager, manifest):
                return f"only its disk can be used: {why}"
            if manifest.template and manifest.template.id not in sound_templates:
                templates.verify(manager, manifest.template, afresh=True)
                sound_templates.add(manifest.template.id)
            if manifest.kind == "sleep":
                check_disk_in_place(instance.disk, manifest.disk, always=True)
        except OperationError as error:
            return str(error)
        return None

    return [Verified(snapshot=snapshot, problem=problem(snapshot)) for snapshot in snapshots]


def refused_memory(manager: InstanceManager, instance: Instance, manifest: Manifest) -> str | None:
    """Say why the memory cannot run here, unless the spec allows the agent to do without it."""
    agent = instance.declared
    is_refused = agent is not None and agent.config.on_incompatible == "refuse"
    return incompatibility(manager, manifest) if is_refused else None


def untested_memory(manager: InstanceManager, instance: Instance, snapshot: str) -> str:
    """Return the remark for a drill that passed without the checkpoint's memory, if it did."""
    with contextlib.suppress(OperationError):  # It was pruned during the drill.
        if why := incompatibility(manager, instance.vault().read_manifest(snapshot)):
            return f"only the disk was tested, because the memory cannot run here: {why}"
    return ""


def incompatibility(manager: InstanceManager, manifest: Manifest) -> str | None:
    template = manifest.template
    if template is None:
        return None
    if not (manager.storage.artifacts / template.firecracker).is_dir():
        return f"it needs {template.firecracker}, which is no longer installed"
    return compatibility.incompatibility(template.platform, manager.vmm.platform)


def recorded_digest(instance: Instance) -> str | None:
    """Return the digest that a sleeper's disk should have, if one is known."""
    if instance.row.sleep:
        with contextlib.suppress(OperationError):
            return instance.vault().read_manifest(instance.row.sleep).disk.digest
    return None


async def report_damaged_disk(manager: InstanceManager, instance: LockedInstance) -> str:
    """Stop a sleeper with a damaged disk from waking, and report it."""
    name = instance.row.name
    text = (
        f"{instance.disk} is damaged: it changed while {name} slept. Put the file back, restore "
        f"a checkpoint, or start from it as it is with `fleetspec agent wake --cold {name}`"
    )
    if "wake" not in instance.row.problems:
        manager.audit.record(instance.row, "scrub", Entry(text, "failed"))
        manager.alert("damage found", name, text)
    await instance.set_problem("wake", text)
    with contextlib.suppress(FileNotFoundError):  # A missing disk stops a wake anyway.
        await asyncio.to_thread(distrust, instance.disk)
    return text
