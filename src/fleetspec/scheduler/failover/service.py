"""Renews this host's lease, follows the fleet's claims, and claims from lost hosts."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterator, Mapping, Set

from msgspec.structs import replace

from fleetspec.contract.host import FailoverConfig, fingerprint
from fleetspec.contract.transit import PeerQuestion
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.failover import leases
from fleetspec.scheduler.failover.arrivals import Arrivals
from fleetspec.scheduler.failover.deadline import Deadline
from fleetspec.scheduler.failover.leases import Claim, Claims, HostLease
from fleetspec.scheduler.failover.progress import Progress
from fleetspec.scheduler.failover.units import Units
from fleetspec.scheduler.failover.watch import Watch
from fleetspec.scheduler.lifecycle import shutdown
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination, leftovers
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe, harmless
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.telemetry.alerts import WHOLE_HOST

log = logging.getLogger(__name__)

RENEWALS = 12  # within `after`
ABSENCE_SECONDS = 1200  # how long peers wait for a host that reboots

_DEFAULT_AFTER = 120.0
_TIMEOUT_SHARE = 1 / 6  # of `after`, for a renewal or a question
_LAST_BACKUP_SECONDS = 300


class Failover:
    def __init__(self, manager: InstanceManager, backup: Backup) -> None:
        self._manager, self._backup, self._progress = manager, backup, Progress(manager)
        self._deadline = Deadline(manager, has_lease=self._progress.state.has_lease)
        self._watch, self._known_units = Watch(manager), Units(manager.release)
        self.arrivals = manager.registry.arrivals = Arrivals(manager, backup, self._progress)
        self._renewing = asyncio.Lock()
        self._failure: str | None = None  # of the last renewal
        self._giving_up: asyncio.Task[bool] | None = None
        self._lost_since: dict[str, float] = {}
        self._unclaimed: dict[str, int] = {}  # the number of units, by lost host
        self.enforce_forever = self._deadline.enforce_forever
        manager.hooks.reloaded.append(self._follow_release)
        manager.hooks.closed.append(self._announce_absence)
        manager.hooks.problems.append(self._problems)
        manager.hooks.warnings.append(self._warnings)

    async def renew_forever(self) -> None:
        while True:
            began = time.monotonic()
            if not await self.renew():
                await self._ask_for_promises()
            await asyncio.sleep(began + self._after / RENEWALS - time.monotonic())

    async def watch_forever(self) -> None:
        while True:
            began, config = time.monotonic(), self._manager.release.host.failover
            if config and self._manager.registry.standing == "member":
                with self._reporting("looking at its peers"):
                    await self._watch_once(await self._backup.bucket(), config)
            await asyncio.sleep(began + self._after / RENEWALS - time.monotonic())

    async def renew(self) -> bool:
        """Return whether the bucket has this host's units, and this host the bucket's claims."""
        config, state = self._manager.release.host, self._progress.state
        if not config.backup or not (config.failover or state.has_lease):
            return True
        async with self._renewing:
            try:
                await self._in_time(self._renew())
            except (OperationError, OSError) as error:
                if self._failure is None:
                    log.error("the host lease was not renewed: %s", describe(error))
                self._failure = harmless(describe(error))
                self._watch.start_again()
            else:
                self._failure = None
        return self._failure is None

    def promise(self) -> bool:
        """Answer a peer that cannot reach the bucket."""
        if self._failure:
            self._watch.start_again()
        return self._failure is not None

    def forget_takeovers(self) -> None:
        self._progress.commit(takeovers={})

    @property
    def _after(self) -> float:
        config = self._manager.release.host.failover
        return config.after if config else _DEFAULT_AFTER

    @property
    def _units(self) -> Units:
        if self._known_units.release is not self._manager.release:
            self._known_units = Units(self._manager.release)
        return self._known_units

    async def _in_time(self, work: Awaitable[object]) -> None:
        try:
            async with asyncio.timeout(self._after * _TIMEOUT_SHARE):
                await work
        except TimeoutError:
            raise OperationError("unavailable", "the answer did not come in time") from None

    @contextlib.contextmanager
    def _reporting(self, work: str) -> Iterator[None]:
        try:
            yield
        except (OperationError, OSError) as error:
            self._watch.start_again()
            if not self._failure:
                log.warning("failover: %s failed: %s", work, describe(error))

    async def _renew(self) -> None:
        manager, deadline, bucket = self._manager, self._deadline, await self._backup.bucket()
        if manager.registry.standing == "unsure":
            await self._backup.membership.ask(bucket)
        if manager.registry.standing != "member":
            return  # An operator has declared it lost, and only an operator takes that back.
        config, name = manager.release.host, leases.lease_of(manager.release.host.host)
        earlier, version = await leases.read(bucket, name, HostLease)
        if earlier and earlier.is_lost:
            deadline.end()
        was_out, followed = deadline.has_passed, self._progress.state.followed
        if followed is None:  # The release of new storage reflects the claims from before it.
            followed = earlier.followed if earlier else (await leases.read_claims(bucket))[0].serial
        self._progress.commit(has_lease=True, followed=followed)
        peers = config.peers.addresses if config.peers and config.failover else ()
        witnesses, after = self._watch.living.intersection(peers), self._after
        is_leaving = manager.closed_until > time.monotonic()
        lease = HostLease(
            nonce=new_id(),
            after=max(after, ABSENCE_SECONDS) if is_leaving else after,
            witnesses=frozenset(map(fingerprint, witnesses)),
            units=self._units.own_digests,
            followed=followed,
        )
        deadline.before_renewal(after, witnesses)
        sent = time.monotonic()
        if not await leases.swap(bucket, name, lease, version):
            raise OperationError("unavailable", "its lease changed while it was being renewed")
        failpoints.reach("failover.renewed")
        claims, version = await leases.read_claims(bucket)
        while was_out and not await self._write_claims(bucket, claims, version):
            claims, version = await leases.read_claims(bucket)
        if self._follow(claims):
            deadline.renewed(sent, after, witnesses)
            if config.failover is None:
                await bucket.delete(name)
                self._progress.commit(has_lease=False)

    async def _write_claims(self, bucket: Bucket, claims: Claims, version: str | None) -> bool:
        """The serial never falls, even if the object was lost with the bucket."""
        serial = max(claims.serial, self._progress.state.followed or 0)
        new = replace(claims, nonce=new_id(), serial=serial)
        return await leases.swap(bucket, leases.CLAIMS, new, version)

    def _follow(self, claims: Claims) -> bool:
        """Carry out new claims. Return False while this host still has units that it has lost."""
        manager, state, units = self._manager, self._progress.state, self._units
        if self._giving_up and not self._giving_up.done():
            return False
        here, owners, sources = manager.release.host.host, {}, {}
        for digest, claim in claims.since(state.followed or 0):
            if unit := units.named(digest):
                owners[unit] = units.hosts.get(claim.owner, "(another host)")
                sources[unit] = units.hosts.get(claim.source, "(another host)")
        if lost := {unit: to for unit, to in owners.items() if to != here and unit in units.own}:
            self._deadline.end()
            self._giving_up = manager.tasks.start_round("rejoining", lambda: self._give_up(lost))
            return False
        if not owners:
            self._progress.commit(followed=max(claims.serial, state.followed or 0))
            return True
        gained = {unit: sources[unit] for unit, to in owners.items() if to == here}
        new = {unit: source for unit, source in gained.items() if unit not in units.own}

        def kept(known: Mapping[str, str]) -> dict[str, str]:
            return {unit: host for unit, host in known.items() if owners.get(unit, here) == here}

        self._progress.commit(
            takeovers=kept(state.takeovers) | gained, arriving=kept(state.arriving) | new
        )
        for unit in new:
            manager.storage.discard(destination.staging(manager, unit))
        manager.registry.hand_over(owners)
        failpoints.reach("failover.taken")
        self._progress.commit(followed=claims.serial)
        for source in sorted(set(new.values())):
            text = f"it took over {_count(new, source)} from {source}"
            manager.audit.record(None, "take-over", audit.Entry(text))
            manager.alert("failover", WHOLE_HOST, text)
        return True

    async def _give_up(self, lost: dict[str, str]) -> None:
        """Setting many instances aside takes long, and the lease is renewed meanwhile."""
        manager = self._manager
        async with manager.audit.operation(None, "give-up") as entry:
            entry.detail = f"{_units(len(lost))} that other hosts have taken over"
            await shutdown.save_all(manager)
            running = manager.registry.running()
            stuck = (each for each in running if manager.registry.unit_of(each.row) in lost)
            async with manager.lock_many(stuck, fetch=False) as locked:
                for instance in locked:
                    await instance.end_vm()
            await leftovers.set_aside(manager, lost)

    async def _ask_for_promises(self) -> None:
        manager, deadline, peers = self._manager, self._deadline, self._manager.release.host.peers
        if deadline.has_passed or peers is None or (ask := manager.hooks.ask_peer) is None:
            return

        async def ask_one(witness: str) -> None:
            shared = (t for t, hosts in peers.realms.items() if witness in hosts)
            if tenant := next((t for t in shared if t in manager.release.peer_keys), None):
                asked = time.monotonic()
                if (await ask(witness, PeerQuestion(tenant=tenant, wants_promise=True))).promises:
                    deadline.promised(witness, asked)

        questions = (self._in_time(ask_one(witness)) for witness in sorted(deadline.witnesses))
        for error in await asyncio.gather(*questions, return_exceptions=True):
            if error and not isinstance(error, OperationError):
                raise error

    async def _watch_once(self, bucket: Bucket, config: FailoverConfig) -> None:
        peers = self._manager.release.host.peers
        await self._watch.look(bucket, peers.addresses if peers else ())
        lost, now = self._watch.lost, time.monotonic()
        self._lost_since = {host: self._lost_since.get(host, now) for host in lost}
        self._unclaimed = {host: n for host, n in self._unclaimed.items() if host in lost}
        for host in sorted(lost):
            # What its preferred host has not claimed by then, any host may.
            is_open = now >= self._lost_since[host] + 2.5 * config.after / RENEWALS
            if await self._claim(bucket, config, host, is_open=is_open):
                await self.renew()

    async def _claim(
        self, bucket: Bucket, config: FailoverConfig, lost: str, *, is_open: bool
    ) -> bool:
        manager, living = self._manager, self._watch.living
        claims, version = await leases.read_claims(bucket)
        lease, _ = await leases.read(bucket, leases.lease_of(lost), HostLease)
        is_current = claims.serial <= (self._progress.state.followed or 0)
        if not (lease and lease.is_lost and is_current and manager.registry.membership == "member"):
            return not is_current
        units, here = self._units, manager.release.host.host
        orphans = {u: d for u, d in units.held(lost, lease, claims).items() if u not in units.own}
        wanted = {u for u in orphans if is_open or units.preferred_host(u, living) == here}
        if units.fitting(wanted, config):
            moved = await self._held_by(bucket, living, claims)  # since that lease was written
            orphans, wanted = {u: orphans[u] for u in orphans.keys() - moved}, wanted - moved
        chosen = units.fitting(wanted, config)
        self._unclaimed[lost] = len(orphans) - len(chosen) if is_open else 0
        if not chosen:
            return False
        serial = max(claims.serial, lease.followed, self._progress.state.followed or 0) + 1
        claim = Claim(serial=serial, source=fingerprint(lost), owner=fingerprint(here))
        by_unit = claims.by_unit | {orphans[unit]: claim for unit in chosen}
        await self._write_claims(bucket, replace(claims, serial=serial, by_unit=by_unit), version)
        failpoints.reach("failover.claimed")
        return True

    async def _held_by(self, bucket: Bucket, hosts: Set[str], claims: Claims) -> set[str]:
        held: set[str] = set()
        for host in sorted(hosts):
            if lease := (await leases.read(bucket, leases.lease_of(host), HostLease))[0]:
                held |= self._units.held(host, lease, claims).keys()
        return held

    async def _follow_release(self) -> None:
        self._deadline.publish()

    async def _announce_absence(self) -> None:
        """A failover would take agents back to their last backup, so a reboot first makes one."""
        if self._manager.release.host.failover and await self.renew():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_BACKUP_SECONDS):
                    await asyncio.shield(self._manager.tasks.spawn(self._backup.back_up()))

    def _problems(self) -> list[str]:
        found = [f"its host lease is not being renewed: {self._failure}"] if self._failure else []
        if self.arrivals.failure:
            found.append(f"not all that it has taken over is listed: {self.arrivals.failure}")
        return found + [
            f"{_units(count)} of the lost {host} fit "
            "on no host, and are down until it returns; add a host, or raise `storage.overcommit`"
            for host, count in sorted(self._unclaimed.items())
            if count
        ]

    def _warnings(self) -> list[str]:
        registry = self._manager.registry
        own = {unit: host for unit, host in registry.takeovers.items() if registry.owns(unit)}
        return [
            f"it took over {_count(own, source)} from {source}; `fleetspec lock` keeps them here"
            for source in sorted(set(own.values()))
        ]


def _count(units: Mapping[str, str], source: str) -> str:
    return _units(list(units.values()).count(source))


def _units(count: int) -> str:
    return "1 instance or shard" if count == 1 else f"{count:,} instances or shards"
