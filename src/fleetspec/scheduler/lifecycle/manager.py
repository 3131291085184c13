"""The manager through which every change to an instance goes.

Locks are taken in one order: the reload lock, a save slot, instance locks (several only through
`lock_many`), a turn in the wake queues, a wake slot or a template's lock, a write log's lock,
and last the ledger's lock.
"""

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import cast

from fleetspec.contract import transit
from fleetspec.contract.control import Erased
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import (
    checkpoints,
    erasure,
    forks,
    memory_loss,
    network_policy,
    quarantine,
    restore,
    sleep,
    usage,
    wake,
)
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.hooks import Hooks
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.misfits import Misfits
from fleetspec.scheduler.lifecycle.registry import EXCLUSIONS, Registry
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.lifecycle.slots import Slots
from fleetspec.scheduler.snapshots.digests import Remembered
from fleetspec.scheduler.snapshots.ready import ReadyFiles
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.ledger import Ledger
from fleetspec.scheduler.stores.client import Stores
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.system.tasks import Tasks, uninterrupted
from fleetspec.scheduler.telemetry.alerts import Alerts
from fleetspec.scheduler.telemetry.audit import Audit
from fleetspec.scheduler.telemetry.metering import Metering
from fleetspec.scheduler.telemetry.tallies import Tallies
from fleetspec.scheduler.vm.vmm import Firecracker, Vmm

_MIB = 2**20


