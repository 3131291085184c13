"""Loads memory into a new VM and resumes it. Every start, wake, restore and fork ends here."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract.guest import Reason
from fleetspec.contract.host import Boot
from fleetspec.contract.manifest import Manifest, Template
from fleetspec.policy import compatibility
from fleetspec.scheduler.lifecycle import garbage, handshake, spares, verification
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm, drives
from fleetspec.scheduler.lifecycle.vm_memory import Pages
from fleetspec.scheduler.snapshots.layers import Chain
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.system import failpoints, files, readahead
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.jail import Jail, Launch

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

# What a guest touches this soon after a load is read ahead at its next one.
_WORKING_SET_SECONDS = 10
# A busy VM keeps its wake slot for at most this many intervals, each a quarter of its load's time.
_BUSY_SAMPLES = 12
_BUSY_SHARE = 0.5
_KERNEL = ((16 * 2**20, 48 * 2**20),)  # A guest needs this first, if nothing more is known.


@dataclass(frozen=True)
class Source:
    """Verified memory. `fill` completes its file, and says where it differs from the template."""

    template: Template
    boot: Boot
    memory: Path
    vmstate: bytes
    fill: Callable[[], list[files.Extent]] = list
    uptime: float = 0.0
    is_sleep: bool = False  # It is the instance's own sleep snapshot, which the load spends.
    layers: Chain = ()  # of that sleep snapshot, which the VM's next one builds on
    unsealed: int = 0  # the bytes of a snapshot that the load reads
    needs_stamp: bool = False  # Its disk has no digest yet, so its stamp must not change.


def from_snapshot(
    manager: InstanceManager, vault: Vault, manifest: Manifest, directory: Path
) -> Source:
    template, memory, is_sleep = manifest.template, directory / api.MEMORY, manifest.kind == "sleep"
    assert template is not None
    vmstate, layers = vault.unseal_vmstate(manifest.id), manifest.memory if is_sleep else ()
    covered = manager.ready.take(manifest.instance, manifest.id, memory) if is_sleep else None
    if covered is None:
        memory.touch()
        memory.chmod(0o444)
        # No VM gets these layers unless `fill` has authenticated them.
        layers = tuple(msgspec.structs.replace(layer, checked=time.time()) for layer in layers)

    def fill() -> list[files.Extent]:
        if covered is None:
            files.clone(manager.storage.templates / template.id / api.MEMORY, memory)
        # A clone starts with nothing cached, and a guest faults its pages in one at a time.
        readahead.fetch(memory, manifest.working_set or _KERNEL)
        return vault.unseal_memory(manifest, memory) if covered is None else covered

    uptime = manifest.guest_uptime
    read = len(vmstate) + (sum(layer.size for layer in manifest.memory) if covered is None else 0)
    needs_stamp = is_sleep and manifest.disk.digest is None
    return Source(
        template, manifest.boot, memory, vmstate, fill, uptime, is_sleep, layers, read, needs_stamp
    )


async def load_template(
    manager: InstanceManager,
    instance: LockedInstance,
    reason: Reason,
    template: Template,
    boot: Boot,
    *,
    thaw: bool = True,
) -> None:
    directory = manager.storage.templates / template.id
    source = Source(template, boot, directory / api.MEMORY, (directory / api.VMSTATE).read_bytes())
    await load(manager, instance, reason, lambda _: asyncio.sleep(0, source), thaw=thaw)


async def load_sleep(
    manager: InstanceManager,
    instance: LockedInstance,
    reason: Reason,
    check: Callable[[Manifest], None],
    *,
    thaw: bool = True,
) -> None:
    """Load the instance's sleep snapshot, unless it is damaged or `check` raises."""
    vault, snapshot = instance.vault(), instance.row.sleep
    assert snapshot is not None

    def provide(directory: Path) -> Source:
        check(manifest := verification.verified(manager, instance, vault, snapshot, to_wake=True))
        return from_snapshot(manager, vault, manifest, directory)

    with _advising_on_damage(instance):
        await load(manager, instance, reason, lambda at: asyncio.to_thread(provide, at), thaw=thaw)


@contextlib.contextmanager
def _advising_on_damage(instance: Instance) -> Iterator[None]:
    try:
        yield
    except OperationError as error:
        if error.code != "damaged" or instance.vm:
            raise
        name = instance.row.name
        raise OperationError(
            "damaged",
            f"{name} was not woken: {error}. Put the file back, restore a checkpoint, "
            f"or start from its disk with `fleetspec agent wake --cold {name}`",
        ) from None


async def load(
    manager: InstanceManager,
    instance: LockedInstance,
    reason: Reason,
    provide: Callable[[Path], Awaitable[Source]],
    *,
    thaw: bool = True,
) -> None:
    """`provide` is given the jail's working directory, which lasts as long as the VM."""
    began = time.time()
    async with contextlib.AsyncExitStack() as slot:
        await slot.enter_async_context(manager.slots.wake(instance.row.tenant))
        admitted, jail = time.monotonic(), manager.vmm.jail(instance.row.id)
        await jail.make_fresh()
        try:
            source = await provide(jail.directory)
            failpoints.reach("wake.verified")
            vm = instance.vm = await _load_paused(manager, instance, jail, source, reason)
        except BaseException:
            await jail.remove()
            raise
        announce_vm(manager, instance, vm, began)
        manager.metering.transferred(instance, "read", source.unsealed)
        failpoints.reach("wake.spent")
        slot.enter_context(jail.favoured())
        await vm.api.resume()
        failpoints.reach("wake.resumed")
        uptime = await handshake.greet(manager, instance, vm)
        interval = (time.monotonic() - admitted) / 4
        manager.tasks.spawn(_keep_slot_while_busy(manager, vm, slot.pop_all(), interval))
    if thaw:
        await handshake.thaw(manager, instance, vm)
    vm.last_busy = time.monotonic()
    if compatibility.ran_backwards(source.uptime, uptime):
        await handshake.report_clock(manager, instance, "monotonic clock", source.uptime - uptime)
    garbage.sweep(manager, instance)


