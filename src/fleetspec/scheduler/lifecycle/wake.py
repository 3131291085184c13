"""Decides how an instance comes up: from its template, from its sleep, or from its disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from fleetspec.contract import layout
from fleetspec.contract.guest import Reason
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import (
    capacity,
    disks,
    handshake,
    loader,
    memory_loss,
    restore,
    sleep,
    templates,
    upgrade,
    verification,
)
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


class _IncompatibleError(Exception):
    """The memory is undamaged, but cannot run on this host."""


async def for_request(
    manager: InstanceManager, instance: LockedInstance, *, to_inspect: bool = False
) -> RunningVm:
    """Bring an instance up, and raise unless it is coherent or is only to be inspected."""
    vm = instance.vm
    if not (to_inspect and vm and vm.has_booted and not vm.outdated):
        vm = await bring_up(manager, instance)
    if not (to_inspect or vm.is_ready):
        name, crashes = instance.row.name, instance.row.crashes
        manager.tallies.of(instance.agent).note_request(None)
        error = OperationError(
            "unavailable",
            f"{name} is {instance.row.problems.get('wake', 'not coherent')}; "
            f"look with `fleetspec agent logs {name}` or `agent exec`, or restore a checkpoint",
        )
        if crashes and crashes.looping:
            error.for_applications = "the agent is crash-looping; this request did not reach it"
        raise error
    return vm


async def bring_up(
    manager: InstanceManager, instance: LockedInstance, *, cold: bool = False
) -> RunningVm:
    """Leave an instance booted, and coherent if its hooks pass. `cold` gives up its memory."""
    manager.registry.agent(instance.row)
    instance.refuse_if_quarantined()
    if not manager.release.host.kvm:
        raise OperationError("conflict", "this host has `kvm: false`, so it boots no guests")
    try:
        await _come_up(manager, instance, cold=cold)
        failure = instance.row.problems.get("wake", "")
    except OperationError as error:
        # Until its guest has answered, a failure is the host's and not the agent's.
        is_agents_fault = instance.vm and instance.vm.has_booted and not instance.quarantined
        if not (instance.row.trial and is_agents_fault):
            raise
        failure = str(error)
    if instance.row.trial:  # A trial ends as soon as the agent is coherent, so this one failed.
        await upgrade.roll_back(manager, instance, failure)
        await _come_up(manager, instance, cold=False)
    assert instance.vm is not None
    return instance.vm


async def cold_start(manager: InstanceManager, instance: LockedInstance, reason: Reason) -> None:
    """Start an instance from its disk, in a fresh template, which has not mounted any yet."""
    agent = upgrade.agent_to_start(manager, instance)
    async with _audited(manager, instance, "cold-start"):
        template = await upgrade.fresh_template(manager, instance, agent)
        os.truncate(instance.disk, disks.size_for(instance, agent.config.boot.disk))
        await loader.load_template(manager, instance, reason, template, agent.config.boot)


def must_cold_start(manager: InstanceManager, instance: Instance, manifest: Manifest) -> str | None:
    """Say why this memory cannot run here, or raise if the agent must not start without it."""
    if why := verification.refused_memory(manager, instance, manifest):
        name = instance.row.name
        raise OperationError(
            "conflict",
            f"the memory of {name} cannot be restored: {why}. Undo that, set `on_incompatible: "
            f"cold_boot`, or start from its disk with `fleetspec agent wake --cold {name}`",
        )
    return verification.incompatibility(manager, manifest)


async def adopt_pins(manager: InstanceManager, instance: LockedInstance) -> None:
    """Check the pins of an instance that has no earlier ones to checkpoint, and commit them."""
    if adopt := await manager.hooks.groups.before_start(instance):
        await adopt()


async def _come_up(manager: InstanceManager, instance: LockedInstance, *, cold: bool) -> None:
    await _advance(manager, instance, cold=cold)
    # Only a guest that runs can tell whether its process holds an old secret.
    if (vm := instance.vm) and vm.stale and vm.outdated:
        await _advance(manager, instance, cold=False)


async def _advance(manager: InstanceManager, instance: LockedInstance, *, cold: bool) -> None:
    await memory_loss.notice_exit(manager, instance)
    stale = None
    if (vm := instance.vm) and (cold or vm.outdated):
        stale = vm.stale
        try:
            await sleep.stop(manager, instance, vm, "restart")
        except OperationError:
            if cold:
                raise
            vm.outdated = False  # It cannot be saved, so it goes on as it is.
    if vm := instance.vm:
        if not vm.is_ready:
            await handshake.repeat(manager, instance, vm)
        return
    async with capacity.reserve(manager, instance):
        try:
            await _start(manager, instance, cold=cold, stale=stale)
        except OperationError as error:
            await instance.set_problem("wake", str(error))
            raise


async def _start(
    manager: InstanceManager, instance: LockedInstance, *, cold: bool, stale: str | None
) -> None:
    await restore.finish_recovery(manager, instance)
    row = instance.row
    if row.state == "new":
        return await _first_start(manager, instance)
    if row.awaited_cut:
        raise OperationError(
            "conflict",
            f"{row.name} is held: it went back to the cut {row.awaited_cut}, and the others may "
            f"not have. Run `fleetspec snapshot restore {row.name} {row.awaited_cut}` again, "
            "with --alone if they are to stay as they are",
        )
    # A restore gives what was asked for, even if the spec has moved on. The next wake catches up.
    just_restored = row.sleep is not None and row.sleep == row.restored
    adopt = await manager.hooks.groups.before_start(instance)
    if cold:
        cause = "an operator asked for a cold start"
        await upgrade.give_up_memory(manager, instance, cause, as_is=True)
    elif row.boot != instance.wanted_boot and not just_restored:
        await upgrade.take_new_boot(manager, instance)
    elif stale and row.sleep:
        await upgrade.take_new_secrets(manager, instance, stale)
    if adopt:  # This comes last, so that a restart's checkpoint records the old pins.
        await adopt()
    if instance.row.sleep:
        try:
            return await _wake(manager, instance, "restore" if just_restored else "wake")
        except _IncompatibleError as why:
            await upgrade.give_up_memory(manager, instance, str(why))
    return await cold_start(manager, instance, "start")


async def _first_start(manager: InstanceManager, instance: LockedInstance) -> None:
    agent = instance.agent
    boot = agent.config.boot
    async with _audited(manager, instance, "start"):
        manager.require_space("a new instance (`storage.reserve`)", manager.reserve())
        if not instance.stored:
            await instance.store()
        await adopt_pins(manager, instance)
        warm = boot.start == "warm"
        template = await templates.obtain(manager, instance, agent, boot.disk, warm=warm)
        await disks.give_disk(instance, manager.storage.templates / template.id / layout.DISK)
        await loader.load_template(manager, instance, "start", template, boot)


async def _wake(manager: InstanceManager, instance: LockedInstance, reason: Reason) -> None:
    def require_compatible(manifest: Manifest) -> None:
        if why := must_cold_start(manager, instance, manifest):
            raise _IncompatibleError(why)

    async with _audited(manager, instance, "wake"):
        await loader.load_sleep(manager, instance, reason, require_compatible)


@contextlib.asynccontextmanager
async def _audited(
    manager: InstanceManager, instance: Instance, action: str
) -> AsyncIterator[None]:
    async with manager.audit.operation(instance, action) as entry:
        yield
        problem = instance.row.problems.get("wake")
        entry.detail = f"generation {instance.row.generation}: {problem or 'booted and coherent'}"
        entry.outcome = "failed" if problem else "ok"
