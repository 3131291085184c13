"""One backup round, which uploads each changed instance and deletes what no backup needs."""

import asyncio
import contextlib
import time
from collections.abc import Container
from pathlib import Path

import msgspec

from fleetspec.contract.actions import UNSENT
from fleetspec.contract.control import FOR_BACKUP
from fleetspec.contract.host import fingerprint
from fleetspec.contract.record import Record
from fleetspec.scheduler.backup import collector, log_tail, records, salvage
from fleetspec.scheduler.backup.bucket import PART_BYTES, Bucket
from fleetspec.scheduler.backup.records import BLOBS, NAMES, USES, Contents
from fleetspec.scheduler.lifecycle.garbage import ACTIONS
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.migration.exports import Export
from fleetspec.scheduler.snapshots import blobs
from fleetspec.scheduler.state.agenda import NEVER, NEXT_ROUND, Agenda
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.storage import new_id

_RECEIPT = "backup.json"
AT_ONCE = 8  # instances, each of which makes its requests in order

_FAILURES_IN_A_ROW = 5
# Raising this has every record written once more. From edition 2 on, a record lists its blobs.
_RECORD_EDITION = 2
# The row's fields that are newer than that edition. A signature leaves them out while they are
# unset, or an upgrade would back up every instance again.
_LATER_FIELDS = (
    *("crashes", "owes_prepare", "trial_notice"),
    *("held_in", "labels", "choices", "expires", "sandbox", "pauses"),
    *("cold", "log_index", "log_jumps"),
)


class _Receipt(Record, frozen=True, kw_only=True):
    """A file in an instance's directory that says what the bucket has of the instance."""

    format: int = 1
    signature: str = ""
    blobs: frozenset[str] = frozenset()
    serial: int = 0  # of the last export that this storage began to send; 0 if that is unknown


