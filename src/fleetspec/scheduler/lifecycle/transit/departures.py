"""A unit's way out. Until it is ceded it is this host's, and a hold ends with the operator."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fleetspec.contract.control import FOR_MOVE
from fleetspec.contract.transit import Landing, Shipment
from fleetspec.scheduler.lifecycle import anonymizing, capture, closing, journal, sleeping
from fleetspec.scheduler.lifecycle.groups import footprints
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.transit import bundles, parcels
from fleetspec.scheduler.snapshots import blobs
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import applying, failpoints, files
from fleetspec.scheduler.system.refusal import Refused

_SENDING_SECONDS = 60
_LOOK_SECONDS = 1
_SAVES_AT_ONCE = 4


@dataclass
class _Hold:
    instances: dict[str, Instance] = field(default_factory=dict)
    ledgers: dict[str, object] = field(default_factory=dict)  # as they were packed
    locks: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    ending: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    is_complete: bool = False


class Departures:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._holds: dict[str, _Hold] = {}
        self._blobs: dict[str, tuple[Path, str]] = {}
        self._ceding = asyncio.Lock()
        # Not the host's slots: those who have one may be waiting for a held instance.
        self._saving = asyncio.Semaphore(_SAVES_AT_ONCE)

    async def prepare(self, unit: str) -> list[str]:
        """Checkpoint its instances as they run, so that little is left to copy under the hold."""
        await self.let_go(unit)
        members = [instance for instance in self._members(unit) if instance.stored]
        for instance in members:
            async with self._host.saving(instance):
                await parcels.bring_up_to_date(self._host, instance, FOR_MOVE)
        return [instance.row.id for instance in members]

    async def hold(self, unit: str) -> list[str]:
        """Make its requests wait, and save its instances for the last time."""
        await self.let_go(unit)
        if (operator := applying.holder()) is None:
            raise Refused("conflict", "only `fleetspec apply` moves instances")
        members, hold = self._members(unit), _Hold()
        self._holds[unit], self._host.held_units[unit] = hold, hold.ended
        try:
            for instance in members:
                with contextlib.suppress(Refused):  # erased meanwhile
                    await hold.locks.enter_async_context(instance.changing())
                    if instance.stored:
                        hold.instances[instance.row.id] = instance
            outcomes = await asyncio.gather(
                *map(self._stop, hold.instances.values()), return_exceptions=True
            )
            for failure in filter(None, outcomes):
                raise failure
            hold.is_complete = True
        except BaseException:
            hold.ending.set()
            raise
        finally:
            self._host.spawn(self._keep(unit, hold, operator))
        failpoints.reach("move.held")
        return list(hold.instances)

    async def pack(self, landing: Landing) -> list[Shipment]:
        host, shipments = self._host, []
        hold = self._hold(landing.unit) if landing.final else None
        for row in filter(None, map(host.database.instance, landing.instances)):
            instance = host.take(row)
            async with contextlib.nullcontext() if hold else instance.changing():
                parcel = await parcels.pack(host, instance, FOR_MOVE)
            if hold:
                hold.ledgers[row.id] = parcel.actions
            self._blobs |= bundles.sources(host, parcel.bundles)
            sealed, key = (
                parcels.seal(parcel, host.vault(instance).key),
                parcels.wrapped_key(instance),
            )
            shipments.append(Shipment(unit=landing.unit, instance=row.id, key=key, parcel=sealed))
        return shipments

    @contextlib.asynccontextmanager
    async def cargo(self, instance_id: str, item: str) -> AsyncIterator[Path]:
        """A sealed file that a shipment lists."""
        if item in self._blobs:
            with self._host.storage.borrowed() as scratch:
                await asyncio.to_thread(blobs.seal, *self._blobs[item], scratch / item)
                yield scratch / item
        elif parcels.ID.fullmatch(instance_id) and parcels.FILE.fullmatch(item):
            yield self._host.storage.instances / instance_id / item
        else:
            raise Refused("unknown", "no shipment lists that; apply again")

    async def cede(self, unit: str, to: str) -> None:
        host = self._host
        async with self._ceding, host.ledger.frozen():
            hold = self._hold(unit)
            ledgers = {row.id: host.ledger.all_of(row.id) for row in _rows(host, unit)}
            if ledgers != hold.ledgers or any(
                (row := host.database.instance(scratch)) and row.forked_from in ledgers
                for scratch in host.database.census.may_run
                if scratch not in ledgers
            ):
                raise Refused("unavailable", f"{unit} changed while it was copied; apply again")
            await give_away(host, {unit: to})

    async def let_go(self, unit: str | None = None) -> None:
        """By default, of all."""
        for name, hold in list(self._holds.items()):
            if unit in (None, name):
                hold.ending.set()
                await hold.ended.wait()

    def _members(self, unit: str) -> list[Instance]:
        host = self._host
        if not host.owns(unit):
            raise Refused("conflict", f"{unit} is not this host's; apply again")
        starting = (i for i in host.in_hand.values() if not (i.stored or i.row.scratch))
        return [
            *map(host.take, _rows(host, unit)),
            *(each for each in starting if host.unit_of(each.row) == unit),
        ]

    def _hold(self, unit: str) -> _Hold:
        hold = self._holds.get(unit)
        if hold is None or hold.ending.is_set() or not hold.is_complete:
            raise Refused("unavailable", f"{unit} is no longer held for its move; apply again")
        return hold

    async def _stop(self, instance: Instance) -> None:
        host, deadline = self._host, time.monotonic() + _SENDING_SECONDS
        if run := instance.run:
            await capture.drain(instance, run)
            async with self._saving:
                await sleeping.sleep(host, instance, run, sleeping.FOR_SHUTDOWN)
        while any(
            action.state == "dispatching" and not action.in_guest
            for action in host.ledger.open_of(instance.row.id)
        ):
            if time.monotonic() > deadline:
                message = f"{instance.row.name} waits for a service to answer; apply again later"
                raise Refused("conflict", message)
            await asyncio.sleep(0.1)
        async with self._saving:
            await parcels.bring_up_to_date(host, instance, FOR_MOVE)

    async def _keep(self, unit: str, hold: _Hold, operator: bytes) -> None:
        while not hold.ending.is_set() and applying.holder() == operator:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(hold.ending.wait(), _LOOK_SECONDS)
        async with self._ceding:
            del self._holds[unit], self._host.held_units[unit]
            await hold.locks.aclose()
            hold.ended.set()
        await closing.resume(self._host)


async def give_away(host: Host, owners: Mapping[str, str]) -> None:
    """None of their instances may be running. The ledger must be frozen."""
    host.hand_over(owners)
    for instance in list(host.in_hand.values()):
        if owner := owners.get(host.unit_of(instance.row) or ""):
            instance.erased, instance.moved_to = True, owner
    failpoints.reach("move.ceded")
    await finish(host)


async def finish(host: Host) -> None:
    """Set aside the files of all that was given away. A start repeats this."""
    gone = {unit: to for unit, to in host.handovers.owners.items() if to != host.release.host.host}
    if not gone:
        return
    kept = (row for row in host.database.instances() if not row.scratch)
    rows = [(row, to) for row in kept if (to := gone.get(host.unit_of(row) or ""))]
    host.storage.departed.mkdir(exist_ok=True)
    # Forks first, since only their parent tells their unit.
    for row, owner in sorted(rows, key=lambda entry: (not entry[0].forked_from, -entry[0].created)):
        aside = host.storage.departed / row.id
        if (host.storage.instances / row.id).exists():
            host.storage.discard(aside)
            (host.storage.instances / row.id).rename(aside)
            await asyncio.to_thread(files.sync, host.storage.instances)
        footprints.forget(host, row.id)
        await host.ledger.drop(row.id)
        await host.database.forget_instance(row.id)
        journal.record(host, row, "depart", journal.Entry(f"to {owner}"))
    # An erasure or an expiry on the next owner does not reach this host's audit trail.
    await anonymizing.purge(host)


def _rows(host: Host, unit: str) -> Iterator[InstanceRow]:
    tenant, agent, *_ = unit.split("/")
    rows = host.database.instances_of(tenant, agent)
    return (row for row in rows if not row.scratch and host.unit_of(row) == unit)
