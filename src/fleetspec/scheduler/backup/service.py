"""The scheduler's interface to backups. An agent waits only for `replicate` and `fetch`."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Iterator

import msgspec

from fleetspec.contract import transit
from fleetspec.contract.actions import Action
from fleetspec.contract.control import Erased
from fleetspec.contract.record import Record
from fleetspec.contract.transit import POLL_SECONDS, BackupStatus, Declared
from fleetspec.contract.wording import counted
from fleetspec.scheduler.backup import abandoned, costs, log_tail, records, uploads
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.cold_tier import ColdTier
from fleetspec.scheduler.backup.collector import Collector
from fleetspec.scheduler.backup.erasures import Erasures
from fleetspec.scheduler.backup.inventory import Inventory
from fleetspec.scheduler.backup.membership import Membership
from fleetspec.scheduler.backup.records import Contents
from fleetspec.scheduler.lifecycle import garbage
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.snapshots.log_files import Batch
from fleetspec.scheduler.state.agenda import Agenda
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError, describe, harmless, logged
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.telemetry.alerts import WHOLE_HOST

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60
GIVEN_UP_DAYS = 30


class _Progress(Record, frozen=True, kw_only=True):
    format: int = 1
    bucket: str = ""  # the one that is known to honour conditional writes
    unquotes_etags: bool = False  # what the test of that bucket found
    began: float | None = None  # when the last complete round began
    lost: frozenset[str] = frozenset()  # hosts whose records of cost are yet to be recovered
    given_up: dict[str, float] = msgspec.field(default_factory=dict)  # since when, by id


class Backup:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._path = manager.storage.root / "backup.json"
        self._erasures = Erasures(manager)
        self._inventory, self._cold_tier = Inventory(manager), ColdTier(manager)
        self._agenda: Agenda | None = None  # Without one, the next round checks every instance.
        self._recorded: set[str] | None = None  # the bucket's records, until it has done that
        self._blobs: set[str] = set()  # those that the last round left in the bucket
        self._progress = _Progress()
        with contextlib.suppress(OSError, ValueError):
            self._progress = msgspec.json.decode(self._path.read_bytes(), type=_Progress)
        self._failure: str | None = None
        self._bucket: Bucket | None = None
        self._collector = Collector()
        self._tried = 0.0
        self.is_wanted = False  # A round is wanted before `every` is up.
        self._has_restored = False  # since the last round began
        self.fetches = 0  # those under way
        self.busy = asyncio.Lock()
        self.membership = Membership(manager)
        manager.hooks.backup = self
        manager.hooks.reload.append(self.following)
        manager.hooks.warnings.append(self._warnings)
        manager.ledger.watchers["backup"] = lambda each: (
            self._agenda.add(each) if self._agenda else None
        )
        with self.following(manager.release):
            pass
        with contextlib.suppress(OSError):  # A full disk must not keep the scheduler from starting.
            if self._progress.bucket:
                self._erasures.migrate(self._progress.bucket)
            if self._bucket and self._bucket.identity == self._progress.bucket:
                self._erasures.remember(self._bucket)

    @contextlib.contextmanager
    def following(self, release: Release) -> Iterator[None]:
        bucket = Bucket(release, self._manager.storage.artifacts) if release.host.backup else None
        earlier, cold = self._manager.release, self._manager.database.counts.cold
        if cold and not bucket and release is not earlier:
            raise OperationError("conflict", transit.cold_instances_remain(cold))
        yield
        places = [each and each.identity for each in (bucket, self._bucket)]
        if places[0] != places[1]:
            self._inventory = Inventory(self._manager)
        if places[0] != places[1] or bool(release.host.failover) != bool(earlier.host.failover):
            self._agenda = None
        self._erasures.origins = {}  # The release may rename agents, or name another bucket.
        if bucket and self._bucket:
            bucket.uploaded = self._bucket.uploaded
        self._bucket, self._failure = bucket, self._failure if bucket else None

    def status(self) -> BackupStatus | None:
        config, bucket = self._manager.release.host.backup, self._bucket
        if not (config and bucket):
            return None
        began = self._progress.began if self._progress.bucket == bucket.identity else None
        return BackupStatus(
            every=config.every,
            behind=began and time.time() - began,
            failure=self._failure,
            uploaded_bytes=bucket.uploaded,
        )

    async def bucket(self) -> Bucket:
        """Return the bucket. It is tested only once, so that a later outage fails no apply."""
        if (bucket := self._bucket) is None:
            message = "this host has no `backup`; add it, and run `fleetspec apply`"
            raise OperationError("conflict", message)
        if self._progress.bucket != bucket.identity:
            await bucket.require_conditional_writes()
            await self._require_cold_instances(bucket)
            self._erasures.remember(bucket)
            tested = _Progress(bucket=bucket.identity, unquotes_etags=bucket.unquotes_etags)
            self._save_progress(tested)
        bucket.unquotes_etags = self._progress.unquotes_etags
        return bucket

    async def ask_standing(self) -> None:
        with contextlib.suppress(OperationError):  # the next round reports it
            if self._bucket:
                await self.membership.ask(self._bucket)

    async def watch_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.ask_standing()

    async def upload_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            status = self.status()
            if status is None or self._manager.registry.membership != "member":
                continue
            is_due = status.failure or status.behind is None or status.behind >= status.every
            has_rested = time.time() - self._tried >= min(status.every, _RETRY_SECONDS)
            if self.is_wanted or ((is_due or self._has_restored) and has_rested):
                await self.back_up()

    async def back_up(self, *, whole: bool = False) -> None:
        """Run a round for the instances that have changed, or with `whole` for all."""
        manager = self._manager
        async with self.busy:
            began = self._tried = time.time()
            self.is_wanted = self._has_restored = False
            try:
                bucket = await self.bucket()
                await self.membership.ask(bucket)
                manager.registry.require_membership()
                await self._erasures.finish(bucket)
                await self._upload(bucket, whole=whole)
                if self._progress.bucket == bucket.identity:
                    self._save_progress(msgspec.structs.replace(self._progress, began=began))
                await self._keep_costs(bucket)
                await self._erase_given_up(bucket)
                await self._inventory.measure(bucket)
                self._failure = None
            except (OperationError, OSError) as error:
                is_news, self._failure = not self._failure, harmless(describe(error))
                log.error("the backup failed: %s", self._failure)
                if is_news:
                    manager.alert("backup failed", WHOLE_HOST, self._failure)
            else:
                with logged(log):
                    await self._cold_tier.sort(bucket)

    async def replicate(self, instance: Instance, action: Action) -> None:
        if self._bucket is None:
            return
        manager, bucket, row = self._manager, await self.bucket(), instance.row
        for path in (instance.directory / garbage.ACTIONS).glob(f"{action.id}.*"):
            name = f"{records.objects_of(row.id)}/{garbage.ACTIONS}/{path.name}"
            await bucket.upload(name, path)

        def edit(contents: Contents) -> Contents:
            if instance.erased:
                raise OperationError("unknown", f"{row.name} is gone")
            others = (each for each in contents.actions if each.id != action.id)
            return msgspec.structs.replace(contents, actions=(*others, action))

        keys = instance.vault().key, exports.wrapped_key(instance)
        await records.change(bucket, manager, row, keys, edit)
        await self._require_ownership(bucket)

    async def replicate_log(self, instance: Instance, batch: Batch, known: int | None) -> None:
        bucket = await self.bucket()
        await log_tail.add(self._manager, bucket, instance, batch, known)
        if known is None:  # Later batches find the record, which a recovery takes over.
            await self._require_ownership(bucket)

    def note_stores(self, instance_id: str, inventory: bytes) -> None:
        async def note(instance: Instance) -> None:
            def edit(contents: Contents) -> Contents:
                instance.refuse_if_gone()
                return msgspec.structs.replace(contents, inventory=inventory)

            keys = instance.vault().key, exports.wrapped_key(instance)
            await records.change(await self.bucket(), self._manager, instance.row, keys, edit)

        # After a failure, the instance's first backup has the inventory.
        if self._bucket and not uploads.was_uploaded(self._manager, instance_id):
            for instance in self._manager.registry.load_ids([instance_id]):
                self._manager.tasks.spawn(note(instance))

    def note_restore(self) -> None:
        self._has_restored = self._manager.release.host.failover is not None

    async def fetch(self, instance: LockedInstance) -> None:
        self._manager.registry.require_membership()
        self.fetches += 1
        try:
            await self._cold_tier.fetch(await self.bucket(), instance)
        finally:
            self.fetches -= 1

    async def before_erase(self, row: InstanceRow) -> None:
        """Queue the erasure of the instance's backup, which is retried until it succeeds."""
        await asyncio.to_thread(self._erasures.add, row, self._bucket)

    async def after_erase(self, row: InstanceRow) -> list[str]:
        """Describe what is left. The next round erases again, in case an upload was under way."""
        left = self._erasures.unreached(self._bucket)
        try:
            if self._bucket:
                await records.erase(self._bucket, row.id, row.tenure)
        except OperationError as error:
            left.append(f"its backup ({error}); the host tries again at each round")
        return left

    async def erase_given_up(self, name: str) -> Erased:
        """Erases the backups of earlier instances of that name, which no host has."""
        erased = Erased(names=())
        try:
            if self._bucket:
                self._manager.registry.require_membership()
                erased = await abandoned.erase_named(self._manager, self._bucket, name)
        except OperationError as error:
            erased = Erased(names=(), unreached=(f"any given-up backup of it ({error})",))
        earlier = self._erasures.unreached(self._bucket)
        return Erased(names=erased.names, unreached=(*erased.unreached, *earlier))

    def recover_costs(self, lost: str) -> None:
        """Leave this to the next round, so that it delays no instance and outlasts an outage."""
        progress = self._progress
        self._save_progress(msgspec.structs.replace(progress, lost=progress.lost | {lost}))
        self.is_wanted = True

    async def finish_erasures(self) -> None:
        await self._erasures.finish(await self.bucket())

    def forget_bucket(self, identity: str) -> bool:
        is_known = self._erasures.forget(identity, self._bucket)
        if self._progress.bucket == identity:
            self._save_progress(_Progress())
        return is_known

    async def _require_ownership(self, bucket: Bucket) -> None:
        """A recovery declares the loss and then reads the records, so one side sees the other."""
        await self.membership.ask(bucket)
        self._manager.registry.require_membership()

    async def _require_cold_instances(self, bucket: Bucket) -> None:
        """Refuse another bucket, unless the objects were copied there. One instance shows that."""
        database = self._manager.database
        if cold := database.counts.cold:
            example = next(row for row in database.instances() if row.cold)
            if await records.read(bucket, example.id) is None:
                raise OperationError("conflict", transit.cold_instances_remain(cold))

    async def _upload(self, bucket: Bucket, *, whole: bool) -> None:
        blobs, manager = await bucket.list(records.BLOBS), self._manager
        has_gaps = await self._inventory.lacks_a_record(bucket) or not self._blobs <= blobs
        if whole or has_gaps or self._agenda is None:
            self._recorded = await bucket.list(records.RECORDS)
            self._agenda = Agenda(manager.database)
        self._blobs, agenda = set(), self._agenda
        try:
            await uploads.Round(manager, bucket, self._collector, self._recorded, blobs).run(agenda)
        finally:
            self._recorded = None if agenda.has_seen_all else self._recorded
        self._blobs = self._collector.claimed & blobs

    async def _erase_given_up(self, bucket: Bucket) -> None:
        """Note the backups that no instance has any more, and erase them after a month."""
        manager, now = self._manager, time.time()
        known = dict.fromkeys(await self._inventory.given_up(bucket), now) | self._progress.given_up
        known = {each: known[each] for each in manager.database.lacking(known)}
        if due := {each for each, since in known.items() if since < now - GIVEN_UP_DAYS * 86400}:
            await abandoned.erase(manager, bucket, due, Declared())
        if news := len(known.keys() - self._progress.given_up.keys()):
            manager.alert("backups given up", WHOLE_HOST, _given_up_text(news))
        self.forget_given_up(due, known)

    def forget_given_up(self, ids: Collection[str], known: dict[str, float] | None = None) -> None:
        known = self._progress.given_up if known is None else known
        left = {each: since for each, since in known.items() if each not in ids}
        if left != self._progress.given_up:
            self._save_progress(msgspec.structs.replace(self._progress, given_up=left))

    def _warnings(self) -> list[str]:
        found = [_given_up_text(len(self._progress.given_up))] if self._progress.given_up else []
        if failure := self._cold_tier.failure:
            found.append(
                f"an instance did not change its tier, and is tried again: {harmless(failure)}"
            )
        return found

    async def _keep_costs(self, bucket: Bucket) -> None:
        if self._progress.lost:
            for host in self._progress.lost:
                await costs.recover(self._manager, bucket, host)
            self._save_progress(msgspec.structs.replace(self._progress, lost=frozenset()))
        await costs.upload(self._manager, bucket)

    def _save_progress(self, progress: _Progress) -> None:
        self._progress = progress
        with contextlib.suppress(OSError):
            files.replace(self._path, msgspec.json.encode(progress), durable=False)


def _given_up_text(count: int) -> str:
    return (
        f"the bucket has {counted(count, 'backup')} that no instance owns, each of which is erased "
        f"after {GIVEN_UP_DAYS} days; see `fleetspec host prune-backups`"
    )
