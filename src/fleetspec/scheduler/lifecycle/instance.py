"""A loaded instance: a view for anyone to read, and the changes that need its lock."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

import msgspec

from fleetspec.contract.host import NO_PORT, Boot
from fleetspec.scheduler.lifecycle import states
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.snapshots.log_files import LogFiles
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow, ProblemKind
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.agent_log import AgentLog
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.tasks import uninterrupted

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.registry import Registry

log = logging.getLogger(__name__)

ROW_FILE = "instance.json"


class Instance:
    """An instance's row, and what the scheduler knows of it beyond that row."""

    def __init__(
        self, registry: Registry, row: InstanceRow, directory: Path, *, stored: bool
    ) -> None:
        self.directory = directory
        self.log = AgentLog(directory)
        self.stored = stored  # An instance has no row and no files until its first start.
        self.erased = False  # It was erased, or it moved to the host `moved_to`.
        self.moved_to: str | None = None
        self.vm: RunningVm | None = None
        self.reserved_memory = 0  # bytes that are set aside for it while it starts
        self.used = row.used  # when it last had a request; the row gets this at the next commit
        self.frozen_at = 0.0  # when this scheduler last froze it for a snapshot
        self.halts = 0  # quarantines that have begun and are not committed yet
        self.awaited: set[str] = set()  # its calls to the gateway that have no reply yet
        self.held_callers: Callers | None = None  # its open requests, while it sleeps on those
        self.inspectors = 0  # operators' open `exec` calls
        self.returned = False  # It last woke from a sleep that a memory shortage forced.
        self.relays: dict[str, int] = {}  # a drill's loopback port for each store, by name
        self.wakes_for_schedule = False  # Its guest is then given the reason `schedule`.
        self._registry = registry
        self._row = row
        self._lock = asyncio.Lock()
        self._lockers = 0  # the holder of the lock, and those who wait for it
        self._changed = asyncio.Event()

    @property
    def row(self) -> InstanceRow:
        return self._row

    @functools.cached_property
    def write_log(self) -> LogFiles:
        return LogFiles(self.directory)

    @property
    def declared(self) -> Agent | None:
        return self._registry.declared(self.row)

    @property
    def agent(self) -> Agent:
        """Its agent in the current release. It raises if the release has none."""
        return self._registry.agent(self.row)

    @property
    def wanted_boot(self) -> Boot:
        return self._registry.boot(self.row)

    @property
    def disk(self) -> Path:
        assert self.row.disk is not None
        return self.directory / self.row.disk

    @property
    def is_locked(self) -> bool:
        """If this is false, the lock can be taken without waiting."""
        return self._lockers > 0

    @property
    def is_running(self) -> bool:
        return self.vm is not None and not self.vm.process.ended.done()

    @property
    def quarantined(self) -> bool:
        return self.halts > 0 or self.row.quarantined

    @property
    def working_requests(self) -> int:
        """The open requests that no wait on the gateway accounts for."""
        if self.vm is None:
            return 0
        return max(self.vm.callers.open - len(self.awaited), self.vm.callers.sending)

    def vault(self, keyring: Keyring | None = None) -> Vault:
        keyring = keyring or self._registry.keyrings.get(self.row.tenant)
        keyring = keyring or self._registry.keyrings[self.agent.config.tenant]
        return Vault(self.directory, self._registry.release.host.fleet, self.row.tenant, keyring)

    def admitting(self) -> RunningVm | None:
        """Its VM, if that takes requests now."""
        vm = self.vm if self.is_running and not self.quarantined else None
        return vm if vm and vm.is_ready and not (vm.draining or vm.outdated) else None

    def refuse_if_quarantined(self) -> None:
        if self.quarantined:
            remedy = "`fleetspec agent quarantine --release` ends that"
            raise OperationError("quarantined", f"{self.row.name} is quarantined; {remedy}")

    def refuse_if_protected(self) -> None:
        agent = self.declared
        if agent and agent.config.protect and self.row.key in agent.config.keys:
            message = f"{self.row.name} has `protect: true`; remove that and apply first"
            raise OperationError("conflict", message)

    def refuse_if_portless(self) -> None:
        if self.wanted_boot.port == NO_PORT:
            message = f"{self.row.agent} has `port: none`, so it serves no HTTP; use its workspace"
            raise OperationError.public("invalid", message)

    def refuse_if_gone(self) -> None:
        if self.moved_to:
            message = f"{self.row.name} has moved to the host {self.moved_to}"
            raise OperationError("misdirected", message, owner=self.moved_to)
        if self.erased:
            raise OperationError("unknown", f"{self.row.name} was erased meanwhile")

    def release_callers(self) -> None:
        """Close the requests held through a sleep, once no wake can bring back their other ends."""
        held, is_usable = self.held_callers, not (self.erased or self.quarantined)
        if held and not (held.open and held.kept_for == self.row.sleep and is_usable):
            self.held_callers = None
            held.hang_up()

    def announce(self) -> None:
        """Wake the tasks that wait in `next_change`."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self) -> None:
        await self._changed.wait()

    async def unlocked(self) -> None:
        while self.is_locked:
            await self.next_change()

    def copy_row(self) -> None:
        """Write the row beside the manifests, so that a lost database can be rebuilt."""
        with contextlib.suppress(OSError):
            files.replace(self.directory / ROW_FILE, msgspec.json.encode(self.row), durable=False)


class LockedInstance(Instance):
    """The only methods that change a row.

    The registry's objects are of this class, but only `InstanceManager.lock` yields them as such.
    """

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        self._lockers += 1
        try:
            async with self._lock:
                yield
        finally:
            self._lockers -= 1
            if not self._lock.locked():
                self.release_callers()
            self.announce()

    async def store(self) -> None:
        """Give a new instance its directory, its key and its row."""
        registry = self._registry
        keyring = registry.keyrings[self.agent.config.tenant]
        try:
            await asyncio.to_thread(self.vault(keyring).create)
            await self.commit(tenant_key=keyring.newest.id, uid=registry.database.new_uid())
        finally:
            if not self.stored:
                registry.storage.discard(self.directory)

    async def transition(self, event: states.Event, **changes: Unpack[states.Changes]) -> None:
        await self._save({self: states.after(self.row, event, changes)})

    async def change_tier(self, **changes: Unpack[states.Changes]) -> None:
        """Commit that its files have left for the bucket, or have come back. Its state stays."""
        assert self.row.state in ("asleep", "stopped") and "cold" in changes
        await self._save({self: msgspec.structs.replace(self.row, **changes)})

    async def commit(self, *also: CheckpointRow, **fields: Unpack[states.Fields]) -> None:
        await self._save({self: msgspec.structs.replace(self.row, **fields)}, *also)

    @classmethod
    async def commit_all(cls, changes: Mapping[LockedInstance, states.Fields]) -> None:
        """Change several instances in one transaction."""
        if changes:
            await cls._save({i: msgspec.structs.replace(i.row, **changes[i]) for i in changes})

    async def commit_or_retry(
        self, event: Literal["lose-memory"] | None = None, **fields: Unpack[states.Fields]
    ) -> None:
        """Apply the change in memory, and have the write retried if it fails."""
        row = msgspec.structs.replace(self.row, **fields)
        self._row = states.after(row, event, {}) if event else row
        if self.stored and not self.erased:
            try:
                await self.commit()
            except OperationError as error:
                self._registry.unsaved[self] = str(error)
                log.error("%s: %s", row.name, error)

    async def set_problem(self, kind: ProblemKind, text: str | None) -> None:
        if self.row.problems.get(kind) != text:
            others = self.row.problems_without(kind)
            await self.commit_or_retry(problems={**others, kind: text} if text else others)

    async def end_vm(self) -> None:
        vm, self.vm = self.vm, None
        if vm:
            await vm.end()

    @staticmethod
    async def _save(rows: Mapping[LockedInstance, InstanceRow], *also: CheckpointRow) -> None:
        assert all(instance._lock.locked() for instance in rows)
        registry = next(iter(rows))._registry
        rows = {i: msgspec.structs.replace(row, used=i.used) for i, row in rows.items()}

        async def save() -> None:
            await registry.database.save(*rows.values(), *also)
            for instance, row in rows.items():
                instance._row, instance.stored = row, True
                registry.unsaved.pop(instance, None)
                instance.copy_row()

        await uninterrupted(save())  # Memory must never lag the database.
