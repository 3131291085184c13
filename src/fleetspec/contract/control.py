"""The control API: JSON over HTTP on a root-only Unix socket, reached through SSH.

Each call is `POST /v1/NAME`. A refusal is a 4xx or 5xx answer holding a Refusal.
Requests for an agent go to `/v1/call`, with the headers below, and pass through unchanged.
"""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from fleetspec.contract import actions, bench, metering, store_search, transit, tryout
from fleetspec.contract.host import Applied, Budget
from fleetspec.contract.record import Record
from fleetspec.contract.releases import SideReport
from fleetspec.contract.risk import TierName

CALL_PATH = "/v1/call"
URL_CHARACTERS = "/?%:@!$&'()*+,;=[]"  # These need no escape in a target.
# All percent-encoded.
INSTANCE_HEADER = "Fleetspec-Instance"
TARGET_HEADER = "Fleetspec-Target"
ACTOR_HEADER = "Fleetspec-Actor"
NOTICE_HEADER = "Fleetspec-Notice"
# Marks an answer as the scheduler's refusal, not the agent's own error.
REFUSED_HEADER = "Fleetspec-Refused"
# Its value where the ingress passes a Refusal on to an operator or to a peer.
BY_SCHEDULER = "scheduler"

# The reason of a checkpoint that a tier took of a VM, without its consistency group.
VM_ALONE = "action-vm"
# The reasons of checkpoints that carry an instance to another host, or to the bucket.
FOR_MOVE = "move"
FOR_BACKUP = "backup"
# The reason of a checkpoint that an agent took of itself.
BY_AGENT = "agent"

MAX_FORKS = 64
MAX_CUT_MEMBERS = 32
MAX_DIFF_LINES = 10_000

# "waking" has a process that has not answered yet; "stopped" has a disk but no memory.
State = Literal["new", "waking", "awake", "asleep", "stopped"]
RefusalCode = Literal[
    "invalid",
    "unauthorized",  # to an approver
    "unknown",
    "misdirected",  # another host has the instance
    "conflict",
    "quarantined",
    "limited",  # by the tenant's budget or the agent's `max`
    "unavailable",
    "damaged",
    "failed",
]
Consistency = Literal["application", "crash"]
Outcome = Literal["ok", "failed"]


class Refusal(Record, frozen=True, kw_only=True):
    code: RefusalCode
    message: str
    owner: str | None = None  # the host to ask instead


class Nothing(Record, frozen=True, kw_only=True):
    pass


class Health(Record, frozen=True, kw_only=True):
    version: str
    digest: str  # of the release it loaded
    runtime: str  # of the release it was started from
    standing: transit.Standing = "member"
    handovers: dict[str, str] = msgspec.field(default_factory=dict)  # units' owners, after moves
    unsettled: bool = False  # a move is not cleaned up yet
    tries_staged: bool = False  # It can try out an agent of a release that it does not serve.
    failovers: int = 0  # the serial of the last failover that it has followed
    takeovers: dict[str, str] = msgspec.field(default_factory=dict)  # from which host, by unit


class Crashes(Record, frozen=True, kw_only=True):
    """What has gone wrong in an instance's guest."""

    restarts: int = 0  # of its main process or its VM, other than those that were asked for
    exit_status: int | None = None  # the last one; negative for a signal, and None if the VM ended
    out_of_memory_kills: int = 0  # of any of its processes
    last_at: float | None = None  # of a restart or a kill
    looping: bool = False
    disk_full: bool = False


class InstanceInfo(Record, frozen=True, kw_only=True):
    name: str  # TENANT/AGENT or TENANT/AGENT/KEY
    tenant: str
    agent: str
    key: str
    host: str
    state: State  # "new" has never started, so it has no state to lose
    id: str | None = None
    generation: int = 0
    pid: int | None = None
    declared: bool = True  # false when the loaded release no longer has it
    protected: bool = False
    forked_from: str | None = None
    firecracker: str | None = None  # the artifact that its memory needs
    coherent: bool = True
    restart_pending: bool = False
    fell_back: bool = False  # it failed to start as the release asks, and runs as it did before
    since: float | None = None
    memory_bytes: int = 0  # the sealed payload, when asleep
    notice: str | None = None  # something that happened, such as lost memory
    problem: str | None = None  # something that still needs an operator
    quarantined: bool = False
    pins_differ: tuple[str, ...] = ()  # the pins that differ from the spec's
    waiting: bool = False  # it fell asleep on a call to the gateway
    guest: str | None = None  # the artifact that its memory runs on
    outdated: bool = False  # its guest or its Firecracker is not the host's current one
    canary: bool = False
    crashes: Crashes = Crashes()
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    thresholds: dict[str, float] = msgspec.field(default_factory=dict)  # what `auto` has chosen
    cold: bool = False  # Its disk and snapshots are in the bucket alone.

    def __hash__(self) -> int:
        return hash((self.host, self.name))

    def is_under(self, name: str) -> bool:
        """Return whether `name` is this instance, its agent or its tenant."""
        return name in (self.name, f"{self.tenant}/{self.agent}", self.tenant)


