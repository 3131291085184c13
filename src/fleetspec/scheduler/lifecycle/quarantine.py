"""Stopping a suspect instance where it stands, and keeping all of it as evidence."""

import contextlib
import time

from fleetspec.scheduler.lifecycle import checkpoints, journal, sleeping
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused


async def begin(host: Host, instance: Instance) -> None:
    """Takes the lock itself, once the VM has stopped: a guest can keep that lock held for long."""
    if not instance.stored and not instance.claim:
        raise Refused("conflict", f"{instance.row.name} has never run, so there is nothing to stop")
    instance.halted = True
    try:
        await _halt(instance)
        async with instance.changing(), journal.audited(host, instance, "quarantine") as entry:
            await _halt(instance)
            await host.note(instance, quarantined=True)
            entry.detail = await _keep_evidence(host, instance)
    finally:
        instance.halted = False


async def end(host: Host, instance: Instance) -> None:
    if instance.row.quarantined:
        async with journal.audited(host, instance, "release"):
            if instance.run:
                await sleeping.sleep(host, instance, instance.run, "quarantine")
            await host.commit(instance, quarantined=False)
            await host.set_problem(instance, "wake", None)


async def _halt(instance: Instance) -> None:
    if run := instance.run:
        run.egress.close()
        run.vm.link.close()
        with contextlib.suppress(Refused):  # it has ended meanwhile
            await run.vm.api.pause()


async def _keep_evidence(host: Host, instance: Instance) -> str:
    if instance.row.state == "new":
        return "it never came up"
    name = time.strftime("quarantine-%Y%m%d-%H%M%S", time.gmtime())
    try:
        if instance.run:
            await sleeping.sleep(host, instance, instance.run, "quarantine")
        await checkpoints.create(host, instance, "quarantine", name, salvage=True)
    except Refused as error:
        message = f"{instance.row.name} is stopped, but has no checkpoint: {error}; then try again"
        raise Refused(error.code, message) from None
    return f"kept as {name}"
