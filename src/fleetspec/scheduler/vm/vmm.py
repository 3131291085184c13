"""The lifecycle's interface to virtual machines, and its implementation with Firecracker."""

import asyncio
import subprocess
import time
from pathlib import Path
from typing import Protocol

from fleetspec.contract.host import JailerConfig
from fleetspec.contract.manifest import Platform
from fleetspec.scheduler import network
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm import api, platform
from fleetspec.scheduler.vm.jail import Jail, Launch, Process
from fleetspec.scheduler.vm.link import SupervisorLink
from fleetspec.scheduler.vm.spare import Spare

_API_SECONDS = 60
# Features are named in full, because the guest's kernel must know them, not the host's.
_EXT4_FEATURES = (
    "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,"
    "sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)


class Vm:
    """A Firecracker process, with its API and its link to the guest's supervisor."""

    def __init__(self, jail: Jail, process: Process, version: str, link: SupervisorLink) -> None:
        self.jail = jail
        self.process = process
        self.uid = jail.uid
        self.api = api.Api(jail.api_socket, version)
        self.link = link
        link.why_ended = jail.why_ended
        process.ended.add_done_callback(lambda _: link.close())

    async def end(self) -> None:
        self.process.kill()
        await asyncio.wait([self.process.ended], timeout=30)
        await self.jail.remove()


class Vmm(Protocol):
    """All that the lifecycle asks of the machine. The simulator in tests/sim has a fake."""

    @property
    def platform(self) -> Platform: ...

    def jail(self, instance_id: str) -> Jail: ...

    def jails(self) -> set[str]:
        """The ids of the instances that have a jail, with or without a VM in it."""

    async def launch(self, jail: Jail, launch: Launch, version: str, generation: int) -> Vm: ...

    def adopt(self, jail: Jail, version: str, generation: int) -> Vm | None:
        """Take over the VM that an earlier scheduler left in the jail, if it is still alive."""

    def namespace(self, vm: Vm) -> network.Namespace: ...

    def egress(self, namespace: network.Namespace, ticket: Path | None) -> network.Egress: ...

    async def prepare(self, firecracker: Path, config: JailerConfig, rules: bytes) -> None:
        """Make a spare jail and a spare network namespace, for the next launches to take."""

    async def close(self) -> None:
        """End the spare jail before the scheduler exits. VMs go on running."""

    def format_disk(self, disk: Path) -> None:
        """Make an empty file system on the disk. It blocks."""

    def memory(self) -> tuple[int, int]:
        """The host's available memory and its total memory, in bytes."""


class Firecracker:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._spare = Spare(storage)
        self._platform = platform.current()

    @property
    def platform(self) -> Platform:
        if not self._platform.features:  # At a boot, KVM's module may load after the scheduler.
            self._platform = platform.current()
        return self._platform

    def jail(self, instance_id: str) -> Jail:
        return Jail(self._storage, instance_id)

    def jails(self) -> set[str]:
        return Jail.existing(self._storage)

    async def launch(self, jail: Jail, launch: Launch, version: str, generation: int) -> Vm:
        if not launch.config_file:
            return await self._start(jail, launch, version, generation)
        async with jail.creating_vm():
            vm = await self._start(jail, launch, version, generation)
            try:
                async with asyncio.timeout(_API_SECONDS):
                    await vm.api.is_paused()  # It answers once it has created the VM.
            except (OperationError, TimeoutError):
                raise _not_started(jail) from None
        return vm

    async def _start(self, jail: Jail, launch: Launch, version: str, generation: int) -> Vm:
        process = await self._spare.move_into(jail, launch) or await jail.launch(launch)
        try:
            link = SupervisorLink(jail.supervisor_socket, jail.uid, generation)
        except OSError:
            process.kill()
            raise
        vm = Vm(jail, process, version, link)
        deadline = time.monotonic() + _API_SECONDS
        with jail.favoured():
            while not vm.api.is_listening():
                if process.ended.done() or time.monotonic() > deadline:
                    raise _not_started(jail)
                await asyncio.sleep(0.003)
        return vm

    def adopt(self, jail: Jail, version: str, generation: int) -> Vm | None:
        if process := jail.adopt():
            link = SupervisorLink(jail.supervisor_socket, jail.uid, generation)
            return Vm(jail, process, version, link)
        return None

    def namespace(self, vm: Vm) -> network.Namespace:
        return network.Namespace.of_process(vm.process.pid)

    def egress(self, namespace: network.Namespace, ticket: Path | None) -> network.Egress:
        return network.Egress(namespace, ticket)

    async def prepare(self, firecracker: Path, config: JailerConfig, rules: bytes) -> None:
        await self._spare.prepare(firecracker, config, rules)
        await network.prepare_spare(rules)

    async def close(self) -> None:
        await self._spare.close()

    def format_disk(self, disk: Path) -> None:
        lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
        options = ["-q", "-b", "4096", "-I", "256", "-m", "0", "-O", _EXT4_FEATURES, "-E", lazily]
        done = subprocess.run(["mke2fs", *options, disk], capture_output=True, text=True)
        if done.returncode:
            raise OperationError("failed", f"mke2fs failed: {done.stderr.strip()}")

    def memory(self) -> tuple[int, int]:
        lines = Path("/proc/meminfo").read_bytes().split(b"\n", 3)[:3]
        sizes = {name: int(kib) * 1024 for name, kib, _ in map(bytes.split, lines)}
        return sizes[b"MemAvailable:"], sizes[b"MemTotal:"]


def _not_started(jail: Jail) -> OperationError:
    return OperationError("failed", f"Firecracker did not start: {jail.last_words()}")
