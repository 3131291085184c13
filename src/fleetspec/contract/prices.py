"""The spec's prices, and the charge for some usage at those prices."""

import msgspec

from fleetspec.contract.record import Record


class TokenPrices(Record, frozen=True, kw_only=True):
    """Each is for a million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float


class Prices(Record, frozen=True, kw_only=True):
    vcpu_hour: float
    memory_gib_hour: float
    storage_gib_month: float
    snapshot_write_gib: float = 0.0
    snapshot_read_gib: float = 0.0
    models: dict[str, TokenPrices] = msgspec.field(default_factory=dict)  # by a glob of the name
    currency: str = ""


class Charge(Record, frozen=True, kw_only=True):
    running: float = 0.0
    snapshots: float = 0.0  # the time of sleeps, wakes and checkpoints, and their reads and writes
    storage: float = 0.0
    tokens: float = 0.0

    @property
    def total(self) -> float:
        return self.running + self.snapshots + self.storage + self.tokens
