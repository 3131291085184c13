"""The calls that move instances between hosts, back them up and recover them."""

import contextlib
import time

from aiohttp import web

from fleetspec.contract import transit
from fleetspec.contract.control import Erased, Nothing, Target
from fleetspec.scheduler.backup import forsaken, recovering, standing
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.control import downloads
from fleetspec.scheduler.lifecycle import closing, journal, reconciling
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.transit import arrivals, departures, leftovers
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.refusal import Refused


class TransitCalls:
    def __init__(self, host: Host, backup: Backup) -> None:
        self._host, self._backup = host, backup
        self._departures = departures.Departures(host)

    async def depart(self, departure: transit.Departure) -> list[str]:
        self._host.require_standing()
        work = self._departures.hold if departure.final else self._departures.prepare
        return await work(departure.unit)

    async def pack(self, landing: transit.Landing) -> list[transit.Shipment]:
        return await self._departures.pack(landing)

    async def expect(self, shipment: transit.Shipment) -> list[str]:
        return await arrivals.expect(self._host, shipment)

    async def send_cargo(self, request: web.Request) -> web.StreamResponse:
        async with self._departures.cargo(request.query["instance"], request.query["item"]) as path:
            return await downloads.send(request, path)

    async def receive_cargo(self, request: web.Request) -> web.StreamResponse:
        names = (request.query[name] for name in ("unit", "instance", "item"))
        await files.receive(arrivals.place_of(self._host, *names), request.content.iter_any())
        return web.Response(body=b"{}")

    async def land(self, landing: transit.Landing) -> Nothing:
        await arrivals.land(self._host, landing)
        return Nothing()

    async def cede(self, cession: transit.Cession) -> Nothing:
        await self._departures.cede(cession.unit, cession.to)
        return Nothing()

    async def take(self, request: transit.Unit) -> Nothing:
        await arrivals.take(self._host, request.unit)
        return Nothing()

    async def let_go(self, request: transit.Unit) -> Nothing:
        await self._departures.let_go(request.unit)
        return Nothing()

    async def settle(self, _: Nothing) -> Nothing:
        host = self._host
        async with host.reloading, host.renaming:
            await arrivals.finish(host)
            host.handovers.commit({})
            host.serve(host.as_applied)
            await reconciling.take_stock(host, host.release)
        for directory in (host.storage.arriving, host.storage.departed):
            host.storage.discard(directory)
        self._backup.is_wanted = True
        return Nothing()

    async def erase_copies(self, target: Target) -> Erased:
        local = await leftovers.erase(self._host, target.instance)
        remote = await self._backup.erase_given_up(target.instance)
        return Erased(
            names=local.names + remote.names, unreached=local.unreached + remote.unreached
        )

    async def forget_bucket(self, bucket: transit.EarlierBucket) -> bool:
        async with self._backup.busy:
            is_known = self._backup.forget_bucket(bucket.identity)
        if is_known:
            journal.record(self._host, None, "forget-bucket", journal.Entry(bucket.identity))
        return is_known

    async def check_backup(self, _: Nothing) -> Nothing:
        await self._backup.bucket()
        return Nothing()

    async def back_up(self, _: Nothing) -> transit.BackupStatus:
        await self._backup.bucket()
        await self._backup.back_up()
        status = self._backup.status()
        assert status is not None
        return status

    async def given_up(self, _: Nothing) -> list[transit.GivenUp]:
        async with self._backup.busy:
            return await forsaken.find(self._host, await self._bucket_as_member())

    async def prune_backups(self, pruning: transit.Pruning) -> list[transit.GivenUp]:
        async with self._backup.busy:
            return await forsaken.erase(self._host, await self._bucket_as_member(), pruning.ids)

    async def fence(self, loss: transit.Loss) -> Nothing:
        async with journal.audited(self._host, None, "fence") as entry:
            entry.detail = f"{loss.host} is declared lost"
            await standing.declare_lost(await self._backup.bucket(), loss.host)
        return Nothing()

    async def recover(self, recovery: transit.Recovery) -> list[transit.Recovered]:
        # A round meanwhile would give up the blobs that this has claimed.
        async with self._backup.busy, journal.audited(self._host, None, "recover") as entry:
            await self._backup.finish_erasures()  # so that nothing erased comes back
            found = await recovering.recover(self._host, await self._backup.bucket(), recovery)
            entry.detail = f"{sum(not each.failure for each in found)} from {recovery.host}"
        return found

    async def vouch(self, vouch: transit.Vouch) -> Nothing:
        """A returned host gives up what others now own, and is trusted with the rest."""
        host = self._host
        async with self._backup.busy, journal.audited(host, None, "vouch") as entry:
            entry.detail = f"it was {host.standing}"
            await self._backup.ask_standing()
            if host.standing == "lost" and not vouch.as_lost:
                raise Refused("conflict", "it has just learnt that it is lost; apply again")
            if vouch.taken:
                await self._set_aside(vouch.taken)
            for row in host.database.instances() if host.standing == "lost" else ():
                # A recovery that failed halfway may have taken its record.
                async with (instance := host.take(row)).changing():
                    await host.commit(instance, tenure=arrivals.next_tenure(row.tenure))
            self._backup.standing.vouch()
        return Nothing()

    async def _bucket_as_member(self) -> Bucket:
        """A host that was declared lost is wrong about what it owns."""
        bucket = await self._backup.bucket()
        await self._backup.standing.ask(bucket)
        self._host.require_standing()
        return bucket

    async def _set_aside(self, taken: dict[str, str]) -> None:
        host = self._host
        if unsaved := await closing.save_all(host):
            name, cause = min(unsaved.items())
            raise Refused("conflict", f"{name} still runs ({cause}); reboot this host first")
        async with host.ledger.frozen():
            await departures.give_away(host, taken)
        with contextlib.suppress(FileNotFoundError):
            host.storage.superseded.mkdir(exist_ok=True)
            host.storage.departed.rename(host.storage.superseded / f"{time.time_ns()}")
