"""The calls that move instances between hosts, back them up and recover them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from aiohttp import web

from fleetspec.contract import transit
from fleetspec.contract.control import Erased, Nothing, Target
from fleetspec.scheduler.backup import abandoned, host_recovery, membership
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.control import downloads
from fleetspec.scheduler.lifecycle import shutdown
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import completion, destination, leftovers, source
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit

if TYPE_CHECKING:
    from fleetspec.scheduler.failover.service import Failover


class MigrationCalls:
    def __init__(
        self, manager: InstanceManager, backup: Backup, failover: Callable[[], "Failover | None"]
    ) -> None:
        self._manager, self._backup, self._failover = manager, backup, failover
        self.departures = source.Departures(manager)

    async def depart(self, departure: transit.Departure) -> list[str]:
        self._manager.registry.require_membership()
        work = self.departures.lock if departure.final else self.departures.prepare
        return await work(departure.unit)

    async def pack(self, landing: transit.Landing) -> list[transit.Shipment]:
        return await self.departures.pack(landing)

    async def expect(self, shipment: transit.Shipment) -> list[str]:
        return await destination.expect(self._manager, shipment)

    async def send_cargo(self, request: web.Request) -> web.StreamResponse:
        async with self.departures.cargo(request.query["instance"], request.query["item"]) as path:
            return await downloads.send(request, path)

    async def receive_cargo(self, request: web.Request) -> web.StreamResponse:
        names = (request.query[name] for name in ("unit", "instance", "item"))
        path = destination.incoming_path(self._manager, *names)
        await files.receive(path, request.content.iter_any())
        return web.Response(body=b"{}")

    async def land(self, landing: transit.Landing) -> None:
        await destination.land(self._manager, landing)

    async def cede(self, cession: transit.Cession) -> None:
        await self.departures.transfer(cession.unit, cession.to)
        await self._publish_units()

    async def take(self, request: transit.Unit) -> None:
        if self._failover():
            await self._publish_units()  # A claim on the unit would come first.
            self._manager.registry.require_membership()
        await destination.take(self._manager, request.unit)
        await self._publish_units()

    async def answer_peer(self, question: transit.PeerQuestion) -> transit.PeerAnswer:
        failover = self._failover() if question.wants_promise else None
        owners = completion.known_owners(self._manager, question)
        return transit.PeerAnswer(owners=owners, promises=bool(failover and failover.promise()))

    async def let_go(self, request: transit.Unit) -> None:
        await self.departures.unlock(request.unit)

    async def settle(self, settlement: transit.Settlement) -> None:
        manager = self._manager
        await self._require_no_failover(settlement.failovers)
        await destination.settle(manager, settlement.failovers)
        if failover := self._failover():
            failover.forget_takeovers()
        for directory in (manager.storage.arriving, manager.storage.departed):
            manager.storage.discard(directory)
        self._backup.is_wanted = True

    async def erase_copies(self, target: Target) -> Erased:
        local = await leftovers.erase(self._manager, target.instance)
        remote = await self._backup.erase_given_up(target.instance)
        names, unreached = local.names + remote.names, local.unreached + remote.unreached
        return Erased(names=names, unreached=unreached)

    async def forget_bucket(self, bucket: transit.EarlierBucket) -> bool:
        async with self._backup.busy:
            is_known = self._backup.forget_bucket(bucket.identity)
        if is_known:
            self._manager.audit.record(None, "forget-bucket", audit.Entry(bucket.identity))
        return is_known

    async def check_backup(self, _: Nothing) -> None:
        await self._backup.bucket()

    async def back_up(self, _: Nothing) -> transit.BackupStatus:
        await self._backup.bucket()
        await self._backup.back_up(whole=True)
        status = self._backup.status()
        assert status is not None
        return status

    async def given_up(self, declared: transit.Declared) -> list[transit.GivenUp]:
        async with self._backup.busy:
            return await abandoned.find(self._manager, await self._bucket_as_member(), declared)

    async def prune_backups(self, pruning: transit.Pruning) -> list[transit.GivenUp]:
        async with self._backup.busy:
            bucket = await self._bucket_as_member()
            erased = await abandoned.erase(self._manager, bucket, pruning.ids, pruning)
            self._backup.forget_given_up(pruning.ids)
            return erased

    async def fence(self, loss: transit.Loss) -> None:
        async with self._manager.audit.operation(None, "fence") as entry:
            entry.detail = f"{loss.host} is declared lost"
            await membership.declare_lost(await self._backup.bucket(), loss.host)

    async def recover(self, recovery: transit.Recovery) -> list[transit.Recovered]:
        await self._require_no_failover(recovery.failovers)
        # A backup round during the recovery would give up the blobs that it has claimed.
        async with self._backup.busy, self._manager.audit.operation(None, "recover") as entry:
            await self._backup.finish_erasures()  # so that nothing erased comes back
            bucket = await self._backup.bucket()
            found = await host_recovery.recover(self._manager, bucket, recovery)
            self._backup.recover_costs(recovery.host)
            entry.detail = f"{sum(not each.failure for each in found)} from {recovery.host}"
        return found

    async def vouch(self, vouch: transit.Vouch) -> None:
        """A returned host gives up what others now own, and is trusted with the rest."""
        manager = self._manager
        async with self._backup.busy, manager.audit.operation(None, "vouch") as entry:
            entry.detail = f"it was {manager.registry.membership}"
            await self._backup.ask_standing()
            if manager.registry.membership == "lost" and not vouch.as_lost:
                raise OperationError("conflict", "it has just learnt that it is lost; apply again")
            if vouch.taken:
                await self._set_aside(vouch.taken)
            is_lost = manager.registry.membership == "lost"
            for row in manager.database.instances() if is_lost else ():
                # A recovery that failed halfway may have taken its record.
                async with manager.lock(manager.registry.load(row), fetch=False) as instance:
                    await instance.commit(tenure=destination.next_epoch(row.tenure))
            self._backup.membership.vouch()
        if failover := self._failover():
            await failover.renew()

    async def _bucket_as_member(self) -> Bucket:
        """A host that was declared lost is wrong about what it owns."""
        bucket = await self._backup.bucket()
        await self._backup.membership.ask(bucket)
        self._manager.registry.require_membership()
        return bucket

    async def _set_aside(self, taken: dict[str, str]) -> None:
        manager = self._manager
        if unsaved := await shutdown.save_all(manager):
            name, cause = min(unsaved.items())
            raise OperationError("conflict", f"{name} still runs ({cause}); reboot this host first")
        await leftovers.set_aside(manager, taken)

    async def _require_no_failover(self, seen: int) -> None:
        """A plan that was made before a failover is wrong about who owns what."""
        if failover := self._failover():
            await failover.renew()
        if self._manager.registry.failovers != seen:
            raise OperationError("conflict", "a failover has happened since the plan; apply again")

    async def _publish_units(self) -> None:
        """If this host is lost next, its lease must say which units it has."""
        if (failover := self._failover()) and not await failover.renew():
            message = "its host lease was not renewed, so the move ends once the bucket answers"
            raise OperationError("failed", message)
