"""Calls from the scheduler to a guest's supervisor.

A sleeping guest keeps the supervisor that it was born with, so these only ever gain optional
fields. A guest may answer anything at all; every answer is checked against its type.
"""

from typing import Annotated, Literal

import msgspec

from fleetspec.contract import write_log
from fleetspec.contract.control import Call, Exec, ExecResult, Nothing
from fleetspec.contract.host import Boot, Hooks
from fleetspec.contract.record import Record

MAX_ANSWER_BYTES = 4 * 2**20
MAX_UNUSED = 16384

Reason = Literal["start", "wake", "restore", "fork", "drill"]
# The id of a message that answers no call: the guest has news for the next `release`.
ATTENTION = "attention"
# In a log, this gives the time of the lines that follow. The first supervisor writes none.
TIME_MARK = r"\x1e([0-9]{1,11}\.[0-9]{3}) "


class Answer(Record, frozen=True, kw_only=True):
    id: str
    generation: int
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


class Clock(Record, frozen=True, kw_only=True):
    now: float


class Handover(Clock, frozen=True, kw_only=True):
    """Repeated under the same generation, it only renews the secrets.

    If they changed, a supervisor of revision 1 runs `after_restore` at the next `release`.
    """

    entropy: bytes
    token: str
    reason: Reason | Literal["schedule"]
    instance: str
    instance_id: str
    secrets: dict[str, bytes]


class Uptime(Record, frozen=True, kw_only=True):
    monotonic: float


class Identity(Record, frozen=True, kw_only=True):
    hostname: str
    machine_id: str
    ssh_private: str
    ssh_public: str


class Rehearse(Record, frozen=True, kw_only=True):
    """A warm-up run. It holds no tenant's data, because tenants share the resulting template."""

    command: tuple[str, ...]
    workdir: str
    env: dict[str, str]
    port: int


class Prepare(Record, frozen=True, kw_only=True):
    boot: Boot
    persist: tuple[str, ...] | None  # None: a new image keeps all that the agent made
    identity: Identity | None


class Release(Record, frozen=True, kw_only=True):
    hooks: Hooks
    health: str | None
    fixed_port: bool = False  # The spec names the default port, so the image's EXPOSE is not tried.


class Exit(Record, frozen=True, kw_only=True):
    status: Annotated[int, msgspec.Meta(ge=-255, le=255)]  # negative for a signal
    out_of_memory: bool = False


class Trouble(Record, frozen=True, kw_only=True):
    """What has gone wrong since the guest's last report."""

    failed_starts: tuple[Exit, ...] = ()  # exits before the agent was ready
    out_of_memory_kills: Annotated[int, msgspec.Meta(ge=0, le=10**6)] = 0  # of any process
    disk_full: bool = False


class Released(Record, frozen=True, kw_only=True):
    failure: str | None = None  # it may quote the agent's output
    # The supervisor's revision. Revision 0 lacks the fields below, and the numbered calls.
    revision: int = 0
    exits: tuple[Exit, ...] = ()  # of the agent's main process, since the last `release`
    repeats_exits: bool = False  # It reports them again until `acknowledge`.
    stale: tuple[str, ...] = ()  # the secrets that only a restart would bring to the agent
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None  # where the agent answered
    crash_looping: bool = False
    trouble: Trouble | None = None


class Stop(Record, frozen=True, kw_only=True):
    seconds: float


class Stopped(Record, frozen=True, kw_only=True):
    in_time: bool


class Schedule(Record, frozen=True, kw_only=True):
    due: float
    command: tuple[str, ...]  # the `after_restore` hook


class Scheduled(Record, frozen=True, kw_only=True):
    failure: str | None = None


class Callbacks(Record, frozen=True, kw_only=True):
    after_restore: bool


class Activity(Record, frozen=True, kw_only=True):
    cpu_seconds: float
    holds: int
    now: float
    log: str
    work: int = 0  # holds that give way to a wait on the gateway
    calls: int = 0  # gateway calls whose reply is not complete
    trouble: Trouble | None = None


class Freeze(Record, frozen=True, kw_only=True):
    quiesce: tuple[str, ...] = ()
    abruptly: bool = False  # with no hook and no callback
    trim: bool = False  # The host can free the disk's unused blocks.


class Frozen(Record, frozen=True, kw_only=True):
    quiesced: bool
    failure: str | None
    monotonic: float
    log: str
    # Ranges of its disk that hold nothing. It leaves them unused until `trimmed` or `handover`.
    unused: Annotated[tuple[tuple[int, int], ...], msgspec.Meta(max_length=MAX_UNUSED)] = ()
    log_index: write_log.Index | None = None  # the last entry that the agent's process has


class Environment(Record, frozen=True, kw_only=True):
    env: dict[str, str]


class Usage(Record, frozen=True, kw_only=True):
    cpu_share: float
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int


class TreePiece(Record, frozen=True, kw_only=True):
    """A piece of a tar.gz. An empty piece only asks whether the guest has that commit."""

    name: str
    commit: str
    offset: int = 0
    piece: bytes = b""
    last: bool = False


class TreeState(Record, frozen=True, kw_only=True):
    has: bool


class Files(Record, frozen=True, kw_only=True):
    files: dict[str, str]  # each path's description


HANDOVER = Call("handover", Handover, Uptime)  # clock, entropy, generation and secrets
CLOCK = Call("clock", Clock, Uptime)
REHEARSE = Call("rehearse", Rehearse, Nothing)  # fill the page cache of a fresh template
PREPARE = Call("prepare", Prepare, Nothing)  # mount the disk and take an identity
RELEASE = Call("release", Release, Released)  # thaw or start the agent, and run its hooks
ACKNOWLEDGE = Call("acknowledge", Nothing, Nothing)  # the reported exits are committed
ACTIVITY = Call("activity", Nothing, Activity)
EXEC = Call("exec", Exec, ExecResult)
FREEZE = Call("freeze", Freeze, Frozen)  # quiesce, freeze and sync
TRIMMED = Call("trimmed", Nothing, Nothing)  # the `unused` ranges are freed
STOP = Call("stop", Stop, Stopped)  # 1: signal the agent, and wait for it to end
SCHEDULE = Call("schedule", Schedule, Scheduled)  # 1: tell the agent of a due time
CALLBACKS = Call("callbacks", Nothing, Callbacks)  # 1: what the agent registered with the SDK
ENVIRONMENT = Call("environment", Environment, Nothing)  # 2: for the workspace's commands
USAGE = Call("usage", Nothing, Usage)  # 2
LOG_REPLY = Call("log_reply", write_log.Reply, Nothing)  # only to a guest that has asked
TREE = Call("tree", TreePiece, TreeState)  # deliver a directory under /run/fleetspec
SURVEY = Call("survey", Nothing, Files)  # the next page of what is on a disk that is not in use
