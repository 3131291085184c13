"""Restarts an instance from its disk for a new image or secret, and rolls back if that fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract import guest
from fleetspec.contract.host import Boot, Hooks
from fleetspec.contract.manifest import Manifest, Template
from fleetspec.scheduler.lifecycle import (
    checkpoints,
    disks,
    loader,
    network_policy,
    old_supervisors,
    restore,
    states,
    templates,
    verification,
)
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.storage import new_id

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_GRACE_SECONDS = 10
_ANSWER_SECONDS = 180
_OUTCOMES = {
    True: "the agent ended on its stop signal",
    False: f"the agent was killed {_GRACE_SECONDS} s after its stop signal",
    None: "the agent got no stop signal, as its image has no shell to send it",
}


async def take_new_boot(manager: InstanceManager, instance: LockedInstance) -> None:
    """Leave the instance stopped on the spec's boot, or unchanged if that boots no guest at all."""
    then, now = instance.row.boot, instance.wanted_boot
    assert then is not None
    try:
        await fresh_template(manager, instance, instance.agent)
    except OperationError as error:
        if error.code == "failed":
            return await _reject(manager, instance, now, str(error))
        raise
    cause = f"its {_differences(then, now)} changed"
    return await give_up_memory(manager, instance, cause, with_signal=True)


async def take_new_secrets(manager: InstanceManager, instance: LockedInstance, stale: str) -> None:
    """Leave the instance stopped on the boot that it had, which may be one it rolled back to."""
    cause = f"{stale} changed and it has no `after_restore`"
    await _restart(manager, instance, agent_to_start(manager, instance), cause, with_signal=True)


async def give_up_memory(
    manager: InstanceManager,
    instance: LockedInstance,
    cause: str,
    *,
    as_is: bool = False,
    with_signal: bool = False,
) -> None:
    """Leave the instance stopped on the spec's boot, with a checkpoint to roll back to.

    `with_signal` lets the agent end in order first, so its memory must be fit to run.
    """
    row, agent = instance.row, instance.agent

    def on_trial(checkpoint: str) -> states.Changes:
        boot, problems = agent.config.boot, row.problems_without("update")
        changes: states.Changes = {"boot": boot, "rejected": None, "problems": problems}
        if row.boot != boot and not row.trial:
            changes |= {"trial": checkpoint, "trial_notice": row.untold_notice}
        return changes

    await _restart(manager, instance, agent, cause, on_trial, as_is=as_is, with_signal=with_signal)


async def roll_back(manager: InstanceManager, instance: LockedInstance, failure: str) -> None:
    """Undo an upgrade. The new boot has served no request, so no acknowledged change is lost."""
    trial, failed = instance.row.trial, instance.row.boot
    assert trial is not None and failed is not None
    async with manager.audit.operation(instance, "go-back") as entry:
        entry.detail = f"to {trial}: {failure}"
        saved = await verification.read_verified(manager, instance, trial)
        await instance.end_vm()
        # The restart's notice is void, but a loss from before the checkpoint must still be told.
        untold = instance.row.trial_notice
        notice = Notice.now(untold, instance.row.generation + 1) if untold else None
        kept: states.Changes = {"boot": saved.boot, "trial": None, "rejected": failed}
        kept |= (await restore.cut_log(instance, saved))[0]
        await restore.commit(manager, instance, saved, new_id(), **(kept | {"notice": notice}))
    await _reject(manager, instance, failed, failure)


