"""Gives an agent its stop signal and time to end, before its memory is dropped for a restart."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fleetspec.contract import guest
from fleetspec.contract.host import Hooks
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import loader, network_policy, old_supervisors, verification
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

GRACE_SECONDS = 10

_ANSWER_SECONDS = 180
_OUTCOMES = {
    True: "the agent ended on its stop signal",
    False: f"the agent was killed {GRACE_SECONDS} s after its stop signal",
    None: "the agent got no stop signal, as its image has no shell to send it",
}


async def stop_agent(manager: InstanceManager, instance: LockedInstance) -> str:
    """Leaves no VM, and says how the agent ended. A sleeper is woken for it, and gets no request.

    The caller commits the instance as stopped. A failure here does not hold up the restart.
    """
    if instance.vm is None and instance.row.sleep is None:
        return "the agent was not running"

    def require_compatible(manifest: Manifest) -> None:
        if why := verification.incompatibility(manager, manifest):
            raise OperationError("conflict", why)

    try:
        if instance.vm is None:
            await loader.load_sleep(manager, instance, "wake", require_compatible, thaw=False)
        vm = instance.vm
        assert vm is not None
        vm.outdated = True
        return _OUTCOMES[await _signal(manager, instance, vm)]
    except (OperationError, OSError) as error:
        instance.refuse_if_quarantined()
        return f"the agent was not stopped in order: {describe(error)}"
    finally:
        if not instance.quarantined:
            await instance.end_vm()


async def _signal(manager: InstanceManager, instance: Instance, vm: RunningVm) -> bool | None:
    link = vm.link
    await network_policy.apply(manager, instance, vm)
    # An agent that was quiesced writes nothing until `after_restore` has run.
    hooks = Hooks(after_restore=instance.agent.config.hooks.after_restore)
    released = await link.call(
        guest.RELEASE, guest.Release(hooks=hooks, health=None), _ANSWER_SECONDS
    )
    in_time: bool | None
    if released.revision:
        stop = guest.Stop(seconds=GRACE_SECONDS)
        in_time = (await link.call(guest.STOP, stop, _ANSWER_SECONDS)).in_time
    else:
        in_time = await old_supervisors.stop(instance, vm, GRACE_SECONDS)
    failpoints.reach("restart.signalled")
    synced = await link.call(guest.FREEZE, guest.Freeze(abruptly=True), _ANSWER_SECONDS)
    instance.append_log(synced.log)
    return in_time