async def _keep_slot_while_busy(
    manager: InstanceManager, vm: RunningVm, slot: contextlib.AsyncExitStack, interval: float
) -> None:
    """Let a woken VM run its hooks and give its first reply, before a queued wake competes.

    Otherwise a herd fills the host with guests that are all half awake. A VM that only waits for
    I/O gives up the slot after one interval.
    """
    async with slot:
        for _ in range(_BUSY_SAMPLES):
            if not manager.slots.has_queued_wakes:
                return
            before = sum(vm.jail.cpu_time())
            await asyncio.wait([vm.process.ended], timeout=interval)
            if vm.process.ended.done() or sum(vm.jail.cpu_time()) - before < interval * _BUSY_SHARE:
                return


def announce_vm(manager: InstanceManager, instance: Instance, vm: RunningVm, since: float) -> None:
    """Start metering a new or adopted VM, watch for its exit, and run the `vm_started` hooks."""

    async def await_exit() -> None:
        await asyncio.wait([vm.process.ended], timeout=_WORKING_SET_SECONDS)
        if not vm.process.ended.done():
            await vm.memory.working_set()
            await asyncio.wait([vm.process.ended])
        manager.metering.mark(instance)
        if instance.row.state == "awake":
            with contextlib.suppress(OperationError):  # It was erased.
                async with manager.lock(instance):
                    pass  # Taking the lock records the loss.

    manager.metering.came_up(instance, since)
    manager.tasks.spawn(await_exit())
    manager.tasks.spawn(spares.replace_after_load(manager, vm))
    for hook in manager.hooks.vm_started:
        hook(instance, vm)


async def _load_paused(
    manager: InstanceManager, instance: LockedInstance, jail: Jail, source: Source, reason: Reason
) -> RunningVm:
    row, template, generation = instance.row, source.template, instance.row.generation + 1
    launch, held = _prepare_launch(manager, instance, jail, source), instance.held_callers
    # Unsealing waits mostly for the disk and the launch for the kernel, so they overlap.
    filling = asyncio.create_task(asyncio.to_thread(source.fill))
    try:
        machine = await manager.vmm.launch(jail, launch, template.firecracker_version, generation)
        failpoints.reach("wake.jailed")
    finally:
        inherited = await filling
    failpoints.reach("wake.unsealed")
    platform = compatibility.after_load(template.platform, manager.vmm.platform)
    template = msgspec.structs.replace(template, platform=platform)
    pages = Pages(
        template=template,
        loaded=str(source.memory),
        loaded_stamp=files.stamp(source.memory) if source.is_sleep else None,
        inherited=inherited,
        layers=source.layers,
    )
    vm = RunningVm(manager.vmm, machine, pages, held)
    try:
        try:
            with jail.favoured(), _lending_disk(instance, vm.uid):
                async with jail.creating_vm():
                    await vm.api.load()
        except OperationError as error:
            raise OperationError("failed", f"{error}: {jail.last_words()}") from None
        vm.memory.record(regions=machine.process.memory.regions())
        failpoints.reach("wake.loaded")
        instance.refuse_if_quarantined()
        # This commit spends the snapshot, because old memory would corrupt a newer disk.
        await instance.transition(
            "wake" if source.is_sleep else "start" if row.state == "new" else "cold-start",
            reason=reason,
            boot=source.boot,
            template=template.id,
            firecracker=template.firecracker,
        )
    except BaseException:
        await vm.end()
        raise
    instance.held_callers = vm.callers.kept_for = None
    return vm


@contextlib.contextmanager
def _lending_disk(instance: Instance, uid: int) -> Iterator[None]:
    """Let a VM with another uid than its instance's open the disk. This changes the stamp."""
    _own_disk(instance, uid)
    try:
        yield
    finally:
        _own_disk(instance, instance.row.uid)


def _own_disk(instance: Instance, uid: int) -> None:
    if instance.disk.stat().st_uid != uid:
        os.chown(instance.disk, uid, uid)


def _prepare_launch(
    manager: InstanceManager, instance: Instance, jail: Jail, source: Source
) -> Launch:
    uid, agent, template = instance.row.uid, instance.agent, source.template
    boot = agent.config.boot
    same_size = (boot.vcpus, boot.memory) == (source.boot.vcpus, source.boot.memory)
    (jail.root / api.VMSTATE).write_bytes(source.vmstate)
    (jail.root / api.VMSTATE).chmod(0o444)
    instance.release_callers()
    inputs = drives(manager.storage, template.guest, template.image, instance.disk, template.id)
    return Launch(
        firecracker=manager.storage.artifacts / template.firecracker,
        config=agent.jailer if same_size else template.jailer,
        uid=uid,
        inputs={api.MEMORY: source.memory, **inputs},
        rules=agent.network,
        namespace=instance.held_callers.namespace if instance.held_callers else None,
        may_change_uid=not source.needs_stamp,
    )
