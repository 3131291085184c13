"""Follows a running VM's memory: takes its diffs, and seals each as a layer over the last."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

import msgspec

from fleetspec.contract.host import JailerConfig
from fleetspec.contract.manifest import MemoryLayer, Template
from fleetspec.contract.record import Record
from fleetspec.policy import compatibility
from fleetspec.scheduler.snapshots import overlay
from fleetspec.scheduler.snapshots.layers import LayerStore
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm import api
from fleetspec.scheduler.vm.guest_memory import Region
from fleetspec.scheduler.vm.jail import RAM, RAM_BYTES, Jail
from fleetspec.scheduler.vm.vmm import Vm

log = logging.getLogger(__name__)

_PAGES_FILE = "pages.json"
_CHANGED = "changed"


class Pages(Record, frozen=True, kw_only=True):
    """Kept beside the jail, so that the next scheduler can go on where this one stopped."""

    format: int = 1
    template: Template
    loaded: str
    loaded_stamp: str | None = None  # if no other VM maps that file
    regions: list[Region] = msgspec.field(default_factory=list)
    inherited: list[Extent] = msgspec.field(default_factory=list)  # `loaded` over the template
    changed: str | None = None
    dirty: list[Extent] = msgspec.field(default_factory=list)  # `changed` over `loaded`
    # The sealed memory, and where `changed` is ahead of it. With no layers, nothing is sealed.
    layers: tuple[MemoryLayer, ...] = ()
    unsealed: list[Extent] = msgspec.field(default_factory=list)
    # False from just before a snapshot until its pages are safe. Firecracker forgets what was
    # dirty at each one, so after an interruption only a full snapshot is right.
    complete: bool = True


class Taken(NamedTuple):
    """A snapshot as Firecracker wrote it."""

    vmstate: bytes
    memory: Path
    changed: Path  # where to keep its pages
    before: overlay.Overlay
    freed: list[Extent]
    is_diff: bool


class VmMemory:
    def __init__(self, vm: Vm, pages: Pages, *, adopted: bool) -> None:
        self.pages = pages
        self._vm = vm
        self._has_raised_limit = adopted
        self._working_set: list[Extent] | None = None

    @property
    def template(self) -> Template:
        return self.pages.template

    @property
    def covered(self) -> list[Extent]:
        """Where its memory differed from the template at its last snapshot."""
        return files.merged([*self.pages.inherited, *self.pages.dirty])

    def record(self, **changes: object) -> None:
        pages = msgspec.structs.replace(self.pages, **changes)
        path = self._vm.jail.directory / _PAGES_FILE
        files.replace(path, msgspec.json.encode(pages), durable=False)
        self.pages = pages

    def record_template(self, **changes: object) -> None:
        """Note how its devices or its guest now differ from the template, for its next snapshot."""
        self.record(template=msgspec.structs.replace(self.template, **changes))

    async def working_set(self) -> list[Extent]:
        """Return the blocks that the guest had touched when this was first called."""
        if self._working_set is None:
            with contextlib.suppress(OSError):  # It has ended.
                touched = self._vm.process.memory.touched
                self._working_set = await asyncio.to_thread(touched, self.pages.regions)
        return self._working_set or []

    async def check_layers(self, store: LayerStore, *, since: float) -> None:
        """Forget damaged layers, so that the next snapshot seals all memory and inherits none."""
        try:
            chain = await asyncio.to_thread(store.check, self.pages.layers, since=since)
        except (OperationError, OSError) as error:
            log.warning("sealing a VM's whole memory again, because %s", error)
            chain = ()
        if chain != self.pages.layers:
            self.record(layers=chain)

    async def take(self, storage: Storage) -> Taken:
        """Have Firecracker write a snapshot. The VM must be paused, and may resume afterwards."""
        pages, jail, process = self.pages, self._vm.jail, self._vm.process
        version, size = self.template.firecracker_version, self.template.memory
        diff = pages.complete and may_diff(storage, version, size)
        earlier = Path(pages.changed) if pages.changed and pages.complete else None
        before = overlay.Overlay(Path(pages.loaded), earlier, pages.dirty)
        freed = []
        if diff and compatibility.reports_free_pages(version):
            freed = await asyncio.to_thread(process.memory.freed, pages.regions)
            freed = files.within(freed, self.covered) if freed else []
        # On a disk, a diff's scattered pages take longer to write and sync than all else here.
        is_small = process.private_bytes() + files.size_of(freed) < RAM_BYTES // 3
        in_ram = diff and is_small and (not earlier or earlier.parent == process.ram)
        self.record(complete=False)
        try:
            if in_ram and _tmpfs_holes_are_exact() and await self._write_to_ram():
                written, kept = process.ram, process.ram
            else:
                written, kept = jail.root, jail.directory
                self._has_raised_limit = True
                await jail.limit_memory(limit_during_snapshot(self.template.jailer, size))
                await self._write(written, ".", diff=diff)
        finally:
            self._vm.link.disconnect()
        new = written / api.NEW_MEMORY
        return Taken(read_vmstate(written), new, kept / _CHANGED, before, freed, diff)

    async def absorb(self, taken: Taken) -> None:
        """Make a snapshot's pages safe, so that the next one can be a diff."""
        arguments = (taken.before, taken.memory, taken.changed, taken.freed)
        try:
            fresh = await asyncio.to_thread(overlay.absorb, *arguments, diff=taken.is_diff)
        except OSError:
            await asyncio.to_thread(taken.memory.unlink, missing_ok=True)
            raise
        dirty = files.merged([*self.pages.dirty, *fresh])
        unsealed = files.merged([*self.pages.unsealed, *fresh])
        self.record(complete=True, changed=str(taken.changed), dirty=dirty, unsealed=unsealed)

    async def seal(self, store: LayerStore) -> tuple[MemoryLayer, ...]:
        """Add a layer of what its snapshots have changed, and return the whole chain."""
        pages, covered = self.pages, self.covered
        changed = Path(pages.changed) if pages.changed else None
        whole = overlay.Overlay(Path(pages.loaded), changed, pages.dirty)
        extents = pages.unsealed if pages.layers else covered
        layer = await asyncio.to_thread(store.seal, whole, extents, files.size_of(covered))
        self.record(layers=(*pages.layers, layer), unsealed=[])
        return self.pages.layers

    async def restore_limit(self) -> None:
        """Undo any rise of its memory limit. The kernel first reclaims the difference."""
        if self._has_raised_limit:
            await self._vm.jail.limit_memory(_memory_limit(self.template.jailer))
            self._has_raised_limit = False

    async def _write_to_ram(self) -> bool:
        """Return False if the diff does not fit, because it holds pages that were given back."""
        try:
            await self._write(self._vm.process.ram, RAM, diff=True)
        except OperationError as error:
            # Firecracker keeps its record of dirty pages when it cannot write them.
            is_full = "No space left" in str(error)
            if is_full and compatibility.reports_free_pages(self.template.firecracker_version):
                return False
            raise
        return True

    async def _write(self, directory: Path, in_jail: str, *, diff: bool) -> None:
        new = directory / api.NEW_MEMORY
        new.unlink(missing_ok=True)  # Firecracker would merge into an interrupted attempt's file.
        try:
            await self._vm.api.snapshot(in_jail, diff=diff)
        except BaseException:
            await asyncio.to_thread(new.unlink, missing_ok=True)
            raise


def read_pages(jail: Jail) -> Pages:
    return msgspec.json.decode((jail.directory / _PAGES_FILE).read_bytes(), type=Pages)


def may_diff(storage: Storage, firecracker_version: str, memory_size: int) -> bool:
    sound = compatibility.diff_snapshots_are_sound(firecracker_version, memory_size)
    return sound and storage.exact_holes


def limit_during_snapshot(jailer: JailerConfig, memory_size: int) -> int:
    """A snapshot is charged to the VM until it is on disk, and can be as large as its RAM."""
    return _memory_limit(jailer) + memory_size


def read_vmstate(directory: Path) -> bytes:
    with files.open_regular(directory / api.NEW_VMSTATE) as file:
        return files.read_at(file, (0, min(file.seek(0, 2), 16 * files.CHUNK)))


def _memory_limit(jailer: JailerConfig) -> int:
    return int(jailer.cgroups["memory.max"])


def _tmpfs_holes_are_exact() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return not setting.exists() or b"[force]" not in setting.read_bytes()