class Usage(Record, frozen=True, kw_only=True):
    """One tenant's usage on one host. The fields match those of its budget."""

    instances: int = 0
    awake: int = 0
    memory: int = 0
    storage: int = 0
    model_tokens_per_day: int = 0


class TenantStatus(Record, frozen=True, kw_only=True):
    name: str
    usage: Usage
    budget: Budget
    instances: dict[State, int] = msgspec.field(default_factory=dict)
    crash_looping: int = 0  # instances
    full_disks: int = 0


class CrashReport(Record, frozen=True, kw_only=True):
    instance: str
    crashes: Crashes
    last_output: str


class HostStatus(Record, frozen=True, kw_only=True):
    host: str
    health: Health
    firecracker_version: str
    instances: dict[State, int]
    free_bytes: int
    warnings: tuple[str, ...]
    problems: tuple[str, ...]
    tenants: tuple[TenantStatus, ...] = ()
    memory_bytes: int = 0
    available_memory_bytes: int = 0
    open_actions: dict[actions.State, int] = msgspec.field(default_factory=dict)
    backup: transit.BackupStatus | None = None
    canaries: tuple[SideReport, ...] = ()  # both sides of each agent that has a canary
    crashed: tuple[CrashReport, ...] = ()  # the latest of each agent
    more_crashed: int = 0
    crash_looping: int = 0  # instances
    full_disks: int = 0
    cold_instances: int = 0
    fleet: str = ""
    applied: Applied | None = None  # None until its release has passed the health check


class Search(Record, frozen=True, kw_only=True):
    """`text` is a part of a name, an id, or a label as NAME=VALUE."""

    tenants: tuple[str, ...] = ()  # empty: all
    text: Annotated[str, msgspec.Meta(max_length=512)] = ""
    state: Literal["new", "awake", "asleep", "stopped"] | None = None
    after: tuple[str, str, str] = ("", "", "")  # a tenant, an agent and a key
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50


class Target(Record, frozen=True, kw_only=True):
    instance: str


class Wake(Target, frozen=True, kw_only=True):
    cold: bool = False


class Exec(Target, frozen=True, kw_only=True):
    command: tuple[str, ...]
    timeout: float = 60.0


class ExecResult(Record, frozen=True, kw_only=True):
    status: int
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    timed_out: bool = False


class LogQuery(Target, frozen=True, kw_only=True):
    after: str = ""  # the cursor of an earlier reply


class Logs(Record, frozen=True, kw_only=True):
    text: str
    times: tuple[float | None, ...] = ()  # of each line; None where the log has none
    cursor: str = ""


class Fork(Target, frozen=True, kw_only=True):
    count: int = 1


class Erased(Record, frozen=True, kw_only=True):
    names: tuple[str, ...]  # the instance and its forks
    unreached: tuple[str, ...] = ()  # what may still hold their data


class Quarantine(Target, frozen=True, kw_only=True):
    release: bool = False


class SnapshotTarget(Target, frozen=True, kw_only=True):
    snapshot: str | None = None  # a name or an id


class Restore(SnapshotTarget, frozen=True, kw_only=True):
    alone: bool = False  # even if the checkpoint is part of a cut
    partial: bool = False  # even if a store cannot be saved first, or would not go back
    allow_disk_only: bool = False  # even if the checkpoint's memory cannot run on this host
    to: float | None = None  # replay the write log up to this time


class PointInTime(SnapshotTarget, frozen=True, kw_only=True):
    to: float


class Replay(Record, frozen=True, kw_only=True):
    """How a restore reaches a point in time."""

    snapshot: str
    entries: int


