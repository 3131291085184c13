"""A running VM, and the record of which pages differ from its template."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.host import Limits, Record
from fleetspec.contract.manifest import Template
from fleetspec.policy import restoring
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.snapshots import memory
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.jail import RAM, RAM_BYTES, Jail
from fleetspec.scheduler.vm.vmm import Vm, Vmm

_PAGES_FILE = "pages.json"
_TICKET_FILE = "connections.json"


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


@dataclass(frozen=True)
class Snapshot:
    layers: memory.Layers
    vmstate: bytes


def drives(
    storage: Storage, guest: str, image: str, disk: Path, template: str = ""
) -> dict[str, Path]:
    system = storage.artifact_for(template, guest) / layout.SYSTEM_DRIVE
    agent = storage.artifact_for(template, image) / layout.IMAGE_DRIVE if image else system
    return {layout.SYSTEM_DRIVE: system, layout.IMAGE_DRIVE: agent, layout.DISK: disk}


class Run:
    def __init__(
        self,
        vmm: Vmm,
        vm: Vm,
        pages: Pages,
        callers: Callers | None = None,
        *,
        adopted: bool = False,
    ) -> None:
        """`callers` were held through its sleep, and it was started in their namespace."""
        self.vm = vm
        self.pages = pages
        self.callers = callers or Callers(vmm.namespace(vm))
        self.namespace = self.callers.namespace
        self.ticket = vm.jail.directory / _TICKET_FILE
        self.egress = vmm.egress(self.namespace, self.ticket if adopted else None)
        self.confined = False  # it has been given its egress, and follows the spec's from now on
        self.booted = False  # the guest has answered under this generation
        self.coherent = False  # its hooks have passed
        self.called_gateway = False
        self.held = False  # requests wait, because it is being saved
        self.outdated = False  # requests wait, because it is about to restart
        self.given: tuple[str, dict[str, bytes]] | None = None  # the name and secrets it has
        self.revision: int | None = None  # of its supervisor, once that has released the agent
        self.stale: str | None = None  # the secrets that its process must restart for
        self.on_stale: Callable[[], None] = lambda: None
        self.next_crash_alert = 0.0
        self.last_busy = time.monotonic()
        self.cpu_sample: tuple[float, float] | None = None  # when, and seconds used by then
        self.began_waiting: asyncio.Future[None] = asyncio.Future()  # for whoever watches it
        self.guest_time: float | None = None
        self.memory_stamp: str | None = None  # of a memory file that is its alone
        vm.process.ended.add_done_callback(lambda _: self._hang_up())

    @property
    def open_requests(self) -> int:
        return self.callers.open

    @classmethod
    def adopt(cls, vmm: Vmm, jail: Jail, uid: int, generation: int) -> Self | None:
        pages = msgspec.json.decode((jail.directory / _PAGES_FILE).read_bytes(), type=Pages)
        vm = vmm.adopt(jail, uid, pages.template.firecracker_version, generation)
        return cls(vmm, vm, pages, adopted=True) if vm else None

    def record_pages(self, **changes: object) -> None:
        pages = msgspec.structs.replace(self.pages, **changes)
        path = self.vm.jail.directory / _PAGES_FILE
        files.replace(path, msgspec.json.encode(pages), durable=False)
        self.pages = pages

    def record_template(self, **changes: object) -> None:
        """Note how its devices or its guest now differ from the template, for its next snapshot."""
        self.record_pages(template=msgspec.structs.replace(self.pages.template, **changes))

    async def limit(self, limits: Limits) -> None:
        if limits != self.pages.template.limits:
            self.record_template(limits=None)
            await self.vm.api.limit(limits)
            self.record_template(limits=limits)

    async def snapshot(self, storage: Storage) -> Snapshot:
        """The VM must be paused."""
        pages, jail, process = self.pages, self.vm.jail, self.vm.process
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
            await self.vm.api.snapshot(RAM if in_ram else ".", diff=diff)
            dirty = await asyncio.to_thread(
                memory.absorb, new, changed, earlier, pages.dirty, diff=diff
            )
        except BaseException:
            await asyncio.to_thread(new.unlink, missing_ok=True)
            raise
        finally:
            self.vm.link.disconnect()
        self.record_pages(complete=True, changed=str(changed), dirty=dirty)
        layers = memory.Layers(
            template=storage.templates / template.id / api.MEMORY,
            loaded=Path(pages.loaded),
            inherited=pages.inherited,
            changed=changed,
            dirty=dirty,
        )
        return Snapshot(layers, read_vmstate(written))

    async def end(self) -> None:
        self.egress.close()
        self._hang_up()
        await self.vm.end()

    def _hang_up(self) -> None:
        """A VM that ends resets no connection: they would only fall silent."""
        if self.callers.kept_for is None:
            self.callers.hang_up()


def may_diff(storage: Storage, firecracker_version: str, memory_size: int) -> bool:
    sound = restoring.diff_snapshots_are_sound(firecracker_version, memory_size)
    return sound and storage.exact_holes


def _tmpfs_holes_are_exact() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return not setting.exists() or b"[force]" not in setting.read_bytes()


def read_vmstate(directory: Path) -> bytes:
    with files.open_regular(directory / api.NEW_VMSTATE) as file:
        return files.read_at(file, (0, min(file.seek(0, 2), 16 * files.CHUNK)))
