"""The prices of compute and storage. A cost needs all three, since a missing one is unknown."""

from typing import NamedTuple

from fleetspec.spec.model.hosts import Prices


class Rents(NamedTuple):
    vcpu_hour: float
    memory_gib_hour: float
    storage_gib_month: float


def missing(prices: Prices | None) -> list[str]:
    return [name for name in Rents._fields if prices is None or getattr(prices, name) is None]


def of(prices: Prices | None) -> Rents | None:
    return None if missing(prices) else Rents(*(getattr(prices, name) for name in Rents._fields))


def why_unpriced(prices: Prices | None) -> str:
    if prices is None:
        return "With `prices` in a fleet, this would also show cost."
    names = " and ".join(f"`{name}`" for name in missing(prices))
    return f"No cost is shown, because `prices` lacks {names}. Write 0 for what is free."
