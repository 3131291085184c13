"""Compares the cost of owning the hosts with that of renting what their agents used."""

from collections.abc import Mapping
from dataclasses import dataclass

from fleetspec.contract.metering import HostUse
from fleetspec.policy.pricing import MONTH
from fleetspec.simulate.outcome import Outcome, Size
from fleetspec.spec import Fleet
from fleetspec.spec.model.prices import complete


@dataclass(frozen=True)
class Owning:
    """A utilisation is a share of the rent that the hosts' vCPUs and memory would fetch."""

    utilisation: float
    break_even_utilisation: float | None  # None unless every host has a price
    renting_cost: float
    owning_cost: float | None
    break_even_host_month: float  # the mean price at which both cost the same


def compare(fleet: Fleet, records: Mapping[str, HostUse], used: Outcome) -> Owning | None:
    """Return None if a price is unknown, or if vCPUs and memory are free."""
    if (prices := complete(fleet.prices)) is None:
        return None
    hosts = [(fleet.hosts[name], use.until - use.since) for name, use in records.items()]
    full = sum(
        Size(host.capacity.vcpus, host.capacity.memory).rate(prices) * seconds
        for host, seconds in hosts
    )
    if not full:
        return None
    shares = [h.price_month * seconds / MONTH for h, seconds in hosts if h.price_month is not None]
    owning = sum(shares) if len(shares) == len(hosts) else None
    even = (
        None if owning is None else max(0.0, owning - used.storage_cost - used.transfer_cost) / full
    )
    return Owning(
        utilisation=used.compute_cost / full,
        break_even_utilisation=even,
        renting_cost=used.rent,
        owning_cost=owning,
        break_even_host_month=used.rent * MONTH / sum(seconds for _, seconds in hosts),
    )
