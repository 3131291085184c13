"""What a host has recorded of its agents' time and storage. Times are seconds."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from fleetspec.contract.prices import Charge
from fleetspec.contract.record import Record

KEPT_DAYS = 400
ACTIVITY_DAYS = 35  # there are far more of these records

METER_PATH = "/meter"  # GET and PUT, with ?name=: a copy of a host's records

ScratchKind = Literal["drill", "review"]
ActivityState = Literal["working", "waiting"]


class Period(Record, frozen=True, kw_only=True):
    since: float
    until: float | None = None  # None: now, by the host's clock


class Tokens(Record, frozen=True, kw_only=True):
    input: int = 0  # without those of the cache
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write


class AgentUse(Record, frozen=True, kw_only=True):
    """The usage of an agent's instances, summed over the time in which they had one size."""

    tenant: str
    agent: str
    vcpus: int
    memory: int
    present: float  # awake or not
    awake: float
    wakes: int
    sleeps: int
    # The time spent on wakes, sleeps and checkpoints. All three are parts of `awake`.
    delay: float
    sleeping: float
    checkpointing: float
    byte_seconds: float
    snapshot_byte_seconds: float = 0.0  # the sleep snapshots' part of those
    # Bytes of snapshots, and tokens by model. One of an agent's sizes has them all.
    written: int = 0
    read: int = 0
    tokens: dict[str, Tokens] = msgspec.field(default_factory=dict)


class ScratchUse(Record, frozen=True, kw_only=True):
    """The time of VMs that served no user."""

    kind: ScratchKind
    tenant: str
    vcpus: int
    memory: int
    awake: float


class Level(NamedTuple):
    start: float
    end: float
    stored: int


class HostUse(Record, frozen=True, kw_only=True):
    since: float  # later than asked, if the host's records begin later
    until: float
    agents: tuple[AgentUse, ...]
    activity_spans: int
    activity_is_whole: bool  # no span of the period has expired
    meter: str = ""  # HOST@TIME: the name of these records
    scratch: tuple[ScratchUse, ...] = ()
    shared_byte_seconds: float = 0.0  # of templates and artifacts
    bucket: tuple[Level, ...] = ()  # the whole fleet's backups, as this host measured them
    measured_since: float | None = None  # when it began to record those three, and snapshots
    itemized_since: float | None = None  # likewise tokens, transfers and each user's storage
    # Instances that came and left, from the period's start until now.
    arrivals: int = 0
    departures: int = 0
    copies: "tuple[HostUse, ...]" = ()  # of drained and lost hosts' records
    copied: float | None = None  # in such a copy, when it was made
    recovered: float | None = None  # in a lost host's, when it was taken from the bucket

    @property
    def host(self) -> str:
        return self.meter.partition("@")[0]


class ActivityQuery(Period, frozen=True, kw_only=True):
    after: int = 0
    copy: str = ""  # the name of a copy to read, instead of the host's own records


class ActivitySpan(msgspec.Struct, frozen=True, array_like=True):
    tenant: str
    agent: str
    instance: str  # its id: a user's key is not recorded
    state: ActivityState
    start: float
    end: float


class ActivityPage(Record, frozen=True, kw_only=True):
    spans: list[ActivitySpan]
    next: int | None  # the `after` of the page that follows


class SpendingQuery(Period, frozen=True, kw_only=True):
    tenants: tuple[str, ...] = ()  # empty: all
    steps: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1  # equal parts of the period
    by_user: bool = False
    users: tuple[str, ...] = ()  # only those with these ids
    most: Annotated[int, msgspec.Meta(ge=1)] | None = None  # only this many of the dearest users


class Spending(Record, frozen=True, kw_only=True):
    """What an agent or a user used in one step. There may be several of these for each."""

    step: int
    tenant: str
    agent: str
    user: str  # the id of an instance, which includes its forks; empty for a whole agent
    vcpus: int = 0
    memory: int = 0
    awake: float = 0.0
    snapshot_work: float = 0.0  # a part of `awake`
    wakes: int = 0
    byte_seconds: float = 0.0
    written: int = 0
    read: int = 0
    tokens: dict[str, Tokens] = msgspec.field(default_factory=dict)
    charge: Charge | None = None  # at the prices that the answering host has


class MeterSpending(Record, frozen=True, kw_only=True):
    meter: str
    copied: float | None  # None for the answering host's own records
    lines: list[Spending]
    recovered: float | None = None  # for a lost host's, when they were taken from the bucket


class HostSpending(Record, frozen=True, kw_only=True):
    meters: list[MeterSpending]
    keys: dict[str, str]  # of the users whose instances are on this host, by id
    currency: str | None  # None: the host has no prices
    unpriced_models: list[str]