def agent_to_start(manager: InstanceManager, instance: Instance) -> Agent:
    """The current agent, with the instance's earlier boot and size if it rolled back to them."""
    agent, boot = instance.agent, instance.wanted_boot
    if boot == agent.config.boot:
        return agent
    machine = msgspec.json.decode(agent.vm)
    machine["machine-config"] |= {"vcpu_count": boot.vcpus, "mem_size_mib": boot.memory // 2**20}
    assert instance.row.template is not None
    jailer = templates.read(manager.storage.templates / instance.row.template).jailer
    return dataclasses.replace(
        agent,
        config=msgspec.structs.replace(agent.config, boot=boot),
        vm=msgspec.json.encode(machine),
        jailer=jailer if boot.memory > agent.config.boot.memory else agent.jailer,
    )


async def fresh_template(manager: InstanceManager, instance: Instance, agent: Agent) -> Template:
    """Find or bake the template from which the instance can start with its own disk."""
    size = disks.size_for(instance, agent.config.boot.disk)
    return await templates.obtain(manager, instance, agent, size, warm=False)


async def stop_agent(
    manager: InstanceManager, instance: LockedInstance, checkpoint: str | None = None
) -> str:
    """Send the agent its stop signal, end its VM, and describe how the agent ended.

    A sleeper is woken for the signal, and gets no request. A failure does not hold up the restart,
    which the caller commits. `checkpoint` holds the memory, unless the instance is a new fork.
    """
    if instance.vm is None and instance.row.sleep is None:
        return "the agent was not running"

    def require_compatible(manifest: Manifest) -> None:
        if why := verification.incompatibility(manager, manifest):
            raise OperationError("conflict", why)

    try:
        if instance.vm is None:
            await loader.load_sleep(manager, instance, "wake", require_compatible, thaw=False)
        return _OUTCOMES[await _signal(manager, instance, checkpoint)]
    except (OperationError, OSError) as error:
        instance.refuse_if_quarantined()
        return f"the agent was not stopped in order: {describe(error)}"
    finally:
        if not instance.quarantined:
            await instance.end_vm()


async def _signal(
    manager: InstanceManager, instance: LockedInstance, checkpoint: str | None
) -> bool | None:
    vm = instance.vm
    assert vm is not None
    instance.refuse_if_quarantined()
    vm.outdated = True
    await network_policy.apply(manager, instance, vm)
    # An agent that was quiesced writes nothing until `after_restore` has run.
    hooks = Hooks(after_restore=instance.agent.config.hooks.after_restore)
    thaw, stop = guest.Release(hooks=hooks, health=None), guest.Stop(seconds=_GRACE_SECONDS)
    thawed = await vm.link.call(guest.RELEASE, thaw, _ANSWER_SECONDS)
    if checkpoint:  # If the restart is never committed, this is the only record of the loss.
        text = f"memory was lost (stopped for a restart); checkpoint {checkpoint} is from before"
        await instance.commit_or_retry(notice=Notice.now(text, instance.row.generation))
    if thawed.revision:
        in_time: bool | None = (await vm.link.call(guest.STOP, stop, _ANSWER_SECONDS)).in_time
    else:
        in_time = await old_supervisors.stop(instance, vm, _GRACE_SECONDS)
    failpoints.reach("restart.signalled")
    synced = await vm.link.call(guest.FREEZE, guest.Freeze(abruptly=True), _ANSWER_SECONDS)
    instance.log.append(synced.log)  # The exit that it logs is no crash.
    return in_time


async def _restart(
    manager: InstanceManager,
    instance: LockedInstance,
    agent: Agent,
    cause: str,
    changes_for: Callable[[str], states.Changes] = lambda _: {},
    *,
    as_is: bool = False,
    with_signal: bool,
) -> None:
    async with manager.audit.operation(instance, "restart") as entry:
        # The template comes first, so that nothing is given up for an image that cannot boot.
        await fresh_template(manager, instance, agent)
        saved = await checkpoints.create(manager, instance, "restart", salvage=True, as_is=as_is)
        text = f"restarted from its disk because {cause}; checkpoint {saved.id} is from before"
        entry.detail = text
        if with_signal:
            entry.detail += f"; {await stop_agent(manager, instance, saved.id)}"
        notice = Notice.now(text, instance.row.generation + 1)
        await instance.transition("restart", **(changes_for(saved.id) | {"notice": notice}))


async def _reject(
    manager: InstanceManager, instance: LockedInstance, failed: Boot, failure: str
) -> None:
    row = instance.row
    assert row.boot is not None
    text = (
        f"it failed on its new {_differences(row.boot, failed)} and went back ({failure}); "
        "fix the spec, or try again with `fleetspec agent wake --cold`"
    )
    problems = {**row.problems_without("wake"), "update": text}
    await instance.commit(rejected=failed, problems=problems)
    manager.tallies.of(instance.agent).note_start(row.id, failure, lasts=True)
    manager.alert("update failed", row.name, text)


def _differences(then: Boot, now: Boot) -> str:
    return ", ".join(f for f in Boot.__struct_fields__ if getattr(then, f) != getattr(now, f))
