"""Admits a caller to an instance's workspace."""

import contextlib

from fleetspec.contract import risk, workspace
from fleetspec.contract.workspace import Purpose
from fleetspec.scheduler.applications import sandbox_states
from fleetspec.scheduler.lifecycle import displacement
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system.errors import OperationError, harmless
from fleetspec.scheduler.telemetry.audit import Entry


async def admit(
    manager: InstanceManager, instance: Instance, purpose: Purpose, held: contextlib.ExitStack
) -> RunningVm:
    """Return the VM, which stays awake until `held` is closed unless the purpose is passive."""
    if purpose.is_passive:
        return await _await_wake(instance, purpose)
    if purpose.as_sandbox:
        await sandbox_states.enter(manager, instance, purpose.public_port)
    if purpose.is_operator:
        held.enter_context(displacement.inspecting(instance))
    vm = await manager.admit(
        instance, to_inspect=purpose.is_operator, as_use=not purpose.only_looks
    )
    # Only its start counts as use. A review would take its end for another caller's work.
    held.enter_context(manager.count_request(instance, vm.callers, as_use=False))
    if vm.revision is not None and vm.revision < workspace.REVISION:
        raise OperationError.public("conflict", f"the instance {workspace.OLD_GUEST}")
    boot, is_guarded = instance.row.boot, instance.agent.config.risk and not purpose.is_operator
    if is_guarded and not (boot and risk.GATEWAY_VARIABLE in boot.env):
        message = "the instance has not restarted under its risk policy yet; put it to sleep"
        raise OperationError.public("conflict", message)
    if purpose.audited:
        action, detail = purpose.audited
        manager.audit.record(instance.row, action, Entry(harmless(detail, 200)))
    return vm


async def _await_wake(instance: Instance, purpose: Purpose) -> RunningVm:
    while True:
        instance.refuse_if_gone()
        instance.refuse_if_quarantined()
        if purpose.as_sandbox:
            sandbox_states.require(instance)
        vm = instance.vm
        if vm and instance.is_running and vm.has_booted and not vm.draining:
            return vm
        await instance.next_change()
