"""The host's half of the restore contract: every start, wake, restore, fork and drill ends here."""

import asyncio
import functools
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from fleetspec.contract.guest import Reason
from fleetspec.contract.host import Boot
from fleetspec.contract.manifest import Manifest, Template
from fleetspec.policy import restoring
from fleetspec.scheduler.lifecycle import activation, garbage, watching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Pages, Run, drives
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.jail import Jail, Launch


@dataclass(frozen=True)
class Source:
    """Verified memory. `fill` completes its file, and says where it differs from the template."""

    template: Template
    boot: Boot
    memory: Path
    vmstate: bytes
    fill: Callable[[], list[Extent]] = list
    uptime: float = 0.0


def from_template(host: Host, template: Template, boot: Boot) -> Source:
    directory = host.storage.templates / template.id
    return Source(template, boot, directory / api.MEMORY, (directory / api.VMSTATE).read_bytes())


def from_snapshot(host: Host, vault: Vault, manifest: Manifest, directory: Path) -> Source:
    assert manifest.template is not None
    base = host.storage.templates / manifest.template.id / api.MEMORY
    memory = directory / api.MEMORY
    is_spare = host.spares.take(manifest.tenant, base, memory)
    if not is_spare:
        memory.touch()
        memory.chmod(0o444)
    fill = functools.partial(vault.unseal_memory, manifest.id, None if is_spare else base, memory)
    vmstate = vault.unseal_vmstate(manifest.id)
    return Source(manifest.template, manifest.boot, memory, vmstate, fill, manifest.guest_uptime)


async def load(
    host: Host,
    instance: Instance,
    reason: Reason,
    provide: Callable[[Path], Awaitable[Source]],
    *,
    settle: bool = True,
) -> None:
    """`provide` is given the jail's working directory, which lasts as long as the VM."""
    began = time.time()
    async with host.slots.wake(instance.row.tenant):
        jail = host.vmm.jail(instance.row.id)
        await jail.make_fresh()
        try:
            source = await provide(jail.directory)
            failpoints.reach("wake.verified")
            run = await _load_paused(host, instance, jail, source, reason)
        except BaseException:
            await jail.remove()
            raise
        failpoints.reach("wake.spent")
        watching.begin(host, instance, run, began)
        await run.vm.api.resume()
        failpoints.reach("wake.resumed")
        with jail.favoured():
            uptime = await activation.greet(host, instance, run)
    if settle:
        await activation.settle(host, instance, run)
    run.last_busy = time.monotonic()
    if restoring.ran_backwards(source.uptime, uptime):
        await watching.report_backwards(host, instance, "monotonic clock", source.uptime - uptime)
    garbage.sweep(host, instance)


async def _load_paused(
    host: Host, instance: Instance, jail: Jail, source: Source, reason: Reason
) -> Run:
    row, template = instance.row, source.template
    agent = host.agent(row)
    today = agent.config.boot
    same_size = (today.vcpus, today.memory) == (source.boot.vcpus, source.boot.memory)
    (jail.root / api.VMSTATE).write_bytes(source.vmstate)
    (jail.root / api.VMSTATE).chmod(0o444)
    if instance.disk.stat().st_uid != row.uid:
        os.chown(instance.disk, row.uid, row.uid)
    instance.release_callers()
    held = instance.held_callers
    launch = Launch(
        firecracker=host.storage.artifacts / template.firecracker,
        config=agent.jailer if same_size else template.jailer,
        uid=row.uid,
        inputs={
            api.MEMORY: source.memory,
            **drives(host.storage, template.guest, template.image, instance.disk, template.id),
        },
        rules=agent.network,
        namespace=held.namespace if held else None,
    )
    # One waits mostly for the disk, and the other for the kernel.
    filling = asyncio.create_task(asyncio.to_thread(source.fill))
    try:
        vm = await host.vmm.launch(jail, launch, template.firecracker_version, row.generation + 1)
        failpoints.reach("wake.jailed")
    finally:
        inherited = await filling
    failpoints.reach("wake.unsealed")
    run = Run(
        host.vmm, vm, Pages(template=template, loaded=str(source.memory), inherited=inherited), held
    )
    if reason in ("wake", "restore"):  # no other VM maps this file
        run.memory_stamp = files.stamp(source.memory)
    try:
        try:
            with jail.favoured():
                await vm.api.load()
        except Refused as error:
            raise Refused("failed", f"{error}: {jail.last_words()}") from None
        run.record_pages()
        failpoints.reach("wake.loaded")
        # From here on the old memory is spent: over a newer disk, it would corrupt it.
        await host.commit(
            instance,
            state="awake",
            generation=row.generation + 1,
            reason=reason,
            sleep=None,
            sleep_bytes=0,
            awaited_calls=(),
            interrupted=False,
            boot=source.boot,
            template=template.id,
            firecracker=template.firecracker,
        )
    except BaseException:
        await run.end()
        raise
    instance.held_callers = run.callers.kept_for = None
    return run
