"""Watches the peers' host leases, and marks as lost one that has not changed for long enough."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from fleetspec.contract.host import fingerprint
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.failover import leases
from fleetspec.scheduler.failover.leases import HostLease
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.telemetry.alerts import WHOLE_HOST


@dataclass
class _Seen:
    listed: str  # its version in a listing
    since: float
    lease: HostLease | None = None  # It is read only if it may be stale.
    version: str | None = None
    is_stale: bool = False


class Watch:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._seen: dict[str, _Seen] = {}
        self._not_before = 0.0

    @property
    def living(self) -> set[str]:
        return self._seen.keys() - self.lost.keys()

    @property
    def lost(self) -> dict[str, HostLease]:
        return {h: s.lease for h, s in self._seen.items() if s.lease and s.lease.is_lost}

    def start_again(self) -> None:
        """Count every lease's silence from now."""
        self._not_before = time.monotonic()

    async def look(self, bucket: Bucket, peers: Collection[str]) -> None:
        """One listing shows which leases have changed, so a large fleet reads few of them."""
        began = time.monotonic()
        listed = {e.name: e.version async for page in bucket.pages(leases.LEASES) for e in page}
        earlier, seen = self._seen, {}
        for peer in peers:
            if (version := listed.get(fingerprint(peer))) is None:
                continue
            before = earlier.get(peer)
            if before and before.listed == version:
                seen[peer], before.is_stale = before, True
                # The lease was read between two equal listings, so it is the version listed.
                if await self._has_run_out(bucket, peer, before, began):
                    continue
            else:
                seen[peer] = _Seen(version, time.monotonic())
            if seen[peer].lease is None and (before is None or before.is_stale or before.lease):
                found = await leases.read(bucket, leases.lease_of(peer), HostLease)
                if seen[peer].is_stale or (found[0] and found[0].is_lost):
                    seen[peer].lease, seen[peer].version = found
        self._seen = seen

    async def _has_run_out(self, bucket: Bucket, peer: str, seen: _Seen, now: float) -> bool:
        manager, lease = self._manager, seen.lease
        if lease is None or lease.is_lost:
            return False
        is_witness = fingerprint(manager.release.host.host) in lease.witnesses
        if not is_witness or now < max(seen.since, self._not_before) + lease.after:
            return False
        lost = replace(lease, is_lost=True)
        if await leases.swap(bucket, leases.lease_of(peer), lost, seen.version):
            seen.lease = lost
            text = f"{peer} has not renewed its host lease for {lease.after:g} s, and is lost"
            manager.audit.record(None, "fence", audit.Entry(text))
            manager.alert("host lost", WHOLE_HOST, text)
        return True
