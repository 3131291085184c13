"""One Firecracker process in its jail, cgroup and namespaces."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fleetspec.contract import layout
from fleetspec.contract.host import JailerConfig
from fleetspec.scheduler import network
from fleetspec.scheduler.system import files, namespaces
from fleetspec.scheduler.system.errors import OperationError, harmless
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.system.tasks import uninterrupted
from fleetspec.scheduler.vm import timer_thread
from fleetspec.scheduler.vm.console import Console
from fleetspec.scheduler.vm.guest_memory import GuestMemory

# A tmpfs in each jail, for small diffs. It counts against the VM's memory limit.
RAM = "ram"
RAM_BYTES = 64 * 2**20

_CGROUPS = Path("/sys/fs/cgroup", layout.VMS_CGROUP)
_CONSOLE = "console"
_JAILER_SECONDS = 120
_DYING_SECONDS = 120
# With a larger ratio, a herd of wakes would starve the VMs that are awake.
_USUAL_WEIGHT, _FAVOURED_WEIGHT = b"100", b"1000"
_ENDINGS = {
    b"deadlocked on memory": "its guest ran out of memory",
    b"the supervisor ended": "its guest's supervisor ended",
    b"Kernel panic": "its guest's kernel panicked",
}


@dataclass(frozen=True)
class Launch:
    firecracker: Path  # the artifact
    config: JailerConfig
    uid: int
    inputs: dict[str, Path]  # by their name in the jail
    rules: bytes  # for nftables, in a new network namespace
    namespace: network.Namespace | None = None  # an existing one to join instead
    config_file: str | None = None  # With one, Firecracker boots a guest at once.
    may_change_uid: bool = False  # It may take the spare jail, and then has that one's uid.


class CpuTime(NamedTuple):
    """The seconds for which a VM has run, and for which it has had work and no CPU."""

    used: float
    starved: float


class Process:
    """A VM's process. It is tracked by a pidfd, because it outlives the scheduler."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.ram = Path(f"/proc/{pid}/root/{RAM}")
        self.memory = GuestMemory(pid)
        self._descriptor = os.pidfd_open(pid)
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(self._descriptor, self._note_end)

    def kill(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._descriptor, signal.SIGKILL)

    def private_bytes(self) -> int:
        """Return how much memory the VM has written to, and has not given back."""
        status = Path(f"/proc/{self.pid}/status").read_bytes()
        return sum(int(kib) * 1024 for kib in re.findall(rb"(?:RssAnon|VmSwap):\s+(\d+)", status))

    def written_bytes(self) -> int:
        counters = Path(f"/proc/{self.pid}/io").read_text()
        return sum(map(int, re.findall(r"(?m)^write_bytes: (\d+)", counters)))

    def _note_end(self) -> None:
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)
        self.ended.set_result(None)


