"""What a host has recorded of its agents' time and storage. Times are seconds."""

from typing import Literal, NamedTuple

import msgspec

from fleetspec.contract.record import Record

KEPT_DAYS = 400
ACTIVITY_DAYS = 35  # there are far more of these records

METER_PATH = "/meter"  # GET and PUT, with ?name=: a copy of a host's records

ScratchKind = Literal["drill", "review"]
ActivityState = Literal["working", "waiting"]


class Period(Record, frozen=True, kw_only=True):
    since: float
    until: float | None = None  # None: now, by the host's clock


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
    # Instances that came and left, from the period's start until now.
    arrivals: int = 0
    departures: int = 0
    copies: "tuple[HostUse, ...]" = ()  # of drained hosts' records
    copied: float | None = None  # in such a copy, when it was made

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
