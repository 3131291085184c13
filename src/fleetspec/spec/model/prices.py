"""What compute, storage and models cost."""

from typing import Annotated

from fleetspec.contract import prices as contract
from fleetspec.spec.model.base import REQUIRED, Section, Table, setting
from fleetspec.spec.model.quantities import Price
from fleetspec.spec.model.words import Text, matching

_RENTS = ("vcpu_hour", "memory_gib_hour", "storage_gib_month")


class ModelPrices(Section):
    """The prices of a million tokens. Thinking counts as output."""

    input: Price = setting(REQUIRED, "Input tokens.")
    output: Price = setting(REQUIRED, "Output tokens.")
    cache_read: Price | None = setting(None, "Input read from a cache. By default, as `input`.")
    cache_write: Price | None = setting(None, "Input written to a cache. By default, as `input`.")


class Prices(Section):
    """Costs in one currency. A month is 730 hours. Money is shown once the first three are given.

    `cost` and `simulate` read them from the spec. The console and `auto` thresholds have the ones
    that were last applied.
    """

    memory_gib_hour: Price | None = setting(None, "The price of a GiB of memory for an hour.")
    vcpu_hour: Price | None = setting(None, "The price of a vCPU for an hour.")
    storage_gib_month: Price | None = setting(None, "The price of a GiB stored for a month.")
    snapshot_write_gib: Price = setting(0, "The price of sealing a GiB of snapshots.")
    snapshot_read_gib: Price = setting(0, "The price of unsealing a GiB for a wake.")
    models: Table[Text, ModelPrices] = setting(
        {},
        "By the model's name in a request, or by a glob, of which the longest applies. Reports "
        "name each model that has no price.",
    )
    host_month: Price | None = setting(None, "The total cost of one host for a month.")
    currency: (
        Annotated[str, matching("[A-Z]{3}", "currency code", "write one such as USD")] | None
    ) = setting(None, "Its ISO code, which reports show.")


def missing_rents(given: Prices | None) -> list[str]:
    return [name for name in _RENTS if given is None or getattr(given, name) is None]


def complete(given: Prices | None) -> contract.Prices | None:
    """A cost needs all three rents, since a missing one is unknown and not 0."""
    if given is None or missing_rents(given):
        return None
    models = {
        glob: contract.TokenPrices(**{k: own.input if v is None else v for k, v in own})
        for glob, own in given.models.items()
    }
    plain = (*_RENTS, "snapshot_write_gib", "snapshot_read_gib")
    numbers = {name: getattr(given, name) for name in plain}
    return contract.Prices(**numbers, models=models, currency=given.currency or "")