class Cut(Record, frozen=True, kw_only=True):
    """Checkpoints of several instances, from one moment."""

    id: str
    members: tuple[str, ...]


class Pin(Target, frozen=True, kw_only=True):
    snapshot: str
    pinned: bool = True


class DrillResult(Record, frozen=True, kw_only=True):
    snapshot: str
    at: float
    booted: bool
    coherent: bool
    detail: str = ""


class SnapshotInfo(Record, frozen=True, kw_only=True):
    id: str
    name: str | None
    instance: str
    kind: Literal["sleep", "checkpoint"]
    reason: str
    created: float
    generation: int
    consistency: Consistency
    stored_bytes: int
    pinned: bool = False
    unpinned: bool = False  # an operator removed its pin
    under_default: bool = False  # taken under the implicit policy, which prunes no others
    drill: DrillResult | None = None
    cut: Cut | None = None

    def __post_init__(self) -> None:
        # A name pins a checkpoint, also in records that were stored without the pin.
        if self.name is not None and not self.unpinned:
            msgspec.structs.force_setattr(self, "pinned", True)

    @property
    def leaves_out_stores(self) -> bool:
        return self.reason in (VM_ALONE, FOR_MOVE)


class SnapshotDetail(Record, frozen=True, kw_only=True):
    info: SnapshotInfo
    manifest: dict[str, object]
    memory_refused: str | None = None  # why a restore needs `allow_disk_only`


class Verified(Record, frozen=True, kw_only=True):
    snapshot: str
    problem: str | None = None


class Restored(Record, frozen=True, kw_only=True):
    instance: InstanceInfo
    snapshot: str
    undo: str | None  # the checkpoint of what was replaced
    unreplayed: int = 0  # the later entries of its write log, which the restore left behind


class CutStep(Record, frozen=True, kw_only=True):
    """One poll of a cut. The first starts the work, and each renews the lease."""

    cut: Cut  # the cut to take; in a restore, it saves the state that is replaced
    here: tuple[str, ...]  # the members on this host
    name: str | None = None
    restore: str | None = None  # the id of the cut to go back to
    partial: bool = False
    allow_disk_only: bool = False
    passed: int = 0  # how many barriers every host has reached
    lease: float = 30.0


class CutProgress(Record, frozen=True, kw_only=True):
    reached: int = 0
    done: bool = False
    checkpoints: tuple[SnapshotInfo, ...] = ()
    restored: tuple[Restored, ...] = ()


class Compare(Target, frozen=True, kw_only=True):
    old: str
    new: str
    layers: tuple[str, ...] = ()  # empty: all
    limit: int = 50  # lines per layer


class LayerDiff(Record, frozen=True, kw_only=True):
    name: str
    summary: str
    changes: tuple[str, ...] = ()
    more: int = 0  # changes beyond the limit


class Diff(Record, frozen=True, kw_only=True):
    old: SnapshotInfo
    new: SnapshotInfo
    layers: tuple[LayerDiff, ...]


class Accepted(Record, frozen=True, kw_only=True):
    instance: str
    changes: tuple[str, ...]


class AuditQuery(Record, frozen=True, kw_only=True):
    instance_id: str | None = None  # Its events match `instance` too, under any name.
    tenant: str | None = None
    instance: str | None = None
    actor: str | None = None
    action: str | None = None
    outcome: Outcome | None = None
    tier: TierName | None = None
    since: float | None = None
    until: float | None = None
    limit: int = 200


class AuditEvent(Record, frozen=True, kw_only=True):
    instance_id: str = ""
    at: float
    host: str
    actor: str
    action: str
    tenant: str
    instance: str
    outcome: Outcome
    detail: str = ""
    seconds: float = 0.0
    tier: TierName | None = None
    approval: tuple[str, actions.State] | None = None  # an action's id, and its new state


# How long a host that was closed for a reboot waits for it.
CLOSED_SECONDS = 120


class Close(Record, frozen=True, kw_only=True):
    force: bool = False  # stay closed even if an agent could not be saved


class Probed(Record, frozen=True, kw_only=True):
    sleep_seconds: float
    wake_seconds: float


Request = TypeVar("Request", bound=Record)
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Call(Generic[Request, Reply]):
    name: str
    request: type[Request]
    reply: type[Reply]

    @property
    def path(self) -> str:
        return f"/v1/{self.name}"


