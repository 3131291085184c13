"""The checks that stand between a snapshot and its use. They block, so run them in a thread."""

import contextlib

from fleetspec.contract.control import Verified
from fleetspec.contract.manifest import Manifest
from fleetspec.policy import restoring
from fleetspec.scheduler.lifecycle import templates
from fleetspec.scheduler.lifecycle.groups import granting
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.vault import Vault, check_disk_in_place
from fleetspec.scheduler.system.refusal import Refused


def verified(host: Host, instance: Instance, vault: Vault, snapshot: str) -> Manifest:
    """Signature, owner and every digest."""
    manifest = vault.read_manifest(snapshot)
    vault.check_payloads(manifest)
    _ = vault.key
    if manifest.template and not incompatibility(host, manifest):
        templates.verify(host, manifest.template)
    for prompts in manifest.group.pins.prompts.values() if manifest.group else ():
        granting.read_prompts(host, prompts)
    if manifest.kind == "sleep":
        always = host.agent(instance.row).config.suspend.verify_disk == "always"
        check_disk_in_place(instance.disk, manifest.disk, always=always)
    return manifest


def examine(host: Host, instance: Instance, snapshots: list[str]) -> list[Verified]:
    """As `verified`, but it trusts no stamp, and so also finds what the storage itself changed."""
    vault = host.vault(instance)
    sound_templates: set[str] = set()

    def problem(snapshot: str) -> str | None:
        try:
            manifest = verified(host, instance, vault, snapshot)
            if why := incompatibility(host, manifest):
                return f"only its disk can be used: {why}"
            if manifest.template and manifest.template.id not in sound_templates:
                templates.verify(host, manifest.template, afresh=True)
                sound_templates.add(manifest.template.id)
            if manifest.kind == "sleep":
                check_disk_in_place(instance.disk, manifest.disk, always=True)
        except Refused as error:
            return str(error)
        return None

    return [Verified(snapshot=snapshot, problem=problem(snapshot)) for snapshot in snapshots]


def refused_memory(host: Host, instance: Instance, manifest: Manifest) -> str | None:
    """Say why the memory cannot run here, unless the spec allows the agent to do without it."""
    agent = host.declared(instance.row)
    is_refused = agent is not None and agent.config.on_incompatible == "refuse"
    return incompatibility(host, manifest) if is_refused else None


def untested_memory(host: Host, instance: Instance, snapshot: str) -> str:
    """Return the remark for a drill that passed without the checkpoint's memory, if it did."""
    with contextlib.suppress(Refused):  # it was pruned during the drill
        if why := incompatibility(host, host.vault(instance).read_manifest(snapshot)):
            return f"only the disk was tested, because the memory cannot run here: {why}"
    return ""


def incompatibility(host: Host, manifest: Manifest) -> str | None:
    template = manifest.template
    if template is None:
        return None
    if not (host.storage.artifacts / template.firecracker).is_dir():
        return f"it needs {template.firecracker}, which is no longer installed"
    return restoring.incompatibility(template.platform, host.platform)
