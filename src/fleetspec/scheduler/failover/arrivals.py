"""Gives the instances of units that were taken over their rows, and leaves them cold.

One that is asked for is looked up by its name or id. The others are found by reading every record,
and only that proves that a name is new.
"""

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import msgspec

from fleetspec.contract import instance_keys, users
from fleetspec.contract.names import split_name
from fleetspec.contract.transit import Shipment
from fleetspec.scheduler.backup import loss, record_search, records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.record_search import Found
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.failover.progress import Progress
from fleetspec.scheduler.lifecycle import reconciliation, shutdown
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination, exports
from fleetspec.scheduler.snapshots.layers import LAYERS
from fleetspec.scheduler.snapshots.vault import KEY, PACKS, SNAPSHOTS
from fleetspec.scheduler.state.rows import InstanceRow, instance_name
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError, describe, harmless
from fleetspec.scheduler.system.tasks import for_each, uninterrupted

log = logging.getLogger(__name__)

_READERS = 16
_AT_ONCE = 4
_RETRY_SECONDS = 30
_PATIENCE_SECONDS = 90  # of a request for a name that is not known yet

_Name = tuple[str, str, str]


class _Search(NamedTuple):
    units: frozenset[str]
    ids: dict[_Name, tuple[float, str]]  # the newest instance of each name, and when it was made


