"""An instance's running VM: its phase, its callers and what its guest was last given."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from fleetspec.contract import layout
from fleetspec.contract.host import Limits
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.vm_memory import Pages, VmMemory, read_pages
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm.vmm import Vm, Vmm

_TICKET_FILE = "connections.json"

Phase = Literal[
    "booting",  # The guest has not answered under this generation. It is reported as `waking`.
    "booted",  # The guest answers, and the agent's hooks are pending or have failed.
    "ready",  # The hooks have passed. Only this phase admits applications' requests.
    "paused",  # A quarantine has stopped the VM, and has not saved it yet.
]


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
        self.uid = vm.uid
        self.memory = VmMemory(vm, pages, adopted=adopted)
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
        # Files named after the calls whose answers may have been lost. See old_supervisors.py.
        self.open_calls = vm.jail.directory / "open-calls"
        self.lost_calls = sorted(self.open_calls.glob("*")) if adopted else []
        self.stale: str | None = None  # the secrets that its process must restart for
        self.on_stale: Callable[[], None] = lambda: None
        self.port: int | None = None  # where its supervisor found the agent, if it says
        self.next_alerts: dict[str, float] = {}  # when each event may be sent again
        self.last_busy = time.monotonic()
        self.cpu_sample: tuple[float, float] | None = None  # when, and seconds used by then
        self.began_waiting: asyncio.Future[None] = asyncio.Future()  # for the idle monitor
        self.guest_time: float | None = None
        self._vm = vm
        vm.process.ended.add_done_callback(lambda _: self._hang_up())

    @classmethod
    def adopt(cls, vmm: Vmm, row: InstanceRow) -> Self | None:
        jail = vmm.jail(row.id)
        pages = read_pages(jail)
        vm = vmm.adopt(jail, pages.template.firecracker_version, row.generation)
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

    async def limit(self, limits: Limits) -> None:
        if limits != self.memory.template.limits:
            self.memory.record_template(limits=None)
            await self.api.limit(limits)
            self.memory.record_template(limits=limits)

    async def resume(self) -> None:
        """Let the guest run if it is paused."""
        try:
            await self.api.resume_if_paused()
        finally:
            self.in_snapshot = False

    async def end(self) -> None:
        self.egress.close()
        self._hang_up()
        await self._vm.end()

    def _hang_up(self) -> None:
        """Close its requests, which would otherwise only fall silent when the VM ends."""
        if self.callers.kept_for is None:
            self.callers.hang_up()
