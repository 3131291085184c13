"""What a host has recorded of its agents' time and storage. Times are seconds."""

from typing import Literal

import msgspec

from fleetspec.contract.record import Record

KEPT_DAYS = 400
ACTIVITY_DAYS = 35  # there are far more of these records

ActivityState = Literal["working", "waiting"]


class Period(Record, frozen=True, kw_only=True):
    since: float
    until: float | None = None  # None: now, by the host's clock


class AgentUse(Record, frozen=True, kw_only=True):
    """Summed over an agent's instances, for as long as they had one size."""

    tenant: str
    agent: str
    vcpus: int
    memory: int
    present: float  # awake or not
    awake: float
    wakes: int
    sleeps: int
    # What those took, and checkpoints. All three are parts of `awake`.
    delay: float
    sleeping: float
    checkpointing: float
    byte_seconds: float


class HostUse(Record, frozen=True, kw_only=True):
    since: float  # later than asked, if the host's records begin later
    until: float
    agents: tuple[AgentUse, ...]
    activity_spans: int
    activity_is_whole: bool  # none of the period's has been dropped for its age


class ActivityQuery(Period, frozen=True, kw_only=True):
    after: int = 0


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
