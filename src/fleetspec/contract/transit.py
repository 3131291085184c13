"""The messages with which instances change hosts, in a move or in a recovery from backup.

Instances move in *units*: a declared instance, or a shard of users, with its forks.
A unit has one owner.
"""

from typing import Literal

import msgspec

from fleetspec.contract.record import Record

# GET from the source and PUT to the target, with the query `unit`, `instance` and `item`.
CARGO_PATH = "/v1/cargo"
# How often a host asks the bucket whether it has been declared lost.
POLL_SECONDS = 10

# "unsure": it has booted, and has not heard from the bucket since.
Standing = Literal["member", "unsure", "lost"]


class Unit(Record, frozen=True, kw_only=True):
    unit: str  # TENANT/AGENT, TENANT/AGENT/KEY or TENANT/AGENT/SHARD


class Departure(Unit, frozen=True, kw_only=True):
    final: bool  # queue its requests and put it to sleep; otherwise it keeps running


class Shipment(Unit, frozen=True, kw_only=True):
    instance: str  # the fixed id
    key: bytes  # wrapped
    parcel: bytes  # sealed


class Landing(Unit, frozen=True, kw_only=True):
    instances: tuple[str, ...]
    final: bool


class Cession(Unit, frozen=True, kw_only=True):
    to: str


class Vouch(Record, frozen=True, kw_only=True):
    as_lost: bool = False  # the plan knew that it was declared lost
    taken: dict[str, str] = msgspec.field(default_factory=dict)  # units that other hosts now own


class Loss(Record, frozen=True, kw_only=True):
    host: str


class Recovery(Loss, frozen=True, kw_only=True):
    units: tuple[str, ...]
    partial: bool = False  # take a unit even if some of its instances cannot be recovered


class Recovered(Record, frozen=True, kw_only=True):
    instance: str
    host: str
    saved: float | None = None  # when its state was saved; None if the bucket had none
    with_memory: bool = False
    voided: int = 0  # pending approvals
    unknown: int = 0  # actions of unknown outcome
    failure: str | None = None


class GivenUp(Record, frozen=True, kw_only=True):
    """The backup of an instance that its unit's owner does not have."""

    instance: str
    id: str
    last_used: float


class Pruning(Record, frozen=True, kw_only=True):
    ids: tuple[str, ...]


class EarlierBucket(Record, frozen=True, kw_only=True):
    identity: str  # a digest of its URL and endpoint


class BackupStatus(Record, frozen=True, kw_only=True):
    every: float
    behind: float | None  # seconds since the last whole round began; None before the first
    failure: str | None = None
    uploaded_bytes: int = 0  # since the scheduler started
