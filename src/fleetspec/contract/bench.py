"""What `host bench` asks a host and reports. Sizes are bytes, durations seconds."""

from typing import Annotated, Literal

import msgspec

from fleetspec.contract.record import Record

MOST_INSTANCES = 64
MOST_CYCLES = 1000
MOST_SECONDS = 1800

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=86400)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class Request(Record, frozen=True, kw_only=True):
    agent: str | None = None  # TENANT/AGENT; None stands for the health check's probe VM
    instances: Annotated[int, msgspec.Meta(ge=1, le=MOST_INSTANCES)]
    cycles: Annotated[int, msgspec.Meta(ge=1, le=MOST_CYCLES)]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MOST_SECONDS)]  # Fewer run if this runs out.


class Timing(Record, frozen=True, kw_only=True):
    samples: int
    median: _Seconds
    mean: _Seconds
    slowest: _Seconds


class Density(Record, frozen=True, kw_only=True):
    instances: int  # that were woken at once
    wakes_per_second: float
    awake_bytes: _Bytes  # the host's memory that one takes while it is idle
    asleep_bytes: _Bytes  # the storage that one takes, with its disk
    # How many more the host has room for.
    idle: int
    full: int  # if each uses all the memory that it declares
    asleep: int


class Figures(Record, frozen=True, kw_only=True):
    agent: str | None
    vcpus: int
    memory: _Bytes
    boot: Timing
    sleep: Timing
    wake: Timing
    snapshot_bytes: _Bytes
    density: Density
    cpu: str
    kernel: str
    firecracker: str


class Results(Record, frozen=True, kw_only=True):
    """The file that `host bench --out` writes, and `simulate --bench` reads."""

    format: Literal[1]
    host: str
    at: float
    agents: Annotated[tuple[Figures, ...], msgspec.Meta(min_length=1)]