class Jail:
    def __init__(self, storage: Storage, instance_id: str) -> None:
        self._storage = storage
        self._id = instance_id
        self._cgroup = _CGROUPS / instance_id
        self._console = Console()
        # Working files go in `directory`, where the VM cannot reach them.
        self.directory = storage.jails / instance_id
        self.root = self.directory / "root"
        self.api_socket = self.root / layout.API_SOCKET
        self.supervisor_socket = self.root / f"{layout.VSOCK}_{layout.SUPERVISOR_PORT}"
        self.gateway_socket = self.root / f"{layout.VSOCK}_{layout.GATEWAY_PORT}"

    @staticmethod
    def existing(storage: Storage) -> set[str]:
        cgroups = {path.name for path in _CGROUPS.glob("?" * layout.INSTANCE_ID_LENGTH)}
        return {*os.listdir(storage.jails), *(n for n in cgroups if (_CGROUPS / n).is_dir())}

    @property
    def uid(self) -> int:
        """The uid of its Firecracker, which the jailer has made the owner of the jail's root."""
        return self.root.stat().st_uid

    async def make_fresh(self) -> None:
        """Kill the instance's earlier VM, if it has one, and make an empty jail."""
        await self.remove()
        self.root.mkdir(parents=True)

    async def launch(self, launch: Launch) -> Process:
        if not (_CGROUPS / "holder").exists():
            message = f"{layout.VMS_UNIT} is not running; run `fleetspec apply`"
            raise OperationError("unavailable", message)
        os.mkfifo(self.directory / _CONSOLE)
        self._console.open(self.directory / _CONSOLE)
        pid = await namespaces.in_own_thread(lambda: self._run_jailer(launch))
        try:
            return Process(pid)
        except ProcessLookupError:
            message = f"Firecracker ended at once: {self.last_words()}"
            raise OperationError("failed", message) from None

    async def take_over(self, spare: "Jail", process: Process, launch: Launch) -> None:
        """Move another jail's idle Firecracker into this one, and give it the launch's inputs."""
        for own in self.root.iterdir():
            own.rename(spare.root / own.name)
        spare.root.replace(self.root)
        (spare.directory / _CONSOLE).rename(self.directory / _CONSOLE)
        self._console, spare._console = spare._console, self._console

        def equip() -> None:
            self._cgroup.mkdir()
            for name, value in launch.config.cgroups.items():
                (self._cgroup / name).write_text(value)
            self.shelter(process.pid)
            namespaces.bind_into(process.pid, launch.inputs)

        await uninterrupted(namespaces.in_own_thread(equip))

    def adopt(self) -> Process | None:
        with contextlib.suppress(OSError, ValueError):
            if (pid := self._recorded_pid()) in self._pids():
                self._console.open(self.directory / _CONSOLE)
                return Process(pid)
        return None

    @contextlib.contextmanager
    def favoured(self) -> Iterator[None]:
        """Give this VM more of the CPU, so that a crowded host still wakes it in time."""
        self._weigh(_FAVOURED_WEIGHT)
        try:
            yield
        finally:
            self._weigh(_USUAL_WEIGHT)

    def cpu_time(self) -> CpuTime:
        used = self._count("cpu.stat", "usage_usec ")
        starved = self._count("cpu.pressure", "total=")  # of its last line, `full`
        return CpuTime(used / 10**6, starved / 10**6)

    def _count(self, file: str, label: str) -> int:
        """Return the last number with this label, or 0 if the VM has ended or none is kept."""
        try:
            return int((self._cgroup / file).read_text().rpartition(label)[2].split()[0])
        except OSError:
            return 0

    def _weigh(self, weight: bytes) -> None:
        with contextlib.suppress(OSError):  # it has ended
            (self._cgroup / "cpu.weight").write_bytes(weight)

    def shelter(self, pid: int) -> None:
        """Move a process into the VM's cgroup, so that it ends with the VM and not with us."""
        (self._cgroup / "cgroup.procs").write_text(str(pid))

    def creating_vm(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Enclose the one request in which Firecracker creates its VM."""
        return timer_thread.adopted_by(self._cgroup)

    async def limit_memory(self, limit: int) -> None:
        # Lowering the limit returns only once the kernel has reclaimed the difference.
        with contextlib.suppress(OSError):  # it has ended
            await asyncio.to_thread((self._cgroup / "memory.max").write_text, str(limit))

    def last_words(self, length: int = 600) -> str:
        """Return the end of what Firecracker and the guest's console printed.

        Once an agent has run in the VM, this may hold its output, and belongs in its log alone.
        """
        text = " ".join(self._console.tail().decode(errors="replace").split())
        return harmless(text[-length:], length) or "it printed nothing"

    def why_ended(self) -> str:
        """Return a cause that repeats nothing from the console."""
        events = self._memory_events()
        if events.get("oom_kill") and events.get("oom"):
            return "the host's kernel killed it at its cgroup's memory limit"
        if events.get("oom_kill"):
            return "the host's kernel killed it, because the host ran out of memory"
        said = self._console.tail()
        found = (cause for sign, cause in _ENDINGS.items() if sign in said)
        return next(found, "Firecracker exited or was killed")

    async def remove(self) -> None:
        await self._empty_cgroup()
        self._console.close()
        self._storage.discard(self.directory)

    def _memory_events(self) -> dict[str, int]:
        try:
            lines = (self._cgroup / "memory.events").read_text().splitlines()
        except OSError:
            return {}
        return {name: int(count) for name, count in map(str.split, lines)}

    def _run_jailer(self, launch: Launch) -> int:
        if launch.namespace:
            launch.namespace.join(launch.uid)
        else:
            network.build(launch.uid, launch.rules)
        # Mounted, not linked: a link would change the stamps that vouch for these files.
        # The mounts are in a namespace of their own, and go with the VM.
        namespaces.unshare(namespaces.MOUNTS)
        for name, source in launch.inputs.items():
            namespaces.bind(source, self.root / name)
        namespaces.mount_tmpfs(self.root / RAM, RAM_BYTES, launch.uid)
        try:
            done = subprocess.run(
                jailer_command(launch, self._id, self._storage.jail_base),
                stdin=subprocess.DEVNULL,
                stdout=self._console.descriptor,
                stderr=self._console.descriptor,
                env={},
                umask=0o022,
                start_new_session=True,
                timeout=_JAILER_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise OperationError("failed", f"the jailer hung for {_JAILER_SECONDS} s") from None
        if done.returncode:
            raise OperationError("failed", f"the jailer failed: {self.last_words()}")
        return self._recorded_pid()

    def _recorded_pid(self) -> int:
        with files.open_regular(self.root / f"{layout.FIRECRACKER}.pid") as file:
            return int(file.read(32))

    def _pids(self) -> list[int]:
        try:
            return [int(pid) for pid in (self._cgroup / "cgroup.procs").read_bytes().split()]
        except FileNotFoundError:
            return []

    async def _empty_cgroup(self) -> None:
        deadline = time.monotonic() + _DYING_SECONDS
        while True:
            try:
                self._cgroup.rmdir()  # refused while any process is left in it
                return
            except FileNotFoundError:
                return
            except OSError:
                if time.monotonic() > deadline:
                    text = f"its earlier VM does not die; look at the processes in {self._cgroup}"
                    raise OperationError("unavailable", text) from None
                (self._cgroup / "cgroup.kill").write_bytes(b"1")
                await asyncio.sleep(0.02)


def jailer_command(launch: Launch, instance_id: str, base: Path) -> list[str]:
    config = launch.config
    options = [
        ("--id", instance_id),
        ("--exec-file", str(launch.firecracker / layout.FIRECRACKER)),
        ("--uid", str(launch.uid)),
        ("--gid", str(launch.uid)),
        ("--chroot-base-dir", str(base)),
        ("--cgroup-version", "2"),
        ("--parent-cgroup", config.parent_cgroup),
        *(("--cgroup", f"{name}={value}") for name, value in config.cgroups.items()),
        *(("--resource-limit", f"{name}={n}") for name, n in config.resource_limits.items()),
        ("--new-pid-ns", "--"),
        ("--api-sock", layout.API_SOCKET),
        ("--level", "Warn"),
        ("--config-file", launch.config_file) if launch.config_file else (),
    ]
    words = [word for option in options for word in option]
    return [str(launch.firecracker / layout.JAILER), *words]
