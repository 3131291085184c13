"""Gives an agent its stop signal and time to end, before its memory is dropped for a restart."""

import asyncio
from pathlib import Path

from fleetspec.contract import guest
from fleetspec.contract.host import Hooks
from fleetspec.scheduler.lifecycle import checking, confining, loading, old_supervisors
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.refusal import Refused, describe

GRACE_SECONDS = 10

_ANSWER_SECONDS = 180
_OUTCOMES = {
    True: "the agent ended on its stop signal",
    False: f"the agent was killed {GRACE_SECONDS} s after its stop signal",
    None: "the agent got no stop signal, as its image has no shell to send it",
}


async def stop_agent(host: Host, instance: Instance) -> str:
    """Leaves no VM, and says how the agent ended. A sleeper is woken for it, and gets no request.

    The caller commits the instance as stopped. A failure here does not hold up the restart.
    """
    if instance.run is None and instance.row.sleep is None:
        return "the agent was not running"
    try:
        run = instance.run or await _resume(host, instance)
        run.outdated = True
        return _OUTCOMES[await _signal(host, instance, run)]
    except (Refused, OSError) as error:
        instance.refuse_if_quarantined()
        return f"the agent was not stopped in order: {describe(error)}"
    finally:
        if instance.run is not None and not instance.quarantined:
            ended, instance.run = instance.run, None
            await ended.end()


async def _resume(host: Host, instance: Instance) -> Run:
    vault, snapshot = host.vault(instance), instance.row.sleep
    assert snapshot is not None

    def provide(directory: Path) -> loading.Source:
        manifest = checking.verified(host, instance, vault, snapshot)
        if why := checking.incompatibility(host, manifest):
            raise Refused("conflict", why)
        return loading.from_snapshot(host, vault, manifest, directory)

    await loading.load(
        host, instance, "wake", lambda at: asyncio.to_thread(provide, at), settle=False
    )
    assert instance.run is not None
    return instance.run


async def _signal(host: Host, instance: Instance, run: Run) -> bool | None:
    link = run.vm.link
    await confining.open_up(host, instance, run)
    # An agent that was quiesced writes nothing until `after_restore` has run.
    hooks = Hooks(after_restore=host.agent(instance.row).config.hooks.after_restore)
    released = await link.call(
        guest.RELEASE, guest.Release(hooks=hooks, health=None), _ANSWER_SECONDS
    )
    in_time: bool | None
    if released.revision:
        stop = guest.Stop(seconds=GRACE_SECONDS)
        in_time = (await link.call(guest.STOP, stop, _ANSWER_SECONDS)).in_time
    else:
        in_time = await old_supervisors.stop(instance, run, GRACE_SECONDS)
    failpoints.reach("restart.signalled")
    synced = await link.call(guest.FREEZE, guest.Freeze(abruptly=True), _ANSWER_SECONDS)
    instance.append_log(synced.log)
    return in_time
