"""Bakes templates: a guest boots once for each image and size, and instances start from that."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract import guest, layout
from fleetspec.contract.control import Nothing
from fleetspec.contract.host import Boot, Hooks, HostConfig, Limits, fingerprint
from fleetspec.contract.manifest import Template
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.scheduler.lifecycle import agent_output, running_vm, vm_memory
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.jail import Jail, Launch
from fleetspec.scheduler.vm.vmm import Vm

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)

RECORD = "template.json"
FOREIGN = ".foreign"  # marks a template from another host, which only its own instances use

_BOOT_SECONDS = 180
_WARM_UP_SECONDS = 300
# Each extent makes every clone slower, so small holes are filled.
_SMALLEST_HOLE = 4 * 2**20


async def obtain(
    manager: InstanceManager, instance: Instance, agent: Agent, disk_size: int, *, warm: bool
) -> Template:
    """Find an undamaged template, or bake one in the jail of this instance, which has no VM."""
    host, (key, own_key) = manager.release.host, keys(manager, agent, disk_size, warm=warm)
    objection = why_a_callback_is_needed(agent.config)
    async with manager.template_locks.setdefault(key, asyncio.Lock()):
        for wanted in (key, own_key) if warm and not objection else (key,):
            if found := await asyncio.to_thread(_find, manager, wanted):
                return found
        async with manager.audit.operation(instance, "bake") as entry:
            jail = manager.vmm.jail(instance.row.id)
            with manager.storage.temporary_directory() as directory:
                bake = _Bake(manager, host, instance, agent, jail, directory)
                try:
                    await asyncio.to_thread(bake.prepare, disk_size)
                    shareable = await bake.boot(warm=warm)
                    if objection and not shareable:
                        raise OperationError("conflict", objection)
                    name = entry.detail = f"{key if shareable else own_key}-{new_id()}"
                    return await asyncio.to_thread(bake.publish, name)
                finally:
                    await jail.remove()


def keys(manager: InstanceManager, agent: Agent, disk_size: int, *, warm: bool) -> tuple[str, str]:
    """Return how a template's name begins if agents may share it, and if it is this agent's own.

    A warm template whose agent has no `after_restore` serves that agent's one instance alone.
    """
    artifacts, boot = manager.release.host.artifacts, agent.config.boot
    inputs = [boot.image, disk_size, msgspec.json.decode(agent.vm)]
    inputs += [artifacts.guest, artifacts.firecracker, manager.vmm.platform]
    if warm:
        # Its instances share the memory of a running process, so they must trust each other.
        inputs += [agent.config.tenant, boot, agent.config.persist, agent.config.hooks.quiesce]
        inputs += agent.config.egress  # The agent may hold what it fetched as it started.
        inputs.append(bool(agent.config.hooks.after_restore))
    else:
        inputs.append(_rehearsal(boot))
    key = fingerprint(inputs)
    return key, fingerprint([key, agent.config.name])


def keys_in_use(manager: InstanceManager) -> set[str]:
    """The keys of the templates from which the release's agents start."""
    return {
        key
        for agent in manager.release.agents.values()
        for side in filter(None, (agent, agent.canary))
        for warm in {False, side.config.boot.start == "warm"}
        for key in keys(manager, side, side.config.boot.disk, warm=warm)
    }


def is_own(directory: Path) -> bool:
    return not (directory / FOREIGN).exists()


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
        if not is_own(directory):
            continue
        try:
            os.utime(directory)  # The collector spares what was used lately.
            digests.require(directory / RECORD, (directory / layout.CHECKSUMS).read_text()[:64])
            template = read(directory)
            verify(manager, template)
        except (OperationError, OSError, ValueError) as error:
            # It stays for the sleepers that need it, in case it can be repaired.
            log.warning("not using the template %s: %s", directory.name, error)
        else:
            return template
    return None


