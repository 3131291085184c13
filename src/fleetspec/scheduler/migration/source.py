"""Moves instances off this host.

It owns them until the transfer commits, and unlocks them if `apply` exits.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fleetspec.contract.control import FOR_MOVE
from fleetspec.contract.names import split_name
from fleetspec.contract.transit import Landing, Shipment
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import capture, shutdown, sleep
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.snapshots import blobs
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import apply_lock, failpoints, files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import anonymization, audit

_SENDING_SECONDS = 60
_POLL_SECONDS = 1
_SAVES_AT_ONCE = 4


@dataclass
class _MigrationLock:
    instances: dict[str, LockedInstance] = field(default_factory=dict)
    ledgers: dict[str, object] = field(default_factory=dict)  # as they were packed
    locks: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    ending: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    is_complete: bool = False


class Departures:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._locked: dict[str, _MigrationLock] = {}
        self._blobs: dict[str, tuple[Path, str]] = {}
        self._transferring = asyncio.Lock()
        # The host's save slots would deadlock, as their holders may wait for a locked instance.
        self._saving = asyncio.Semaphore(_SAVES_AT_ONCE)

    async def prepare(self, unit: str) -> list[str]:
        """Checkpoint a unit's instances as they run, to leave little to copy under the lock."""
        await self.unlock(unit)
        members = [instance for instance in self._members(unit) if instance.stored]
        for instance in members:
            async with self._manager.lock_to_save(instance) as locked:
                await exports.bring_up_to_date(self._manager, locked, FOR_MOVE)
        return [instance.row.id for instance in members]

    async def lock(self, unit: str) -> list[str]:
        """Lock a unit's instances, so that requests wait, and save them for the last time."""
        while unit in self._locked:  # Another call may have locked it again during the wait.
            await self.unlock(unit)
        if (operator := apply_lock.holder()) is None:
            raise OperationError("conflict", "only `fleetspec apply` moves instances")
        members, lock = self._members(unit), _MigrationLock()
        self._locked[unit], self._manager.registry.migrating[unit] = lock, lock.ended
        try:
            locked = await lock.locks.enter_async_context(self._manager.lock_many(members))
            lock.instances = {instance.row.id: instance for instance in locked if instance.stored}
            stops = map(self._stop, lock.instances.values())
            for failure in filter(None, await asyncio.gather(*stops, return_exceptions=True)):
                raise failure
            lock.is_complete = True
        except BaseException:
            lock.ending.set()
            raise
        finally:
            self._manager.tasks.spawn(self._unlock_later(unit, lock, operator))
        failpoints.reach("move.held")
        return list(lock.instances)

    async def pack(self, landing: Landing) -> list[Shipment]:
        manager, shipments = self._manager, []
        lock = self._lock_of(landing.unit) if landing.final else None
        for row in filter(None, map(manager.database.instance, landing.instances)):
            instance = manager.registry.load(row)
            async with contextlib.nullcontext() if lock else manager.lock(instance):
                export = await exports.pack(manager, instance, FOR_MOVE)
            if lock:
                lock.ledgers[row.id] = export.actions
            self._blobs |= bundles.sources(manager, export.bundles)
            sealed, key = exports.seal(export, instance.vault().key), exports.wrapped_key(instance)
            shipments.append(Shipment(unit=landing.unit, instance=row.id, key=key, parcel=sealed))
        return shipments

    @contextlib.asynccontextmanager
    async def cargo(self, instance_id: str, item: str) -> AsyncIterator[Path]:
        """Yield a sealed file that a shipment lists."""
        if item in self._blobs:
            with self._manager.storage.temporary_directory() as scratch:
                await asyncio.to_thread(blobs.seal, *self._blobs[item], scratch / item)
                yield scratch / item
        elif exports.ID.fullmatch(instance_id) and exports.FILE.fullmatch(item):
            yield self._manager.storage.instances / instance_id / item
        else:
            raise OperationError("unknown", "no shipment lists that; apply again")

    async def transfer(self, unit: str, to: str) -> None:
        manager = self._manager
        async with self._transferring, manager.ledger.frozen():
            lock = self._lock_of(unit)
            manager.registry.require_membership()
            ledgers = {row.id: manager.ledger.all_of(row.id) for row in _rows(manager, unit)}
            if ledgers != lock.ledgers or any(
                (row := manager.database.instance(scratch)) and row.forked_from in ledgers
                for scratch in manager.database.counts.may_run
                if scratch not in ledgers
            ):
                message = f"{unit} changed while it was copied; apply again"
                raise OperationError("unavailable", message)
            await give_away(manager, {unit: to})

    async def unlock(self, unit: str | None = None) -> None:
        """End the migration lock of one unit, or by default of all units."""
        for name, lock in list(self._locked.items()):
            if unit in (None, name):
                lock.ending.set()
                await lock.ended.wait()

    def _members(self, unit: str) -> list[Instance]:
        manager = self._manager
        if not manager.registry.owns(unit):
            raise OperationError("conflict", f"{unit} is not this host's; apply again")
        manager.registry.require_all_known(unit.partition("/")[0])
        starting = (i for i in manager.registry.loaded.values() if not (i.stored or i.row.scratch))
        return [
            *map(manager.registry.load, _rows(manager, unit)),
            *(each for each in starting if manager.registry.unit_of(each.row) == unit),
        ]

    def _lock_of(self, unit: str) -> _MigrationLock:
        lock = self._locked.get(unit)
        if lock is None or lock.ending.is_set() or not lock.is_complete:
            message = f"{unit} is no longer held for its move; apply again"
            raise OperationError("unavailable", message)
        return lock

    async def _stop(self, instance: LockedInstance) -> None:
        manager, deadline = self._manager, time.monotonic() + _SENDING_SECONDS
        if vm := instance.vm:
            await capture.drain(instance, vm)
            async with self._saving:
                await sleep.sleep(manager, instance, vm, sleep.FOR_SHUTDOWN)
        while any(
            action.state == "dispatching" and not action.in_guest
            for action in manager.ledger.open_of(instance.row.id)
        ):
            if time.monotonic() > deadline:
                message = f"{instance.row.name} waits for a service to answer; apply again later"
                raise OperationError("conflict", message)
            await asyncio.sleep(0.1)
        async with self._saving:
            await exports.bring_up_to_date(manager, instance, FOR_MOVE)

    async def _unlock_later(self, unit: str, lock: _MigrationLock, operator: bytes) -> None:
        while not lock.ending.is_set() and apply_lock.holder() == operator:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lock.ending.wait(), _POLL_SECONDS)
        async with self._transferring:
            del self._locked[unit], self._manager.registry.migrating[unit]
            await lock.locks.aclose()
            lock.ended.set()
        await shutdown.resume(self._manager)


