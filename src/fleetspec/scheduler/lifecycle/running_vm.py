"""An instance's running VM: its phase, and the record of which pages differ from its template."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.host import JailerConfig, Limits
from fleetspec.contract.manifest import Template
from fleetspec.contract.record import Record
from fleetspec.policy import compatibility
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.snapshots import memory
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.jail import RAM, RAM_BYTES
from fleetspec.scheduler.vm.vmm import Vm, Vmm

_PAGES_FILE = "pages.json"
_TICKET_FILE = "connections.json"

Phase = Literal[
    "booting",  # The guest has not answered under this generation. It is reported as `waking`.
    "booted",  # The guest answers, and the agent's hooks are pending or have failed.
    "ready",  # The hooks have passed. Only this phase admits applications' requests.
    "paused",  # A quarantine has stopped the VM, and has not saved it yet.
]


class Pages(Record, frozen=True, kw_only=True):
    """Kept beside the jail, so that the next scheduler can go on where this one stopped."""

    format: int = 1
    template: Template
    loaded: str
    inherited: list[Extent] = msgspec.field(default_factory=list)
    changed: str | None = None
    dirty: list[Extent] = msgspec.field(default_factory=list)
    # False from just before a snapshot until its pages are safe. Firecracker forgets what was
    # dirty at each one, so after an interruption only a full snapshot is right.
    complete: bool = True


def drives(
    storage: Storage, guest: str, image: str, disk: Path, template: str = ""
) -> dict[str, Path]:
    system = storage.artifact_for(template, guest) / layout.SYSTEM_DRIVE
    agent = storage.artifact_for(template, image) / layout.IMAGE_DRIVE if image else system
    return {layout.SYSTEM_DRIVE: system, layout.IMAGE_DRIVE: agent, layout.DISK: disk}


class RunningVm:
    def __init__(
        self, vmm: Vmm, vm: Vm, pages: Pages, held: Callers | None = None, *, adopted: bool = False
    ) -> None:
        """`held` are the requests that waited through its sleep, in whose namespace it starts."""
        self.jail, self.process, self.api, self.link = vm.jail, vm.process, vm.api, vm.link
        self.pages = pages
        self.callers = held or Callers(vmm.namespace(vm))
        self.ticket = vm.jail.directory / _TICKET_FILE
        self.egress = vmm.egress(self.callers.namespace, self.ticket if adopted else None)
        self.phase: Phase = "booting"
        # It is paused for a snapshot, which an earlier scheduler may have begun.
        self.in_snapshot = not pages.complete
        self.killed_because: str | None = None
        self.draining = False  # Requests wait, because it is being saved.
        self.outdated = False  # Requests wait, because it is about to restart.
        self.is_prepared = False  # Its guest is known to have its disk and its identity.
        self.has_egress = False  # It has been given its egress, and follows each reload.
        self.called_gateway = False
        self.given: tuple[str, dict[str, bytes]] | None = None  # the name and secrets it has
        self.revision: int | None = None  # of its supervisor, once that has thawed the agent
        self.stale: str | None = None  # the secrets that its process must restart for
        self.on_stale: Callable[[], None] = lambda: None
        self.port: int | None = None  # where its supervisor found the agent, if it says
        self.next_alerts: dict[str, float] = {}  # when each event may be sent again
        self.last_busy = time.monotonic()
        self.cpu_sample: tuple[float, float] | None = None  # when, and seconds used by then
        self.began_waiting: asyncio.Future[None] = asyncio.Future()  # for the idle monitor
        self.guest_time: float | None = None
        self.memory_stamp: str | None = None  # of a memory file that no other VM maps
        self._vm = vm
        vm.process.ended.add_done_callback(lambda _: self._hang_up())

    @classmethod
    def adopt(cls, vmm: Vmm, row: InstanceRow) -> Self | None:
        jail = vmm.jail(row.id)
        pages = msgspec.json.decode((jail.directory / _PAGES_FILE).read_bytes(), type=Pages)
        vm = vmm.adopt(jail, row.uid, pages.template.firecracker_version, row.generation)
        adopted = cls(vmm, vm, pages, adopted=True) if vm else None
        if adopted and row.quarantined:
            adopted.enter("paused")
        return adopted

    @property
    def has_booted(self) -> bool:
        return self.phase in ("booted", "ready")

    @property
    def is_ready(self) -> bool:
        return self.phase == "ready"

    def enter(self, phase: Phase) -> None:
        if self.phase != "paused":  # Only a sleep ends a quarantine's pause.
            self.phase = phase

    def require_handshake(self) -> None:
        """Admit no request until the hooks have passed again. An outdated VM restarts instead."""
        if self.is_ready and not self.outdated:
            self.enter("booted")

    def record_pages(self, **changes: object) -> None:
        pages = msgspec.structs.replace(self.pages, **changes)
        path = self.jail.directory / _PAGES_FILE
        files.replace(path, msgspec.json.encode(pages), durable=False)
        self.pages = pages

    def record_template(self, **changes: object) -> None:
        """Note how its devices or its guest now differ from the template, for its next snapshot."""
        self.record_pages(template=msgspec.structs.replace(self.pages.template, **changes))

    async def limit(self, limits: Limits) -> None:
        if limits != self.pages.template.limits:
            self.record_template(limits=None)
            await self.api.limit(limits)
            self.record_template(limits=limits)

    async def snapshot(self, storage: Storage) -> tuple[memory.Layers, bytes]:
        """Return its memory and its device state. The VM must be paused."""
        pages, jail, process = self.pages, self.jail, self.process
        template = pages.template
        diff = pages.complete and may_diff(storage, template.firecracker_version, template.memory)
        ram = process.ram
        earlier = Path(pages.changed) if pages.changed else None
        # On a disk, a diff's scattered pages take longer to write and sync than all else here.
        small = process.private_bytes() < RAM_BYTES // 3 and (not earlier or earlier.parent == ram)
        in_ram = diff and small and _tmpfs_holes_are_exact()
        written, kept = (ram, ram) if in_ram else (jail.root, jail.directory)
        new, changed = written / api.NEW_MEMORY, kept / "changed"
        self.record_pages(complete=False)
        try:
            # Firecracker would merge into a file left by an interrupted attempt.
            new.unlink(missing_ok=True)
            if not in_ram:
                await jail.limit_memory(limit_during_snapshot(template.jailer, template.memory))
            await self.api.snapshot(RAM if in_ram else ".", diff=diff)
            dirty = await asyncio.to_thread(
                memory.absorb, new, changed, earlier, pages.dirty, diff=diff
            )
        except BaseException:
            await asyncio.to_thread(new.unlink, missing_ok=True)
            raise
        finally:
            self.link.disconnect()
        self.record_pages(complete=True, changed=str(changed), dirty=dirty)
        layers = memory.Layers(
            template=storage.templates / template.id / api.MEMORY,
            loaded=Path(pages.loaded),
            inherited=pages.inherited,
            changed=changed,
            dirty=dirty,
        )
        return layers, read_vmstate(written)

    async def resume(self) -> None:
        """Let the guest run if it is paused, and undo any rise of its memory limit."""
        try:
            await self.api.resume_if_paused()
        finally:
            self.in_snapshot = False
        await self.jail.limit_memory(_memory_limit(self.pages.template.jailer))

    async def end(self) -> None:
        self.egress.close()
        self._hang_up()
        await self._vm.end()

    def _hang_up(self) -> None:
        """Close its requests, which would otherwise only fall silent when the VM ends."""
        if self.callers.kept_for is None:
            self.callers.hang_up()


def may_diff(storage: Storage, firecracker_version: str, memory_size: int) -> bool:
    sound = compatibility.diff_snapshots_are_sound(firecracker_version, memory_size)
    return sound and storage.exact_holes


def limit_during_snapshot(jailer: JailerConfig, memory_size: int) -> int:
    """A snapshot is charged to the VM until it is on disk, and can be as large as its RAM."""
    return _memory_limit(jailer) + memory_size


def _memory_limit(jailer: JailerConfig) -> int:
    return int(jailer.cgroups["memory.max"])


def _tmpfs_holes_are_exact() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return not setting.exists() or b"[force]" not in setting.read_bytes()


def read_vmstate(directory: Path) -> bytes:
    with files.open_regular(directory / api.NEW_VMSTATE) as file:
        return files.read_at(file, (0, min(file.seek(0, 2), 16 * files.CHUNK)))
