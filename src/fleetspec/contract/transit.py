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

# Where a scheduler POSTs a PeerQuestion, on another host's `peer_port`.
PEER_PATH = "/v1/peer"

# "unsure": it has booted, and has not heard from the bucket since. "expired": with `failover`, its
# host lease has run out.
Standing = Literal["member", "unsure", "expired", "lost"]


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


class Settlement(Record, frozen=True, kw_only=True):
    failovers: int = 0  # as the plan saw it in the host's health


class PeerQuestion(Record, frozen=True, kw_only=True):
    tenant: str  # whose peer key the asking host has
    units: tuple[str, ...] = ()
    wants_promise: bool = False


class PeerAnswer(Record, frozen=True, kw_only=True):
    owners: dict[str, str]  # of those units that the host has, or has given away
    # It cannot reach the bucket either, and takes over no host for a whole `failover.after`.
    promises: bool = False


class Vouch(Record, frozen=True, kw_only=True):
    as_lost: bool = False  # the plan knew that it was declared lost
    taken: dict[str, str] = msgspec.field(default_factory=dict)  # units that other hosts now own


class Loss(Record, frozen=True, kw_only=True):
    host: str


class Recovery(Loss, frozen=True, kw_only=True):
    units: tuple[str, ...]
    partial: bool = False  # take a unit even if some of its instances cannot be recovered
    failovers: int = 0  # as the plan saw it in the host's health


class Recovered(Record, frozen=True, kw_only=True):
    instance: str
    host: str
    saved: float | None = None  # when its state was saved; None if the bucket had none
    with_memory: bool = False
    voided: int = 0  # pending approvals
    unknown: int = 0  # actions of unknown outcome
    failure: str | None = None


class GivenUp(Record, frozen=True, kw_only=True):
    """The backup of an instance that no host has, or will recover."""

    instance: str
    id: str
    last_used: float


class Declared(Record, frozen=True, kw_only=True):
    """What the spec has. A backup of any other agent is given up, unless its host is living."""

    agents: tuple[str, ...] = ()  # TENANT/AGENT, with earlier names
    living_hosts: tuple[str, ...] = ()  # empty: the spec is not known


class Pruning(Declared, frozen=True, kw_only=True):
    ids: tuple[str, ...]


class EarlierBucket(Record, frozen=True, kw_only=True):
    identity: str  # a digest of its URL and endpoint


class BackupStatus(Record, frozen=True, kw_only=True):
    every: float
    behind: float | None  # seconds since the last whole round began; None before the first
    failure: str | None = None
    uploaded_bytes: int = 0  # since the scheduler started


def cold_instances_remain(count: int) -> str:
    return (
        f"instances here whose only copy is in the earlier bucket: {count}. Copy its objects to "
        "the new one, or first apply without `cold_after` and `failover`, and wait until `status` "
        "shows no cold instance"
    )