@dataclass(frozen=True)
class _Bake:
    """The steps that make one template, in `directory`."""

    manager: InstanceManager
    host: HostConfig
    instance: Instance
    agent: Agent
    jail: Jail
    directory: Path

    def prepare(self, disk_size: int) -> None:
        """Check that each artifact is still what `apply` pushed, and make an empty disk."""
        artifacts, image = self.host.artifacts, self.agent.config.boot.image
        for name in filter(None, (artifacts.firecracker, artifacts.guest, image)):
            artifact = self.manager.storage.artifacts / name
            for line in (artifact / layout.CHECKSUMS).read_text().splitlines():
                try:
                    digests.require(artifact / line[66:], line[:64])
                except OperationError as error:
                    message = f"{error}; remove {artifact} and run `fleetspec apply`"
                    raise OperationError("damaged", message) from None
        with (self.directory / layout.DISK).open("wb") as file:
            file.truncate(disk_size)
        self.manager.vmm.format_disk(self.directory / layout.DISK)

    async def boot(self, *, warm: bool) -> bool:
        """Leave a snapshot in the jail, and return whether several instances may start from it."""
        manager, config, vm = self.manager, self.agent.config, await self._launch()
        try:
            # This also runs the guest's code once, so that every instance finds it loaded.
            await vm.link.call(guest.CLOCK, guest.Clock(now=time.time()), _BOOT_SECONDS)
        except OperationError as error:
            message = f"the guest did not boot: {error}: {self.jail.last_words()}"
            raise OperationError("failed", message) from None
        try:
            with (
                contextlib.closing(manager.vmm.namespace(vm)) as namespace,
                contextlib.closing(manager.vmm.egress(namespace, None)) as egress,
            ):
                # Many agents connect as they start. Tenants share a fresh template, so it may not.
                name = f"the template of {config.tenant}/{config.name}"
                allowed = config.egress if warm else ()
                egress.allow(name, allowed, config.services.values(), self.host.fleet_addresses)
                if not warm:
                    await vm.link.call(guest.REHEARSE, _rehearsal(config.boot), _WARM_UP_SECONDS)
                shareable = not warm or await self._warm_up(vm)
                freeze = guest.Freeze(quiesce=config.hooks.quiesce)
                await vm.link.call(guest.FREEZE, freeze, _WARM_UP_SECONDS)
        except OperationError:
            if vm.process.ended.done():
                agent_output.report_end(manager, self.instance, self.jail)
            raise
        await vm.api.pause()
        version, memory = self.host.firecracker_version, config.boot.memory
        await self.jail.limit_memory(vm_memory.limit_during_snapshot(self.agent.jailer, memory))
        await vm.api.snapshot(diff=vm_memory.may_diff(manager.storage, version, memory))
        vm.process.kill()
        await asyncio.wait([vm.process.ended])
        return shareable

    def publish(self, name: str) -> Template:
        manager, artifacts, boot = self.manager, self.host.artifacts, self.agent.config.boot
        storage, directory = manager.storage, self.directory
        with (
            files.open_regular(self.jail.root / api.NEW_MEMORY) as snapshot,
            open(directory / api.MEMORY, "wb", buffering=0) as memory,
        ):
            files.copy_sparse(snapshot, memory, _SMALLEST_HOLE)
        _give(directory / api.VMSTATE, vm_memory.read_vmstate(self.jail.root))
        own = [api.MEMORY, api.VMSTATE, layout.DISK]
        for file in own:
            os.chown(directory / file, 0, 0)
            (directory / file).chmod(0o444)
            files.sync(directory / file)
        # Until it has its record it is no template, so a crash here leaves it to the collector.
        directory = directory.rename(storage.templates / name)
        firecracker = storage.artifacts / artifacts.firecracker
        needed = {firecracker / layout.FIRECRACKER, firecracker / layout.JAILER}
        needed |= {*(directory / file for file in own), *self._drives(directory).values()}
        hashed = {str(p.relative_to(storage.root)): manager.digests.of(p) for p in sorted(needed)}
        template = Template(
            id=name,
            image=boot.image,
            guest=artifacts.guest,
            firecracker=artifacts.firecracker,
            firecracker_version=self.host.firecracker_version,
            platform=manager.vmm.platform,
            memory=boot.memory,
            jailer=self.agent.jailer,
            limits=Limits(),
            digests=hashed,
        )
        files.replace(directory / RECORD, msgspec.json.encode(template))
        checksum = f"{digests.of_file(directory / RECORD)}  {RECORD}\n"
        files.replace(directory / layout.CHECKSUMS, checksum.encode())
        files.sync(storage.templates)
        return template

    async def _launch(self) -> Vm:
        agent, host, uid = self.agent, self.host, self.instance.row.uid
        await self.jail.make_fresh()
        machine = api.with_limits(agent.vm, Limits())
        machine["machine-config"]["track_dirty_pages"] = True
        _give(self.jail.root / layout.VM_FILE, msgspec.json.encode(machine))
        os.chown(self.directory / layout.DISK, uid, uid)
        root = self.manager.storage.artifacts
        kernel = {n: root / host.artifacts.guest / n for n in (layout.KERNEL, layout.INITRD)}
        launch = Launch(
            firecracker=root / host.artifacts.firecracker,
            config=agent.jailer,
            uid=uid,
            inputs=self._drives(self.directory) | kernel,
            rules=agent.network,
            config_file=layout.VM_FILE,
        )
        return await self.manager.vmm.launch(self.jail, launch, host.firecracker_version, 0)

    async def _warm_up(self, vm: Vm) -> bool:
        """Start the agent, and return whether it has `after_restore`, as a hook or a callback."""
        config = self.agent.config
        prepare = guest.Prepare(boot=config.boot, persist=config.persist, identity=None)
        await vm.link.call(guest.PREPARE, prepare, _WARM_UP_SECONDS)
        start = guest.Release(hooks=Hooks(), health=config.health, fixed_port=config.fixed_port)
        if failure := (await vm.link.call(guest.RELEASE, start, _WARM_UP_SECONDS)).failure:
            why = agent_output.report(self.manager, self.instance, failure)
            raise OperationError("failed", f"the agent did not start for its warm template: {why}")
        if config.hooks.after_restore:
            return True
        return (await vm.link.call(guest.CALLBACKS, Nothing(), _WARM_UP_SECONDS)).after_restore

    def _drives(self, directory: Path) -> dict[str, Path]:
        system, image = self.host.artifacts.guest, self.agent.config.boot.image
        return running_vm.drives(self.manager.storage, system, image, directory / layout.DISK)


def _give(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    path.chmod(0o444)
