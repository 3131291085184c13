"""What a fleet costs besides its agents' own time and storage."""

import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fleetspec.contract.metering import HostUse, Level
from fleetspec.contract.prices import Prices
from fleetspec.simulate.outcome import Outcome, Size

LABELS = {
    "shared_storage": "templates and images",
    "bucket": "backup bucket",
    "drills": "drills and health checks",
    "reviews": "reviews and diffs",
}


class Overhead(NamedTuple):
    outcome: Outcome
    mean_bytes: float = 0.0

    @property
    def costs(self) -> Outcome:
        """The costs alone, because an overhead's time is not part of the agents' time awake."""
        whole = self.outcome
        return Outcome(running_cost=whole.running_cost, storage_cost=whole.storage_cost)


def of(
    hosts: Collection[HostUse], tenant: str | None, prices: Prices | None
) -> dict[str, Overhead]:
    """Return the overheads by the keys of LABELS. One tenant's report omits shared storage."""
    period = max(host.until for host in hosts) - min(host.since for host in hosts)

    def stored(byte_seconds: float) -> Overhead:
        outcome = Outcome().priced(Size(0, 0), byte_seconds, prices)
        return Overhead(outcome, byte_seconds / period if period else 0.0)

    def ran(kind: str) -> Overhead:
        outcomes = (
            Outcome(use.awake, use.awake).priced(Size(use.vcpus, use.memory), 0, prices)
            for host in hosts
            for use in host.scratch
            if use.kind == kind and tenant in (None, use.tenant)
        )
        return Overhead(sum(outcomes, Outcome()))

    found = {}
    if tenant is None:
        found["shared_storage"] = stored(sum(host.shared_byte_seconds for host in hosts))
        found["bucket"] = stored(_byte_seconds(level for host in hosts for level in host.bucket))
    return found | {"drills": ran("drill"), "reviews": ran("review")}


def _byte_seconds(levels: Iterable[Level]) -> float:
    """Every host measures the same bucket, so only the latest measurement counts at any time."""
    edges = sorted(
        (at, is_start, level)
        for level in set(levels)
        if level.start < level.end
        for at, is_start in ((level.start, True), (level.end, False))
    )
    current: set[Level] = set()
    total = 0.0
    for (at, is_start, level), (following, _, _) in itertools.pairwise(edges):
        (current.add if is_start else current.remove)(level)
        total += (following - at) * (max(current).stored if current else 0)
    return total
