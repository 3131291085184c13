"""Templates: boot once for each image and size, and start every instance from the result."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract import guest, layout
from fleetspec.contract.control import Nothing
from fleetspec.contract.host import AgentConfig, Boot, Hooks, Limits, fingerprint
from fleetspec.contract.manifest import Template
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.scheduler.lifecycle import agent_output, running_vm
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent, Release
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.jail import Jail, Launch
from fleetspec.scheduler.vm.vmm import Vm

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)

RECORD = "template.json"
FOREIGN = ".foreign"  # marks one from another host, which only the instances that came with it use

_BOOT_SECONDS = 180
_WARM_UP_SECONDS = 300
# Each extent makes every clone slower, so small holes are filled.
_SMALLEST_HOLE = 4 * 2**20


async def obtain(
    manager: InstanceManager, instance: Instance, agent: Agent, disk_size: int, *, warm: bool
) -> Template:
    """Find a sound template, or bake one in the jail of this instance, which is not running."""
    release, boot = manager.release, agent.config.boot
    artifacts = release.host.artifacts
    inputs = [
        boot.image,
        disk_size,
        msgspec.json.decode(agent.vm),
        artifacts.guest,
        artifacts.firecracker,
        manager.vmm.platform,
    ]
    if warm:
        # Its instances share the memory of a running process, so they must trust each other.
        inputs += [agent.config.tenant, boot, agent.config.persist, agent.config.hooks.quiesce]
        inputs += agent.config.egress  # it may hold what it fetched as it started
        inputs.append(bool(agent.config.hooks.after_restore))
    else:
        inputs.append(_rehearsal(boot))
    key = fingerprint(inputs)
    # A warm template whose agent has no `after_restore` serves that agent's one instance alone.
    own_key = fingerprint([key, agent.config.name])
    objection = why_a_callback_is_needed(agent.config)
    async with manager.template_locks.setdefault(key, asyncio.Lock()):
        for wanted in (key, own_key) if warm and not objection else (key,):
            if found := await asyncio.to_thread(_find, manager, wanted):
                return found
        async with manager.audit.operation(instance, "bake") as entry:
            directory = manager.storage.scratch()
            jail = manager.vmm.jail(instance.row.id)
            try:
                await asyncio.to_thread(_prepare, manager, release, agent, directory, disk_size)
                shareable = await _boot(
                    manager, release, jail, instance, agent, directory, warm=warm
                )
                if objection and not shareable:
                    raise OperationError("conflict", objection)
                name = entry.detail = f"{key if shareable else own_key}-{new_id()}"
                return await asyncio.to_thread(
                    _publish, manager, release, jail, agent, directory, name
                )
            finally:
                await jail.remove()
                manager.storage.discard(directory)


def verify(manager: InstanceManager, template: Template, *, afresh: bool = False) -> None:
    def place(name: str) -> Path:
        kind, directory, file = name.split("/")
        if kind == "artifacts":
            return manager.storage.artifact_for(template.id, directory) / file
        return manager.storage.root / name

    expected = {place(name): digest for name, digest in template.digests.items()}
    manager.digests.require_all(expected, afresh=afresh)


def read(directory: Path) -> Template:
    return msgspec.json.decode((directory / RECORD).read_bytes(), type=Template)


def _rehearsal(boot: Boot) -> guest.Rehearse:
    search = {name: value for name, value in boot.env.items() if name == "PATH"}
    return guest.Rehearse(command=boot.command, workdir=boot.workdir, env=search, port=boot.port)


def _find(manager: InstanceManager, key: str) -> Template | None:
    for directory in sorted(manager.storage.templates.glob(f"{key}-*")):
        if (directory / FOREIGN).exists():
            continue
        try:
            os.utime(directory)  # the collector spares what was used lately
            digests.require(directory / RECORD, (directory / layout.CHECKSUMS).read_text()[:64])
            template = read(directory)
            verify(manager, template)
        except (OperationError, OSError, ValueError) as error:
            # It stays for the sleepers that need it, in case it can be mended.
            log.warning("not using the template %s: %s", directory.name, error)
        else:
            return template
    return None


def _prepare(
    manager: InstanceManager, release: Release, agent: Agent, directory: Path, disk_size: int
) -> None:
    """Check that each artifact is still what `apply` pushed, and make an empty disk."""
    artifacts = release.host.artifacts
    for name in filter(None, (artifacts.firecracker, artifacts.guest, agent.config.boot.image)):
        artifact = manager.storage.artifacts / name
        for line in (artifact / layout.CHECKSUMS).read_text().splitlines():
            try:
                digests.require(artifact / line[66:], line[:64])
            except OperationError as error:
                message = f"{error}; remove {artifact} and run `fleetspec apply`"
                raise OperationError("damaged", message) from None
    disk = directory / layout.DISK
    with disk.open("wb") as file:
        file.truncate(disk_size)
    manager.vmm.format_disk(disk)


async def _boot(
    manager: InstanceManager,
    release: Release,
    jail: Jail,
    instance: Instance,
    agent: Agent,
    directory: Path,
    *,
    warm: bool,
) -> bool:
    """Leaves a snapshot in the jail. Says whether several instances may start from it."""
    config, storage, version = agent.config, manager.storage, release.host.firecracker_version
    artifacts, uid = release.host.artifacts, instance.row.uid
    await jail.make_fresh()
    machine = api.with_limits(agent.vm, Limits())
    machine["machine-config"]["track_dirty_pages"] = True
    _give(jail.root / layout.VM_FILE, msgspec.json.encode(machine))
    os.chown(directory / layout.DISK, uid, uid)
    inputs = running_vm.drives(storage, artifacts.guest, config.boot.image, directory / layout.DISK)
    inputs |= {
        name: storage.artifacts / artifacts.guest / name for name in (layout.KERNEL, layout.INITRD)
    }
    launch = Launch(
        firecracker=storage.artifacts / artifacts.firecracker,
        config=agent.jailer,
        uid=uid,
        inputs=inputs,
        rules=agent.network,
        arguments=("--config-file", layout.VM_FILE),
    )
    vm = await manager.vmm.launch(jail, launch, version, generation=0)
    try:
        # Also runs this code once, so that every instance finds it loaded.
        await vm.link.call(guest.CLOCK, guest.Clock(now=time.time()), _BOOT_SECONDS)
    except OperationError as error:
        raise OperationError(
            "failed", f"the guest did not boot: {error}: {jail.last_words()}"
        ) from None
    try:
        with _egress(manager, vm, release, config, warm=warm):
            if warm:
                shareable = await _warm_up(manager, instance, vm, config)
            else:
                shareable = True
                await vm.link.call(guest.REHEARSE, _rehearsal(config.boot), _WARM_UP_SECONDS)
            freeze = guest.Freeze(quiesce=config.hooks.quiesce)
            await vm.link.call(guest.FREEZE, freeze, _WARM_UP_SECONDS)
    except OperationError:
        if vm.process.ended.done():
            agent_output.report_end(manager, instance, jail)
        raise
    await vm.api.pause()
    await vm.api.snapshot(diff=running_vm.may_diff(storage, version, config.boot.memory))
    vm.process.kill()
    await asyncio.wait([vm.process.ended])
    return shareable


async def _warm_up(
    manager: InstanceManager, instance: Instance, vm: Vm, config: AgentConfig
) -> bool:
    """Start the agent. Says whether it has `after_restore`, as a hook or as a callback."""
    prepare = guest.Prepare(boot=config.boot, persist=config.persist, identity=None)
    await vm.link.call(guest.PREPARE, prepare, _WARM_UP_SECONDS)
    start = guest.Release(hooks=Hooks(), health=config.health)
    if failure := (await vm.link.call(guest.RELEASE, start, _WARM_UP_SECONDS)).failure:
        cause = agent_output.report(manager, instance, failure)
        raise OperationError("failed", f"the agent did not start for its warm template: {cause}")
    if config.hooks.after_restore:
        return True
    return (await vm.link.call(guest.CALLBACKS, Nothing(), _WARM_UP_SECONDS)).after_restore


@contextlib.contextmanager
def _egress(
    manager: InstanceManager, vm: Vm, release: Release, config: AgentConfig, *, warm: bool
) -> Iterator[None]:
    """Many agents connect as they start. Tenants share a fresh template, so it gets none."""
    with (
        contextlib.closing(manager.vmm.namespace(vm)) as namespace,
        contextlib.closing(manager.vmm.egress(namespace, None)) as egress,
    ):
        name = f"the template of {config.tenant}/{config.name}"
        destinations = config.egress if warm else ()
        egress.allow(name, destinations, config.services.values(), release.host.fleet_addresses)
        yield


def _publish(
    manager: InstanceManager, release: Release, jail: Jail, agent: Agent, directory: Path, name: str
) -> Template:
    storage, artifacts, boot = manager.storage, release.host.artifacts, agent.config.boot
    with (
        files.open_regular(jail.root / api.NEW_MEMORY) as snapshot,
        open(directory / api.MEMORY, "wb", buffering=0) as memory,
    ):
        files.copy_sparse(snapshot, memory, _SMALLEST_HOLE)
    _give(directory / api.VMSTATE, running_vm.read_vmstate(jail.root))
    own = [api.MEMORY, api.VMSTATE, layout.DISK]
    for file in own:
        os.chown(directory / file, 0, 0)
        (directory / file).chmod(0o444)
        files.sync(directory / file)
    # Without its record it is no template yet, and is collected if we die here.
    directory = directory.rename(storage.templates / name)
    firecracker = storage.artifacts / artifacts.firecracker
    needed = {
        *(directory / file for file in own),
        *running_vm.drives(storage, artifacts.guest, boot.image, directory / layout.DISK).values(),
        firecracker / layout.FIRECRACKER,
        firecracker / layout.JAILER,
    }
    template = Template(
        id=name,
        image=boot.image,
        guest=artifacts.guest,
        firecracker=artifacts.firecracker,
        firecracker_version=release.host.firecracker_version,
        platform=manager.vmm.platform,
        memory=boot.memory,
        jailer=agent.jailer,
        limits=Limits(),
        digests={str(p.relative_to(storage.root)): manager.digests.of(p) for p in sorted(needed)},
    )
    files.replace(directory / RECORD, msgspec.json.encode(template))
    checksum = f"{digests.of_file(directory / RECORD)}  {RECORD}\n"
    files.replace(directory / layout.CHECKSUMS, checksum.encode())
    files.sync(storage.templates)
    return template


def _give(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    path.chmod(0o444)
