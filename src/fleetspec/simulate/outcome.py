"""Time awake, and what it costs."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from fleetspec.contract.prices import Prices
from fleetspec.policy import pricing


class Size(NamedTuple):
    vcpus: int
    memory: int

    def rate(self, prices: Prices) -> float:
        """Return the price of one second awake."""
        return pricing.of_second_awake(prices, self.vcpus, self.memory)


@dataclass(frozen=True)
class Outcome:
    """Times in seconds, and costs in the currency of `prices`. Outcomes can be added."""

    present: float = 0.0  # awake or not
    awake: float = 0.0
    snapshot_work: float = 0.0  # a part of `awake`
    wakes: int = 0
    delay: float = 0.0
    running_cost: float = 0.0
    snapshot_cost: float = 0.0
    storage_cost: float = 0.0
    written: float = 0.0  # bytes of snapshots
    read: float = 0.0
    transfer_cost: float = 0.0  # of those
    tokens: int = 0
    token_cost: float = 0.0

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(**{name: own + vars(other)[name] for name, own in vars(self).items()})

    @property
    def asleep(self) -> float:
        return max(0.0, self.present - self.awake)

    @property
    def awake_ratio(self) -> float | None:
        return self.present / self.awake if self.awake else None

    @property
    def compute_cost(self) -> float:
        return self.running_cost + self.snapshot_cost

    @property
    def rent(self) -> float:
        """The cost that owning the hosts would replace."""
        return self.compute_cost + self.storage_cost + self.transfer_cost

    @property
    def cost(self) -> float:
        return self.rent + self.token_cost

    def priced(self, size: Size, byte_seconds: float, prices: Prices | None) -> "Outcome":
        if prices is None:
            return self
        return dataclasses.replace(
            self,
            running_cost=(self.awake - self.snapshot_work) * size.rate(prices),
            snapshot_cost=self.snapshot_work * size.rate(prices),
            storage_cost=pricing.of_storage(prices, byte_seconds),
            transfer_cost=pricing.of_transfers(prices, self.written, self.read),
        )