class Arrivals:
    def __init__(self, manager: InstanceManager, backup: Backup, progress: Progress) -> None:
        self._manager, self._backup, self._progress = manager, backup, progress
        self._search = _Search(frozenset(), {})  # the last that could read every record
        self._locks = weakref.WeakValueDictionary[_Name, asyncio.Lock]()
        self._wanted = 0  # the requests that wait for an arrival
        self._renamed: tuple[object, object, dict[str, str]] = (None, None, {})
        self.failure: str | None = None

    def tenants(self) -> set[str]:
        return self._progress.arriving_tenants

    async def by_name(self, tenant: str, agent: str, key: str) -> None:
        manager, name = self._manager, (tenant, agent, key)
        declared = manager.release.agents.get((tenant, agent))
        if declared is None or manager.database.named(*name):
            return
        unit, pending = declared.config.unit(key), self._arriving()
        # A fork is in its parent's unit, which its own key does not show.
        units = pending.keys() if users.is_fork_key(key) else pending.keys() & {unit}
        if not units:
            return
        self._wanted += 1
        try:
            bucket = await self._bucket()
            if not units <= self._search.units:
                hinted = [
                    await self._read(bucket, each) async for each in self._hints(bucket, name)
                ]
                for found in sorted(filter(None, hinted), key=lambda each: -each.row.created):
                    await self._bring(bucket, found)
                if manager.database.named(*name):
                    return
        finally:
            self._wanted -= 1
        await self._await_search(set(units))
        if known := self._search.ids.get(name):
            await self._bring(bucket, await self._read(bucket, known[1]))

    async def by_id(self, tenant: str, instance_id: str) -> None:
        if exports.ID.fullmatch(instance_id) and not self._manager.database.instance(instance_id):
            bucket = await self._bucket()
            await self._bring(bucket, await self._read(bucket, instance_id))

    async def list_forever(self) -> None:
        manager = self._manager
        while True:
            await asyncio.sleep(1)
            if self._progress.state.arriving and manager.registry.membership == "member":
                try:
                    await self._list_all()
                    self.failure = None
                except (OperationError, OSError) as error:
                    self.failure = harmless(describe(error))
                    log.error("not all that this host took over is listed: %s", self.failure)
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _list_all(self) -> None:
        manager, bucket, arriving = (
            self._manager,
            await self._bucket(),
            self._progress.state.arriving,
        )
        units, failures = frozenset(self._arriving()), list[str]()
        if not units <= self._search.units:
            self._search = _Search(units, await self._read_all(bucket))

        async def bring(instance_id: str) -> None:
            await self._give_way()
            try:
                await self._bring(bucket, await self._read(bucket, instance_id))
            except OperationError as error:
                if error.code == "unavailable":
                    raise
                failures.append(_unreadable(instance_id, error))

        ids = manager.database.lacking([each for _, each in self._search.ids.values()])
        await for_each(ids, bring, _AT_ONCE)
        if failures:
            raise OperationError("damaged", failures[0])
        left = self._progress.state.arriving.items() - arriving.items()
        self._progress.commit(arriving=dict(sorted(left)))
        self._search = _Search(frozenset(), {})
        manager.registry.hand_over({})  # Schedules start again for a new release.
        for lost in set(arriving.values()):
            self._backup.recover_costs(lost)
        manager.tasks.spawn(reconciliation.follow_release(manager))
        manager.tasks.spawn(shutdown.resume(manager))

    async def _read_all(self, bucket: Bucket) -> dict[_Name, tuple[float, str]]:
        ids, pending = dict[_Name, tuple[float, str]](), self._arriving()

        async def read(instance_id: str) -> None:
            await self._give_way()
            try:
                found = await self._read(bucket, instance_id)
            except OperationError as error:
                text = (
                    str(error) if error.code == "unavailable" else _unreadable(instance_id, error)
                )
                raise OperationError(error.code, text) from None
            if found and (found.row.forked_from or self._unit_of(found.row) in pending):
                name, made = self._name_of(found.row), (found.row.created, instance_id)
                ids[name] = max(made, ids.get(name, made))

        async for page in bucket.pages(records.RECORDS):
            await for_each(self._manager.database.lacking(e.name for e in page), read, _READERS)
        return ids

    async def _give_way(self) -> None:
        """Let the instances that callers wait for arrive and wake first."""
        await self._manager.slots.lull()
        for _ in range(100):
            if not (self._wanted or self._backup.fetches):
                return
            await asyncio.sleep(0.1)

    async def _await_search(self, units: set[str]) -> None:
        for _ in range(10 * _PATIENCE_SECONDS):
            if units & self._arriving().keys() <= self._search.units:
                return
            await asyncio.sleep(0.1)
        self._manager.registry.require_all_known()

    async def _bring(self, bucket: Bucket, found: Found | None) -> None:
        """Give an instance its row, if its unit is arriving and it has none, after its parent."""
        database = self._manager.database
        if found is None:
            return
        row, name = found.row, self._name_of(found.row)
        if row.forked_from and not database.instance(row.forked_from):
            await self._bring(bucket, await self._read(bucket, row.forked_from))
            if not database.instance(row.forked_from):
                return
        async with self._locks.setdefault(name, asyncio.Lock()):
            unit = self._unit_of(row) or ""
            lost = self._arriving().get(unit)
            if lost and not (database.instance(row.id) or database.named(*name)):
                await uninterrupted(self._enter(bucket, found, unit, lost))

    async def _enter(self, bucket: Bucket, found: Found, unit: str, lost: str) -> None:
        manager, instance_id = self._manager, found.row.id
        manager.registry.require_membership()
        manager.require_space(f"taking over {found.row.name}", manager.reserve() // 2)
        taken = await loss.take_record(manager, bucket, found)
        failpoints.reach("failover.recorded")
        shipment = Shipment(unit=unit, instance=instance_id, key=found.keys[1], parcel=taken.sealed)
        export = destination.open_shipment(manager, shipment)
        # Without a row, the directory is garbage after a crash.
        directory = manager.storage.instances / instance_id
        instance = Instance(manager.registry, export.row, directory, stored=False)

        def prepare() -> None:
            for part in (SNAPSHOTS, PACKS, LAYERS):
                (directory / part).mkdir(parents=True)
            files.replace(directory / KEY, found.keys[1])
            destination.write_manifests(instance, export)
            files.sync(directory.parent)

        manager.storage.discard(directory)
        await asyncio.to_thread(prepare)
        large = {name for checkpoint in export.checkpoints for name in checkpoint.artifacts}
        small = (taken.payloads | set(export.files) - large) & taken.present
        prefix = records.objects_of(instance_id)
        names = filter(exports.FILE.fullmatch, sorted(small))
        await bucket.download_all({f"{prefix}/{name}": directory / name for name in names})
        head = instance.vault().read_manifest(export.head) if export.head else None
        export, changes = await loss.account_for(
            manager, bucket, instance, export, taken, head, lost
        )
        changes |= {"key": self._name_of(export.row)[2], "sleep": None, "sleep_bytes": 0}
        changes |= {"cold": export.head, "restored": export.head, "stored_bytes": 0}
        if head:
            changes |= {"state": "asleep" if head.template else "stopped", "since": head.created}
            changes["log_index"] = head.log.index
        else:
            changes |= {"state": "new", "disk": None}
        row = msgspec.structs.replace(export.row, **changes)
        manager.registry.require_membership()
        if not manager.registry.owns(unit):
            raise OperationError("unavailable", f"{unit} has been taken over again")
        await destination.enter(manager, msgspec.structs.replace(export, row=row))

    async def _bucket(self) -> Bucket:
        self._manager.registry.require_membership()
        return await self._backup.bucket()

    async def _hints(self, bucket: Bucket, name: _Name) -> AsyncIterator[str]:
        for directory in self._name_directories(*name):
            for instance_id in filter(exports.ID.fullmatch, sorted(await bucket.list(directory))):
                yield instance_id

    def _name_directories(self, tenant: str, agent: str, key: str) -> Iterator[str]:
        config = self._manager.release.agents[tenant, agent].config
        keys = (key,) if config.per_user else instance_keys.aliases(key)
        for tenant_key in self._manager.registry.keyrings[tenant].by_id.values():
            for each in (agent, *config.renamed_from):
                for alias in keys:
                    yield records.name_directory(tenant_key, instance_name(tenant, each, alias))

    async def _read(self, bucket: Bucket, instance_id: str) -> Found | None:
        """A lost host's record that is under no key of its tenant's raises, and is not skipped."""
        lost = set(self._progress.state.arriving.values())
        return await record_search.open_record(self._manager, bucket, instance_id, lost)

    def _arriving(self) -> dict[str, str]:
        """Return each arriving unit's lost host, under the names of the current release."""
        release, state = self._manager.release, self._progress.state
        if self._renamed[0] is release and self._renamed[1] is state:
            return self._renamed[2]
        found: dict[str, str] = {}
        self._renamed = (release, state, found)
        for unit, lost in state.arriving.items():
            tenant, name, key = split_name(unit)
            if agent := reconciliation.agent_named(release, tenant, name):
                current = key if agent.per_user else instance_keys.current(key, agent.keys)
                found[instance_name(tenant, agent.name, current)] = lost
        return found

    def _unit_of(self, row: InstanceRow) -> str | None:
        return record_search.unit_of(self._manager, row, {})

    def _name_of(self, row: InstanceRow) -> _Name:
        return row.tenant, *reconciliation.new_name(row, self._manager.release)


def _unreadable(instance_id: str, error: OperationError) -> str:
    record = f"{records.RECORDS}/{instance_id}"
    return f"the backup {instance_id} ({error}); repair it, or give it up by deleting {record}"
