"""The operations of the API for applications, with their bodies and replies.

The docstrings and descriptions here become the API's OpenAPI document.
"""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, UnsetType

from fleetspec.contract import actions
from fleetspec.contract.access import Permission
from fleetspec.contract.control import Consistency, Crashes, Outcome, State, Usage
from fleetspec.contract.record import Record
from fleetspec.contract.risk import TierName

MAX_BODY_BYTES = 2**16
MAX_LABELS = 32
MAX_PAGE = 1000
MAX_LIFETIME_SECONDS = 10 * 365 * 86400
MAX_TOKEN_SECONDS = 86400
MAX_FAMILY = 64  # forks of one instance, with their own forks
MAX_ASKED_CHECKPOINTS = 100
MAX_OPEN_CALLS = 256
RECEIPT_SECONDS = 86400
IDEMPOTENCY_KEY = r"[!-~]{1,255}"

# `$` would also match before a final newline, and JSON Schema's patterns have no `\Z`.
_END = r"(?![\s\S])"
Name = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9][A-Za-z0-9._-]{{0,63}}{_END}")]
Key = Annotated[str, Meta(max_length=256, description="Up to 256 bytes of UTF-8, without NUL.")]
Labels = Annotated[dict[Name, Annotated[str, Meta(max_length=256)]], Meta(max_length=MAX_LABELS)]
Variable = Annotated[str, Meta(pattern=rf"^[A-Za-z_][A-Za-z0-9_]{{0,127}}{_END}")]
Environment = Annotated[dict[Variable, Annotated[str, Meta(max_length=8192)]], Meta(max_length=64)]
Lifetime = Annotated[
    int,
    Meta(
        ge=1,
        le=MAX_LIFETIME_SECONDS,
        description="Seconds from now until the instance is erased, with its forks and all its "
        "checkpoints. Only an `on_demand` agent takes this.",
    ),
]
Time = Annotated[float, Meta(description="Seconds since 1970, in UTC.")]
PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE)]
Cursor = Annotated[str, Meta(max_length=1024, description="From an earlier reply.")]
LogCursor = Annotated[str, Meta(pattern=r"\A([0-9]{1,20}:[0-9]{1,9})?\Z")]
Offset = Annotated[int, Meta(ge=0, le=2**62)]
EventType = Literal[
    "wake", "sleep", "crash", "approval", "checkpoint", "restore", "fork", "erase", "quarantine"
]