class Round:
    def __init__(
        self,
        manager: InstanceManager,
        bucket: Bucket,
        blob_collector: collector.Collector,
        recorded: Container[str] | None,
        present_blobs: set[str],
    ) -> None:
        """`recorded` has the ids of the bucket's records, in a round that checks for each."""
        self._manager, self._bucket, self._collector = manager, bucket, blob_collector
        self._name = manager.release.host.host
        self._recorded, self._blobs = recorded, present_blobs
        self._needed: set[str] = set()
        self._failures: list[str] = []
        self._in_a_row = 0
        # Only waiting for the bucket overlaps. Checkpoints take slots that sleeps need, the claims
        # are one object, and a large file takes much memory and bandwidth.
        self._saving, self._sending_blobs = asyncio.Lock(), asyncio.Lock()
        self._sending_large_file = asyncio.Lock()

    async def run(self, agenda: Agenda) -> None:
        """Back up every instance that is due. The failure of one does not stop the others."""
        await agenda.visit(NEXT_ROUND, self._attempt, AT_ONCE)
        if failures := self._failures:
            more = f" (and {len(failures) - 1} more)" if failures[1:] else ""
            raise OperationError("failed", min(failures) + more)
        await self._collector.collect(self._bucket, self._name, self._needed)

    async def _attempt(self, row: InstanceRow) -> float:
        if row.scratch:
            return NEVER
        await self._manager.slots.lull()
        await asyncio.sleep(0)
        self._manager.registry.require_membership()
        instance = self._manager.registry.load(row)
        try:
            await self._back_up(instance)
            self._in_a_row = 0
        except (OperationError, OSError, ValueError) as error:
            if not instance.erased:
                self._failures.append(f"{row.name}: {describe(error)}")
                self._in_a_row += 1
                if self._in_a_row >= _FAILURES_IN_A_ROW:
                    await self._bucket.list(USES)  # raises, if it is the store that fails
                    self._in_a_row = 0
            return NEXT_ROUND
        # A reload may declare an instance again without changing its row.
        return NEXT_ROUND if instance.row.state == "awake" or not instance.declared else NEVER

    async def _back_up(self, instance: Instance) -> None:
        manager, receipt = self._manager, _read_receipt(instance.directory)
        is_recorded = self._recorded is None or instance.row.id in self._recorded
        is_intact = is_recorded and receipt.blobs <= self._blobs
        is_current = is_intact and receipt.signature == self._signature(instance)
        if instance.declared and (instance.row.state == "awake" or not is_current):
            await self._refuse_to_replace_a_later_backup(instance, receipt)
            if not is_intact:  # Only this round knows that, and a later one must still repair it.
                receipt = msgspec.structs.replace(receipt, signature="")
                await _write_receipt(instance, receipt)
            async with self._saving, manager.lock_to_save(instance, fetch=False) as locked:
                await exports.bring_up_to_date(manager, locked, FOR_BACKUP)
                async with instance.write_log.lock:  # The signature names its merged files.
                    await asyncio.to_thread(instance.write_log.merge, instance.vault().key)
                signature = self._signature(instance)
                export = await exports.pack(manager, instance, FOR_BACKUP)
            has_all_blobs = receipt.blobs <= bundles.sources(manager, export.bundles).keys()
            if salvage.has_gaps(export) or not has_all_blobs:
                key = instance.vault().key
                export = await salvage.completed(manager, self._bucket, export, key, self._blobs)
            if export.row.cold and salvage.lacks_head(export):
                raise OperationError("damaged", f"it is cold, and {salvage.NO_COPY}")
            async with self._sending_blobs:
                needs = await self._send_blobs(export)
            serial = max(receipt.serial + 1, time.time_ns())
            # Written first, so that no crash leaves the bucket ahead of this storage.
            await _write_receipt(instance, msgspec.structs.replace(receipt, serial=serial))
            receipt = _Receipt(signature=signature, blobs=needs, serial=serial)
            await self._send(instance, export, receipt)
            await _write_receipt(instance, receipt)
        self._needed |= receipt.blobs
        self._collector.note(instance.row.id, receipt.blobs)

    async def _refuse_to_replace_a_later_backup(
        self, instance: Instance, receipt: _Receipt
    ) -> None:
        found = await records.read(self._bucket, instance.row.id) if receipt.serial else None
        if found is None or found[0].tenure != instance.row.tenure:
            return
        if records.contents_of(found[0], instance.vault().key).serial > receipt.serial:
            raise OperationError(
                "conflict",
                "its backup is later than this host's storage, which may be an older copy. To get "
                f"the backup, empty the volume and run `fleetspec host recover {self._name}`. To "
                f"replace the backup, delete {instance.directory / _RECEIPT}",
            )

    def _signature(self, instance: Instance) -> str:
        """Return a digest of all that a recovery would restore."""
        row = instance.row
        saved = [(c.info.id, c.info.pinned) for c in self._manager.database.checkpoints(row.id)]
        settled = msgspec.structs.replace(row, used=0.0, stored_bytes=0, drill=None, problems={})
        fields = msgspec.to_builtins(settled)
        fields = {name: v for name, v in fields.items() if v or name not in _LATER_FIELDS}
        payloads = self._manager.storage.instances / row.id / ACTIONS
        ledger = self._manager.ledger.stamp(row.id), payloads.exists() and files.stamp(payloads)
        where = self._bucket.identity, self._name
        later = [
            *instance.write_log.names,
            *([NAMES] if self._manager.release.host.failover else ()),
        ]
        return fingerprint((_RECORD_EDITION, where, fields, saved, ledger, *later))

    async def _send_blobs(self, export: Export) -> frozenset[str]:
        sources = bundles.sources(self._manager, export.bundles)
        if not sources.keys() <= self._needed:
            await collector.claim(self._bucket, self._name, set(sources))
        for name in sources.keys() - self._blobs:
            with self._manager.storage.temporary_directory() as scratch:
                await asyncio.to_thread(blobs.seal, *sources[name], scratch / name)
                await self._bucket.upload(f"{BLOBS}/{name}", scratch / name)
            self._blobs.add(name)
        return frozenset(sources)

    async def _send(self, instance: Instance, export: Export, receipt: _Receipt) -> None:
        """Upload the files, the export and the record in that order, and then delete old files."""
        bucket, prefix = self._bucket, records.objects_of(instance.row.id)
        name = f"parcel-{new_id()}"
        keys = instance.vault().key, exports.wrapped_key(instance)
        present = await bucket.list(prefix)
        for file in set(export.files) - present:
            path = instance.directory / file
            is_large = path.stat().st_size > PART_BYTES
            async with self._sending_large_file if is_large else contextlib.nullcontext():
                await bucket.upload(f"{prefix}/{file}", path)
        await bucket.put(f"{prefix}/{name}", exports.seal(export, keys[0]))
        packed = {action.id for action in export.actions if action.state not in UNSENT}

        def edit(contents: Contents) -> Contents:
            if instance.erased:
                raise OperationError("unknown", "it is gone")
            later = tuple(action for action in contents.actions if action.id not in packed)
            return Contents(
                row=export.row,
                export=name,
                actions=later,
                serial=receipt.serial,
                log_last=max(contents.log_last, export.log_last),
            )

        kept = await records.change(bucket, self._manager, export.row, keys, edit, receipt.blobs)
        later = tuple(action.id for action in kept.actions)
        for file in present - set(export.files):
            if not (Path(file).name.startswith(later) or log_tail.is_beyond(file, export.log_last)):
                await bucket.delete(f"{prefix}/{file}")


async def _write_receipt(instance: Instance, receipt: _Receipt) -> None:
    path = instance.directory / _RECEIPT
    await asyncio.to_thread(files.replace, path, msgspec.json.encode(receipt))


def was_uploaded(manager: InstanceManager, instance_id: str) -> bool:
    return bool(_read_receipt(manager.storage.instances / instance_id).signature)


def _read_receipt(directory: Path) -> _Receipt:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((directory / _RECEIPT).read_bytes(), type=_Receipt)
    return _Receipt()
