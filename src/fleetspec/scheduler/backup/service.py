"""The scheduler's interface to backups. Of an agent's work, only `replicate` waits for them."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterator

import msgspec

from fleetspec.contract.actions import Action
from fleetspec.contract.control import Erased
from fleetspec.contract.record import Record
from fleetspec.contract.transit import POLL_SECONDS, BackupStatus
from fleetspec.scheduler.backup import abandoned, costs, records, uploads
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.collector import Collector
from fleetspec.scheduler.backup.erasures import Erasures
from fleetspec.scheduler.backup.membership import Membership
from fleetspec.scheduler.backup.records import Contents
from fleetspec.scheduler.lifecycle import garbage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError, describe, harmless
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.telemetry.alerts import WHOLE_HOST

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60
_MEASURE_SECONDS = 6 * 3600  # A measurement lists every object of the fleet.


class _Progress(Record, frozen=True, kw_only=True):
    format: int = 1
    bucket: str = ""  # the one that is known to honour conditional writes
    unquotes_etags: bool = False  # what the test of that bucket found
    began: float | None = None  # when the last complete round began
    lost: frozenset[str] = frozenset()  # hosts whose records of cost are yet to be recovered


class Backup:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._path = manager.storage.root / "backup.json"
        self._erasures = Erasures(manager)
        self._measured = -math.inf
        self._progress = _Progress()
        with contextlib.suppress(OSError, ValueError):
            self._progress = msgspec.json.decode(self._path.read_bytes(), type=_Progress)
        self._failure: str | None = None
        self._bucket: Bucket | None = None
        self._collector = Collector()
        self._tried = 0.0
        self.is_wanted = False  # A round is wanted before `every` is up.
        self.busy = asyncio.Lock()
        self.membership = Membership(manager)
        manager.hooks.backup = self
        manager.hooks.reload.append(self.following)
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
        yield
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
            if self.is_wanted or (is_due and has_rested):
                await self.back_up()

    async def back_up(self) -> None:
        manager = self._manager
        async with self.busy:
            began = self._tried = time.time()
            self.is_wanted = False
            try:
                bucket = await self.bucket()
                progress = msgspec.structs.replace(self._progress, began=began)
                await self.membership.ask(bucket)
                manager.registry.require_membership()
                await self._erasures.finish(bucket)
                await uploads.Round(manager, bucket, self._collector).run()
                self._save_progress(progress)
                await self._keep_costs(bucket)
                await self._measure_if_due(bucket)
                self._failure = None
            except (OperationError, OSError) as error:
                is_news, self._failure = not self._failure, harmless(describe(error))
                log.error("the backup failed: %s", self._failure)
                if is_news:
                    manager.alert("backup failed", WHOLE_HOST, self._failure)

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
        await records.change(bucket, manager.release.host.host, row, keys, edit)
        # A recovery declares the loss and then reads the records, so one side sees the other.
        await self.membership.ask(bucket)
        manager.registry.require_membership()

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

    async def _keep_costs(self, bucket: Bucket) -> None:
        if self._progress.lost:
            for host in self._progress.lost:
                await costs.recover(self._manager, bucket, host)
            self._save_progress(msgspec.structs.replace(self._progress, lost=frozenset()))
        await costs.upload(self._manager, bucket)

    async def _measure_if_due(self, bucket: Bucket) -> None:
        """Measure the bucket for `cost`. A failure keeps the last size, and fails no backup."""
        if time.monotonic() - self._measured >= _MEASURE_SECONDS:
            try:
                await costs.forget_old(bucket)
                self._manager.metering.measured_bucket(await bucket.size())
                self._measured = time.monotonic()
            except OperationError as error:
                log.warning("the bucket's size was not measured: %s", error)

    def _save_progress(self, progress: _Progress) -> None:
        self._progress = progress
        with contextlib.suppress(OSError):
            files.replace(self._path, msgspec.json.encode(progress), durable=False)