class Input(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """No field."""


class Creation(Input, frozen=True, kw_only=True):
    """A new instance. Only an `on_demand` agent takes `env`, `image` and `size`."""

    agent: Name
    key: Annotated[Key, Meta(description="An `on_demand` agent needs none.")] = ""
    labels: Labels = msgspec.field(default_factory=dict)
    env: Annotated[Environment, Meta(description="Not for secrets.")] = msgspec.field(
        default_factory=dict
    )
    lifetime: Lifetime | None = None
    image: Name | None = None
    size: Name | None = None


class Update(Input, frozen=True, kw_only=True):
    """The fields to replace."""

    labels: Labels | UnsetType = UNSET
    lifetime: Lifetime | UnsetType | None = UNSET


class NewCheckpoint(Input, frozen=True, kw_only=True):
    """A checkpoint with a name is kept until it is deleted."""

    name: Name | None = None


class CheckpointChoice(Input, frozen=True, kw_only=True):
    """A checkpoint's name or id."""

    checkpoint: Name


class NewFork(Input, frozen=True, kw_only=True):
    """A fork starts from this checkpoint, or else from the instance as it is now."""

    checkpoint: Name | None = None


class NewToken(Input, frozen=True, kw_only=True):
    """A token's lifetime, in seconds."""

    lifetime: Annotated[int, Meta(ge=1, le=MAX_TOKEN_SECONDS)] = 900


class Page(Input, frozen=True, kw_only=True):
    limit: PageSize = 100
    cursor: Cursor = ""


class Filter(Page, frozen=True, kw_only=True):
    agent: Name | None = None
    key: Key | None = None
    state: State | None = None
    label: Annotated[
        tuple[Annotated[str, Meta(pattern="=", max_length=321)], ...],
        Meta(max_length=MAX_LABELS, description="NAME=VALUE. An instance must have all."),
    ] = ()


class LogPosition(Input, frozen=True, kw_only=True):
    cursor: Cursor = ""


class Since(Input, frozen=True, kw_only=True):
    since: Annotated[Time, Meta(ge=0, le=2**33)] = 0.0


class Instance(Record, frozen=True, kw_only=True):
    """An instance that the spec declares has no `id` until its first start."""

    id: str | None
    agent: str
    key: str
    state: State
    generation: int = 0
    created: Time | None = None
    since: Annotated[Time, Meta(description="When its state last changed.")] | None = None
    expires: Time | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    image: str | None = None
    size: str | None = None
    forked_from: str | None = None
    coherent: Annotated[bool, Meta(description="False if its last start or hooks failed.")] = True
    quarantined: bool = False
    notice: str | None = None
    crashes: Crashes = Crashes()


class Instances(Record, frozen=True, kw_only=True):
    """A page may be short or empty, so go on until `next` is null."""

    instances: list[Instance]
    next: str | None = None
    missing_hosts: Annotated[
        tuple[str, ...], Meta(description="These did not answer, so their instances are absent.")
    ] = ()


class Checkpoint(Record, frozen=True, kw_only=True):
    id: str
    name: str | None
    created: Time
    reason: str
    consistency: Consistency
    stored_bytes: int
    pinned: bool


class Checkpoints(Record, frozen=True, kw_only=True):
    """Oldest first."""

    checkpoints: list[Checkpoint]
    next: str | None = None


class Restored(Instance, frozen=True, kw_only=True):
    """The instance, and the checkpoint of the state that was replaced."""

    undo: str | None


class Log(Record, frozen=True, kw_only=True):
    """The agent's recent output, with its secrets masked. `cursor` asks for what follows."""

    text: str
    cursor: str


class InstanceUsage(Record, frozen=True, kw_only=True):
    """What the instance has used on its present host."""

    awake_seconds: float
    wakes: int
    stored_bytes: int


class TenantUsage(Usage, frozen=True, kw_only=True):
    """What counts against the tenant's budget. Sizes are bytes."""

    missing_hosts: tuple[str, ...] = ()


class Action(Record, frozen=True, kw_only=True):
    id: str
    what: str
    tier: TierName
    state: actions.State
    created: Time
    decided_by: str | None


class Actions(Record, frozen=True, kw_only=True):
    """Newest first."""

    actions: list[Action]
    next: str | None = None


class Token(Record, frozen=True, kw_only=True):
    """It calls one instance, below `path`. A request that is open when it expires is cut."""

    token: str
    expires: Time
    path: str


class Event(Record, frozen=True, kw_only=True):
    """An `approval` also has its action's id and new state."""

    type: EventType
    at: Time
    instance: str
    agent: str
    outcome: Outcome
    action: str | None = None
    state: actions.State | None = None


# The remaining records pass only between the ingress and schedulers.


class Receipt(Record, frozen=True, kw_only=True):
    """Digests of a caller's idempotency key, and of the request that came with it."""

    key: str
    request: str


class Order(Record, frozen=True, kw_only=True):
    """One operation for one host. It sees only the instances of `tenant` and `agents`."""

    operation: str
    tenant: str
    agents: tuple[str, ...] = ()  # empty: all
    instance: str = ""  # an id
    body: bytes = b"{}"
    receipt: Receipt | None = None
    wait: bool = True


class Answer(Record, frozen=True, kw_only=True):
    status: int
    body: bytes


class Named(Input, frozen=True, kw_only=True):
    agent: str = ""
    key: str = ""


class Erasure(Input, frozen=True, kw_only=True):
    copies_are_gone: bool


class Position(Input, frozen=True, kw_only=True):
    after: Offset | None = None  # None: only what happens from now on


class Events(Record, frozen=True, kw_only=True):
    events: list[tuple[int, Event]]  # with their positions
    position: int


Body = TypeVar("Body", bound=Input)
Reply = TypeVar("Reply")


@dataclass(frozen=True, eq=False)
class Operation(Generic[Body, Reply]):
    name: str
    permission: Permission | None  # None: any that has a use for it
    body: type[Body]
    reply: type[Reply]


LIST = Operation("list_instances", "read", Filter, Instances)
CREATE = Operation("create", "manage", Creation, Instance)
READ = Operation("read", "read", Input, Instance)
UPDATE = Operation("update", "manage", Update, Instance)
SLEEP = Operation("sleep", "manage", Input, Instance)
WAKE = Operation("wake", "manage", Input, Instance)
FORK = Operation("fork", "manage", NewFork, Instance)
CHECKPOINT = Operation("checkpoint", "manage", NewCheckpoint, Checkpoint)
CHECKPOINTS = Operation("list_checkpoints", "read", Page, Checkpoints)
DELETE_CHECKPOINT = Operation("delete_checkpoint", "erase", CheckpointChoice, Checkpoint)
RESTORE = Operation("restore", "manage", CheckpointChoice, Restored)
LOGS = Operation("logs", "read", LogPosition, Log)
USAGE = Operation("usage", "read", Since, InstanceUsage)
ACTIONS = Operation("list_actions", "read", Page, Actions)
TENANT_USAGE = Operation("tenant_usage", "read", Input, TenantUsage)
EVENTS = Operation("events", "read", Position, Events)
# An erasure, in order. The first replies null to a repeat, and the others whether all is gone.
ERASABLE = Operation("erasable", "erase", Input, Named)
ERASE_COPIES = Operation("erase_copies", "erase", Named, bool)
ERASE = Operation("erase", "erase", Erasure, bool)
# Whether the host has the order's instance or receipt, or else the named instance.
LOCATE = Operation("locate", None, Named, bool)
