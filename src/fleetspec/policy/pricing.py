"""Turns time, bytes and tokens into money."""

import fnmatch
from collections.abc import Iterable, Mapping

from fleetspec.contract.metering import Spending, Tokens
from fleetspec.contract.prices import Charge, Prices, TokenPrices

GIB = 2**30
HOUR = 3600
MONTH = 730 * HOUR


def of_second_awake(prices: Prices, vcpus: int, memory: int) -> float:
    return (vcpus * prices.vcpu_hour + memory / GIB * prices.memory_gib_hour) / HOUR


def of_storage(prices: Prices, byte_seconds: float) -> float:
    return byte_seconds / GIB / MONTH * prices.storage_gib_month


def of_transfers(prices: Prices, written: float, read: float) -> float:
    return (written * prices.snapshot_write_gib + read * prices.snapshot_read_gib) / GIB


def of_tokens(prices: Prices, tokens: Mapping[str, Tokens]) -> float:
    """Models without a price add nothing, and `unpriced` names them."""
    return sum(
        getattr(used, kind) * getattr(price, kind) / 10**6
        for model, used in tokens.items()
        if (price := _for_model(prices, model))
        for kind in Tokens.__struct_fields__
    )


def unpriced(prices: Prices, models: Iterable[str]) -> list[str]:
    return sorted(model for model in set(models) if _for_model(prices, model) is None)


def charge(prices: Prices, spent: Spending) -> Charge:
    rate = of_second_awake(prices, spent.vcpus, spent.memory)
    work = min(spent.awake, spent.snapshot_work)
    return Charge(
        running=(spent.awake - work) * rate,
        snapshots=work * rate + of_transfers(prices, spent.written, spent.read),
        storage=of_storage(prices, spent.byte_seconds),
        tokens=of_tokens(prices, spent.tokens),
    )


def _for_model(prices: Prices, model: str) -> TokenPrices | None:
    """An exact name comes first, and then the longest glob that matches."""
    matching = (glob for glob in prices.models if fnmatch.fnmatchcase(model, glob))
    return prices.models.get(model) or prices.models.get(max(matching, key=len, default=""))
