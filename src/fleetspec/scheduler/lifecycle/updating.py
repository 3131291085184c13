"""Starting an instance anew from its disk, as for a new image, and going back if that fails."""

import asyncio
import dataclasses

import msgspec

from fleetspec.contract.host import Boot
from fleetspec.scheduler.lifecycle import (
    checking,
    checkpoints,
    disks,
    garbage,
    journal,
    rewinding,
    stopping,
    templates,
)
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.system.release import Agent


async def take_new_boot(host: Host, instance: Instance) -> None:
    """Leaves it stopped on today's boot, or as it was if that boots no guest at all."""
    then, now = instance.row.boot, host.boot(instance.row)
    assert then is not None
    try:
        await _bake(host, instance)
    except Refused as error:
        if error.code == "failed":
            return await _reject(host, instance, now, str(error))
        raise
    cause = f"its {_differences(then, now)} changed"
    return await give_up_memory(host, instance, cause, with_signal=True)


async def take_new_secrets(host: Host, instance: Instance, stale: str) -> None:
    """Leaves it stopped on the boot that it had, which may be one that it went back to."""
    async with journal.audited(host, instance, "restart") as entry:
        agent = agent_to_start(host, instance)
        size = disks.size_for(instance, agent.config.boot.disk)
        await templates.obtain(host, instance, agent, size, warm=False)
        saved = await checkpoints.create(host, instance, "restart", salvage=True)
        cause = f"{stale} changed and it has no `after_restore`"
        await _commit_stopped(host, instance, entry, cause, saved.id, with_signal=True)


async def give_up_memory(
    host: Host, instance: Instance, cause: str, *, as_is: bool = False, with_signal: bool = False
) -> None:
    """On purpose, with a checkpoint to go back to. It then has the spec's boot, whatever it had.

    `with_signal` lets the agent end in order first, so its memory must be fit to run.
    """
    row, boot = instance.row, host.agent(instance.row).config.boot
    async with journal.audited(host, instance, "restart") as entry:
        await _bake(host, instance)  # first: if the image cannot boot, nothing has been given up
        saved = await checkpoints.create(host, instance, "restart", salvage=True, as_is=as_is)
        await _commit_stopped(
            host,
            instance,
            entry,
            cause,
            saved.id,
            with_signal=with_signal,
            boot=boot,
            trial=row.trial or (saved.id if row.boot != boot else None),
            rejected=None,
            problems={kind: text for kind, text in row.problems.items() if kind != "update"},
        )


async def _commit_stopped(
    host: Host,
    instance: Instance,
    entry: journal.Entry,
    cause: str,
    checkpoint: str,
    *,
    with_signal: bool,
    **changes: object,
) -> None:
    text = f"restarted from its disk because {cause}; checkpoint {checkpoint} is from before"
    entry.detail = f"{text}; {await stopping.stop_agent(host, instance)}" if with_signal else text
    notice = journal.notice(text, instance.row.generation + 1)
    await host.commit(
        instance, state="stopped", sleep=None, sleep_bytes=0, notice=notice, **changes
    )


async def go_back(host: Host, instance: Instance, failure: str) -> None:
    """The new boot has served no request, so nothing that was acknowledged is lost."""
    trial, failed, vault = instance.row.trial, instance.row.boot, host.vault(instance)
    assert trial is not None and failed is not None
    async with journal.audited(host, instance, "go-back") as entry:
        entry.detail = f"to {trial}: {failure}"
        manifest = await asyncio.to_thread(checking.verified, host, instance, vault, trial)
        run, instance.run = instance.run, None
        if run is not None:
            await run.end()
        without_memory = checking.incompatibility(host, manifest)
        if manifest.template is None:
            without_memory = "the checkpoint holds no memory"
        kept = {"boot": manifest.boot, "trial": None, "rejected": failed, "notice": None}
        await rewinding.rewind(host, instance, manifest, without_memory, None, **kept)
        garbage.sweep(host, instance)
    await _reject(host, instance, failed, failure)


async def take_stores_back(host: Host, instance: Instance) -> None:
    """After a recovery they are ahead of the VM. What they hold is kept in a checkpoint first."""
    if target := instance.row.owes_restore:
        async with journal.audited(host, instance, "restore") as entry:
            vault = host.vault(instance)
            manifest = await asyncio.to_thread(checking.verified, host, instance, vault, target)
            undo = await checkpoints.create(
                host, instance, "before-restore", salvage=True, whole=True
            )
            without_memory = None if manifest.template else "the checkpoint holds no memory"
            await rewinding.rewind(host, instance, manifest, without_memory)
            entry.detail = f"to {target}; {undo.id} has what its stores held"
        garbage.sweep(host, instance)


def agent_to_start(host: Host, instance: Instance) -> Agent:
    """Today's agent, with the instance's earlier boot and size if it went back to them."""
    agent, boot = host.agent(instance.row), host.boot(instance.row)
    if boot == agent.config.boot:
        return agent
    machine = msgspec.json.decode(agent.vm)
    machine["machine-config"] |= {"vcpu_count": boot.vcpus, "mem_size_mib": boot.memory // 2**20}
    assert instance.row.template is not None
    jailer = templates.read(host.storage.templates / instance.row.template).jailer
    return dataclasses.replace(
        agent,
        config=msgspec.structs.replace(agent.config, boot=boot),
        vm=msgspec.json.encode(machine),
        jailer=jailer if boot.memory > agent.config.boot.memory else agent.jailer,
    )


async def _bake(host: Host, instance: Instance) -> None:
    agent = host.agent(instance.row)
    size = disks.size_for(instance, agent.config.boot.disk)
    await templates.obtain(host, instance, agent, size, warm=False)


async def _reject(host: Host, instance: Instance, failed: Boot, failure: str) -> None:
    row = instance.row
    assert row.boot is not None
    text = (
        f"it failed on its new {_differences(row.boot, failed)} and went back ({failure}); "
        "mend the spec, or try again with `fleetspec agent wake --cold`"
    )
    others = {kind: said for kind, said in row.problems.items() if kind != "wake"}
    await host.commit(instance, rejected=failed, problems={**others, "update": text})
    host.spawn(host.alerts.send(host.release, "update failed", row.name, text))


def _differences(then: Boot, now: Boot) -> str:
    return ", ".join(f for f in Boot.__struct_fields__ if getattr(then, f) != getattr(now, f))