class InstanceManager:
    """An operation that has begun runs to its end, even if its caller is cancelled."""

    def __init__(self, release: Release, vmm: Callable[[Storage], Vmm] = Firecracker) -> None:
        self.storage = Storage(release.host.storage)
        self.database = Database(self.storage.database)
        self.ledger = Ledger(self.storage.ledger)
        self.registry = Registry(release, self.storage, self.database)
        self.vmm = vmm(self.storage)
        self.digests = Remembered(self.storage.root)
        self.ready = ReadyFiles(self.storage)
        self.stores = Stores(lambda: self.storage.store_clients(self.release.host.artifacts.stores))
        self.tasks = Tasks()
        self.metering = Metering(self.registry)
        self.audit = Audit(self.registry, self.tasks, self.metering)
        self.alerts = Alerts(self.audit.pseudonyms)
        self.tallies = Tallies()
        self.hooks = Hooks()
        self.slots = Slots(os.cpu_count() or 1)
        self.misfits = Misfits(self.registry, self.slots, self.tasks)
        self.reload_lock = asyncio.Lock()
        self.template_locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.closed_until = 0.0  # No VM starts before this time, by the monotonic clock.
        self._followed = self.registry.membership

    @property
    def release(self) -> Release:
        return self.registry.release

    @contextlib.asynccontextmanager
    async def lock(
        self, instance: Instance, *, fetch: bool = True
    ) -> AsyncIterator[LockedInstance]:
        """Take an instance's lock. On entry, its row says `awake` only if it has a live VM.

        A cold instance is fetched, unless the work needs neither its disk nor its snapshots.
        """
        locked = cast(LockedInstance, instance)
        async with locked.acquire():
            locked.refuse_if_gone()
            await memory_loss.notice_exit(self, locked)
            if fetch and locked.row.cold:
                assert self.hooks.backup is not None
                await uninterrupted(self.hooks.backup.fetch(locked))
            yield locked

    @contextlib.asynccontextmanager
    async def lock_to_save(
        self, instance: Instance, *, fetch: bool = True
    ) -> AsyncIterator[LockedInstance]:
        """Take a slot for heavy writes, and then the instance's lock."""
        await instance.unlocked()
        async with self.slots.save(instance.row.tenant), self.lock(instance, fetch=fetch) as locked:
            yield locked

    @contextlib.asynccontextmanager
    async def lock_many(
        self, instances: Iterable[Instance], *, fetch: bool = True
    ) -> AsyncIterator[list[LockedInstance]]:
        """Take several locks in the order of their ids. Instances that are gone are left out."""
        async with contextlib.AsyncExitStack() as stack:
            locked = []
            for instance in sorted(set(instances), key=lambda each: each.row.id):
                try:
                    locked.append(await stack.enter_async_context(self.lock(instance, fetch=fetch)))
                except OperationError:
                    if not instance.erased:
                        raise
            yield locked

    @contextlib.asynccontextmanager
    async def lease(
        self, instance: Instance, *, to_inspect: bool = False, as_use: bool = True
    ) -> AsyncIterator[RunningVm]:
        """Keep an instance awake for one request."""
        vm = await self.admit(instance, to_inspect=to_inspect, as_use=as_use)
        with self.count_request(instance, vm.callers, as_use=as_use):
            yield vm

    async def admit(
        self, instance: Instance, *, to_inspect: bool = False, as_use: bool = True
    ) -> RunningVm:
        """Return a VM that takes a request, which must be counted before the next await.

        The lock is taken only to wake it. `to_inspect` admits an operator to an agent that is not
        coherent. `as_use` restarts the time that `expire_after` counts.
        """
        self.registry.require_membership()
        self.registry.agent(instance.row)  # It raises if the spec no longer has the instance.
        if not to_inspect:
            usage.require_time(self, instance)
        if as_use:
            instance.used = time.time()
        while (vm := instance.admitting()) is None:
            instance.refuse_if_quarantined()
            if not instance.is_locked:
                async with self.lock(instance) as locked:
                    vm = await uninterrupted(wake.for_request(self, locked, to_inspect=to_inspect))
                instance.refuse_if_quarantined()
                break
            await instance.next_change()
        self.registry.require_membership()
        return vm

    @contextlib.contextmanager
    def count_request(
        self, instance: Instance, callers: Callers, *, as_use: bool = True
    ) -> Iterator[None]:
        risk = instance.declared.config.risk if instance.declared else None
        callers.begin_request()
        callers.patience = risk.longest_wait if risk else 0.0
        self.metering.mark(instance)
        try:
            yield
        finally:
            callers.end_request()
            self.metering.mark(instance)
            if instance.vm:
                instance.vm.last_busy = time.monotonic()
            if not instance.is_locked:
                instance.release_callers()
            if as_use:
                instance.used = time.time()

    async def wake(self, instance: Instance) -> None:
        """Wake an instance for its own work, which does not count as use."""
        async with self.lease(instance, as_use=False):
            pass

    async def cold_start(self, instance: Instance) -> None:
        """Give up an instance's memory, after a checkpoint, and start it from its disk."""
        async with self.lock(instance) as locked:
            await uninterrupted(wake.bring_up(self, locked, cold=True))

    async def sleep(self, instance: Instance) -> None:
        async with self.lock_to_save(instance, fetch=False) as locked:
            await uninterrupted(sleep.on_request(self, locked))

    async def checkpoint(
        self, instance: Instance, reason: str, name: str | None = None
    ) -> Manifest:
        async with self.lock_to_save(instance) as locked:
            return await uninterrupted(checkpoints.create(self, locked, reason, name))

    async def restore(
        self,
        instance: Instance,
        wanted: str,
        *,
        partial: bool,
        allow_disk_only: bool,
        replay_to: int | None = None,
    ) -> restore.Outcome:
        async with self.lock_to_save(instance) as locked:
            work = restore.restore(
                self,
                locked,
                wanted,
                partial=partial,
                disk_only=allow_disk_only,
                replay_to=replay_to,
            )
            return await uninterrupted(work)

    async def fork(
        self, parent: Instance, count: int, checkpoint: str | None = None, *, sandbox: bool = False
    ) -> list[Instance]:
        return await uninterrupted(forks.fork(self, parent, count, checkpoint, sandbox=sandbox))

    async def erase(
        self, instance: Instance, cause: str = "", only_if: Callable[[], bool] = lambda: True
    ) -> Erased:
        """Erase an instance and its forks. `only_if` is asked once all their locks are held."""
        return await uninterrupted(erasure.erase_family(self, instance, cause, only_if))

    async def quarantine(self, instance: Instance) -> None:
        await uninterrupted(quarantine.begin(self, instance))

    async def lift_quarantine(self, instance: Instance) -> None:
        async with self.lock(instance, fetch=False) as locked:
            await uninterrupted(quarantine.lift(self, locked))

    async def retry_unsaved(self) -> None:
        """Write the changes that `commit_or_retry` could only apply in memory."""
        for instance in list(self.registry.unsaved):
            if instance.erased:
                self.registry.unsaved.pop(instance, None)
            elif not instance.is_locked:
                async with self.lock(instance, fetch=False) as locked:
                    await locked.commit_or_retry()

    def set_membership(self, membership: transit.Standing) -> None:
        self.registry.standing = membership
        self._follow_membership()

    def set_deadline(self, until: float) -> None:
        """Serve until this time of the monotonic clock, when the host lease runs out."""
        self.registry.deadline = until
        self._follow_membership()
        for hook in self.hooks.deadline_moved:
            hook()

    def alert(self, event: str, instance: str, detail: str) -> None:
        self.tasks.spawn(self.alerts.send(self.release, event, instance, detail))

    def reserve(self) -> int:
        """The bytes of storage that `storage.reserve` keeps free."""
        config, total = self.release.host, self.storage.free_and_total()[1]
        return max(config.reserve_bytes, int(total * config.reserve_fraction))

    def require_space(self, what: str, needed: int) -> None:
        free = self.storage.free_and_total()[0]
        if free < needed:
            raise OperationError(
                "unavailable",
                f"{self.storage.root} has {free // _MIB} MiB free, and {what} needs "
                f"{needed // _MIB} MiB; free some space or grow the volume",
            )

    def _follow_membership(self) -> None:
        """A host that is no member cuts its agents off from their stores and their egress."""
        membership = self.registry.membership
        self.stores.bar(EXCLUSIONS.get(membership))
        if membership != self._followed:
            self._followed = membership
            for instance in self.registry.running():
                network_policy.update(self, instance)
