"""Leaves long sleepers in the bucket alone, and fetches them when they are needed."""

import asyncio
import functools
import logging
import time

from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.backup import collector, records, salvage
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import garbage, restore, states, usage, verification
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.migration.exports import Export
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.state.agenda import NEVER, NEXT_ROUND, Agenda
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe

log = logging.getLogger(__name__)

_TRIES = 3


class ColdTier:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._agendas: dict[tuple[str, str], tuple[object, Agenda]] = {}
        self._installing = asyncio.Lock()
        self.failure: str | None = None  # the first of the last round

    async def sort(self, bucket: Bucket) -> None:
        """Put each instance in its tier. No backup round may run meanwhile."""
        manager, agendas, self.failure = self._manager, {}, None
        release = manager.release
        for name, agent in release.agents.items():
            after = agent.config.suspend.cold_after
            if after or (manager.database.counts.cold and not release.host.failover):
                known = self._agendas.get(name)
                is_same = known and known[0] == after
                agendas[name] = (
                    after,
                    known[1] if known and is_same else Agenda(manager.database, name),
                )
        self._agendas = dict(agendas)
        if release.applied() is None:
            return  # A rollback may yet bring back a scheduler that has no cold tier.
        for after, agenda in agendas.values():
            await agenda.visit(time.time(), functools.partial(self._visit, bucket, after))

    async def fetch(self, bucket: Bucket, instance: LockedInstance) -> None:
        manager, row = self._manager, instance.row
        assert row.cold is not None
        async with manager.audit.operation(instance, "fetch"):
            saved = manager.database.checkpoints(row.id)
            size = sum(checkpoint.info.stored_bytes for checkpoint in saved)
            manager.require_space(f"fetching {row.name}", manager.reserve() // 2 + 2 * size)
            try:
                export = await _export(manager, bucket, instance)
                await self._install(bucket, export)
                names = {name for each in saved for name in each.artifacts} & set(export.files)
                prefix = records.objects_of(row.id)
                await bucket.download_all({f"{prefix}/{n}": instance.directory / n for n in names})
                failpoints.reach("cold.downloaded")
                head = await verification.read_verified(manager, instance, row.cold)
                await instance.change_tier(**await _unpacked(manager, instance, head))
            finally:
                garbage.sweep(manager, instance)
        manager.tasks.spawn(usage.account(manager, instance))

    async def _visit(self, bucket: Bucket, after: float | None, row: InstanceRow) -> float:
        if row.scratch or row.state not in ("asleep", "stopped") or bool(row.cold) == bool(after):
            return NEVER
        if after and time.time() < row.since + after:
            return row.since + after
        manager = self._manager
        await manager.slots.lull()
        manager.registry.require_membership()
        instance = manager.registry.load(row)
        try:
            if after:
                await _evict(manager, bucket, instance)
            else:
                async with manager.lock_to_save(instance):
                    pass  # Taking the lock fetches it.
        except (OperationError, OSError) as error:
            if not instance.erased:
                self.failure = self.failure or f"{row.name}: {describe(error)}"
                log.warning("%s did not change its tier: %s", row.name, describe(error))
        return NEVER if bool(instance.row.cold) == bool(after) else NEXT_ROUND

    async def _install(self, bucket: Bucket, export: Export) -> None:
        """Install the templates and artifacts that this host lacks, as it may after a failover."""
        manager = self._manager
        if not await asyncio.to_thread(bundles.missing, manager, export.bundles):
            return
        async with self._installing:
            needed = set(bundles.sources(manager, export.bundles))
            await collector.claim(bucket, manager.release.host.host, needed)
            names = await asyncio.to_thread(bundles.missing, manager, export.bundles)
            with (
                manager.storage.temporary_directory() as sealed,
                manager.storage.temporary_directory() as scratch,
            ):
                await bucket.download_all({f"{records.BLOBS}/{n}": sealed / n for n in names})
                await asyncio.to_thread(bundles.install, manager, export.bundles, sealed, scratch)


async def _export(manager: InstanceManager, bucket: Bucket, instance: Instance) -> Export:
    for _ in range(_TRIES):  # A backup round may replace it between two requests.
        if export := await salvage.stored_export(
            manager, bucket, instance.row.id, instance.vault().key
        ):
            return export
    raise OperationError("damaged", f"{instance.row.name} is cold, and {salvage.NO_COPY}")


async def _unpacked(manager: InstanceManager, instance: Instance, head: Manifest) -> states.Changes:
    row = instance.row
    is_restored = row.restored == row.cold  # Its agent is then told of a restore, and not a wake.
    reason = ("restore" if is_restored else "fetch") if row.state == "asleep" else None
    changes = await restore.unpack(manager, instance, head, reason)
    return changes | {"cold": None, "restored": changes.get("sleep") if is_restored else None}


async def _evict(manager: InstanceManager, bucket: Bucket, instance: Instance) -> None:
    row = instance.row
    if not _may_leave(manager, instance):
        return
    export = await salvage.stored_export(manager, bucket, row.id, instance.vault().key)
    head = (
        next((c for c in export.checkpoints if c.info.id == export.head), None) if export else None
    )
    if not (export and head and exports.is_current(row, head.info)):
        return  # The next round backs it up.
    if row.state == "asleep" and head.template is None:
        raise OperationError(
            "damaged", "its backup lacks its memory; see `fleetspec snapshot verify`"
        )
    verified = await _verify(manager, bucket, instance, export)
    failpoints.reach("cold.verified")
    async with manager.lock(instance, fetch=False) as locked:
        now, saved = locked.row, manager.database.checkpoints(row.id)
        is_same = (now.generation, now.since, now.sleep) == (row.generation, row.since, row.sleep)
        is_covered = all(verified.issuperset(checkpoint.artifacts) for checkpoint in saved)
        has_head = any(checkpoint.info.id == head.info.id for checkpoint in saved)
        if not (is_same and is_covered and has_head and _may_leave(manager, locked)):
            return
        async with manager.audit.operation(locked, "evict"):
            restored = head.info.id if row.sleep and row.sleep == row.restored else None
            await locked.change_tier(
                cold=head.info.id, sleep=None, sleep_bytes=0, restored=restored
            )
            failpoints.reach("cold.committed")
            garbage.sweep(manager, locked)
    await usage.account(manager, instance)


def _may_leave(manager: InstanceManager, instance: Instance) -> bool:
    row = instance.row
    is_awaited = row.awaited_calls or row.interrupted or manager.ledger.open_of(row.id)
    is_in_doubt = instance.quarantined or row.problems or any(row.checkpoints_in_use)
    return bool(instance.declared) and not (is_awaited or is_in_doubt or instance.vm)


async def _verify(
    manager: InstanceManager, bucket: Bucket, instance: Instance, export: Export
) -> set[str]:
    """Read back the files that the instance's manifests list, and return their names."""
    vault, expected = instance.vault(), dict[str, str]()
    for checkpoint in manager.database.checkpoints(instance.row.id):
        if checkpoint.info.id in export.manifests:
            expected |= vault.read_manifest(checkpoint.info.id).artifacts
    with manager.storage.temporary_directory() as scratch:
        for name, digest in expected.items():
            stored = f"{records.objects_of(instance.row.id)}/{name}"
            try:
                await bucket.download(stored, scratch / "copy")
                await asyncio.to_thread(digests.require, scratch / "copy", digest)
            except OperationError as error:
                if error.code != "damaged":
                    raise
                await _repair(bucket, instance, name, digest)
    return set(expected)


async def _repair(bucket: Bucket, instance: Instance, name: str, digest: str) -> None:
    """Upload a file again if the host's copy is sound. It raises, so that the next round checks."""
    stored = f"{records.objects_of(instance.row.id)}/{name}"
    await asyncio.to_thread(digests.require, instance.directory / name, digest)
    await bucket.upload(stored, instance.directory / name)
    raise OperationError("damaged", f"{stored} was damaged in the bucket, and was uploaded again")