HEALTH = Call("health", Nothing, Health)
RELOAD = Call("reload", Nothing, Health)  # refused whole when the release cannot be served
CHECK_INGRESS = Call("check_ingress", Nothing, Nothing)  # waits until its workers serve
PROBE = Call("probe", Nothing, Probed)
TRY_OUT = Call("try_out", tryout.Tryout, tryout.TriedOut)
BENCH = Call("bench", bench.Request, bench.Figures)
SIDES = Call("sides", Nothing, list[SideReport])
CLOSE = Call("close", Close, dict[str, str])  # the agents that could not be saved, and why
STATUS = Call("status", Nothing, HostStatus)
AUDIT = Call("audit", AuditQuery, list[AuditEvent])
USE = Call("use", metering.Period, metering.HostUse)
ACTIVITY = Call("activity", metering.ActivityQuery, metering.ActivityPage)
SPENDING = Call("spending", metering.SpendingQuery, metering.HostSpending)
SEARCH = Call("search", Search, list[InstanceInfo])  # in the order of tenant, agent and key
INSTANCES = Call("instances", Nothing, list[InstanceInfo])
INSTANCE = Call("instance", Target, InstanceInfo)
STRANDED = Call("stranded", Nothing, dict[str, str])  # sleepers whose memory cannot run, and why
SLEEP = Call("sleep", Target, InstanceInfo)
WAKE = Call("wake", Wake, InstanceInfo)
EXEC = Call("exec", Exec, ExecResult)
LOGS = Call("logs", LogQuery, Logs)
FORK = Call("fork", Fork, list[InstanceInfo])
ERASURE = Call("erasure", Target, Erased)
ERASE_COPIES = Call("erase_copies", Target, Erased)  # on a host that no longer owns it
QUARANTINE = Call("quarantine", Quarantine, InstanceInfo)
SNAPSHOTS = Call("snapshots", Target, list[SnapshotInfo])
SHOW = Call("show", SnapshotTarget, SnapshotDetail)
CHECKPOINT = Call("checkpoint", SnapshotTarget, SnapshotInfo)
PLAN_REPLAY = Call("plan_replay", PointInTime, Replay)
RESTORE = Call("restore", Restore, Restored)
VERIFY = Call("verify", SnapshotTarget, list[Verified])
PIN = Call("pin", Pin, SnapshotInfo)
DRILL = Call("drill", SnapshotTarget, DrillResult)
DIFF = Call("diff", Compare, Diff)
ACCEPT = Call("accept", Target, Accepted)
SEARCH_STORES = Call("search_stores", Nothing, store_search.Search)
HELD = Call("held", store_search.Ids, list[str])  # those that the host has, in any form
PRUNE_STORES = Call("prune_stores", store_search.Ids, Erased)  # It names them by their ids.
CUT = Call("cut", CutStep, CutProgress)
ABANDON = Call("abandon", Cut, Nothing)
ACTIONS = Call("actions", actions.Query, list[actions.Shown])
APPROVER = Call("approver", actions.Signed, list[actions.Shown])
RESOLVE = Call("resolve", actions.Resolution, actions.Shown)
# A move, in order. Between `expect` and `land`, what `expect` lists is copied.
DEPART = Call("depart", transit.Departure, list[str])  # the ids of its instances
PACK = Call("pack", transit.Landing, list[transit.Shipment])
EXPECT = Call("expect", transit.Shipment, list[str])
LAND = Call("land", transit.Landing, Nothing)
CEDE = Call("cede", transit.Cession, Nothing)
TAKE = Call("take", transit.Unit, Nothing)
LET_GO = Call("let_go", transit.Unit, Nothing)  # ends the migration lock, transferred or not
SETTLE = Call("settle", transit.Settlement, Nothing)  # its release now names the true owners
CHECK_BACKUP = Call("check_backup", Nothing, Nothing)
BACK_UP = Call("back_up", Nothing, transit.BackupStatus)
GIVEN_UP = Call("given_up", transit.Declared, list[transit.GivenUp])
PRUNE_BACKUPS = Call("prune_backups", transit.Pruning, list[transit.GivenUp])
FORGET_BUCKET = Call("forget_bucket", transit.EarlierBucket, bool)  # whether the host knew it
FENCE = Call("fence", transit.Loss, Nothing)
RECOVER = Call("recover", transit.Recovery, list[transit.Recovered])
VOUCH = Call("vouch", transit.Vouch, Nothing)