async def give_away(manager: InstanceManager, owners: Mapping[str, str]) -> None:
    """Commit the new owners of units. The ledger must be frozen, and their VMs stopped."""
    manager.registry.hand_over(owners)
    for instance in list(manager.registry.loaded.values()):
        if owner := owners.get(manager.registry.unit_of(instance.row) or ""):
            instance.erased, instance.moved_to = True, owner
    failpoints.reach("move.ceded")
    await finish(manager)


async def finish(manager: InstanceManager) -> None:
    """Set aside the files of the units that were given away. Each start repeats this."""
    owners, here = manager.registry.handovers.owners, manager.release.host.host
    gone = {unit: to for unit, to in owners.items() if to != here}
    if not gone:
        return
    rows = []
    for count, row in enumerate(manager.database.instances(), 1):
        if not row.scratch and (to := gone.get(manager.registry.unit_of(row) or "")):
            rows.append((row, to))
        if count % 100 == 0:
            await asyncio.sleep(0)
    manager.storage.departed.mkdir(exist_ok=True)
    # Forks go first, because their unit is known only through their parent.
    for row, owner in sorted(rows, key=lambda entry: (not entry[0].forked_from, -entry[0].created)):
        aside = manager.storage.departed / row.id
        if (manager.storage.instances / row.id).exists():
            manager.storage.discard(aside)
            (manager.storage.instances / row.id).rename(aside)
            await asyncio.to_thread(files.sync, manager.storage.instances)
        manager.ready.drop(row.id)
        store_inventory.forget(manager, row.id)
        await manager.ledger.drop(row.id)
        await manager.database.forget_instance(row.id)
        manager.audit.record(row, "depart", audit.Entry(f"to {owner}"))
    # An erasure or an expiry on the next owner does not reach this host's audit trail.
    await anonymization.purge(manager.audit, manager.ledger)


def _rows(manager: InstanceManager, unit: str) -> Iterator[InstanceRow]:
    tenant, agent, _ = split_name(unit)
    rows = manager.database.instances_of(tenant, agent)
    return (row for row in rows if not row.scratch and manager.registry.unit_of(row) == unit)
