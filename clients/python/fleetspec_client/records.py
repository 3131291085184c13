"""What the API replies. `/v1/openapi.json` describes each field, and times are Unix times."""

from msgspec import Struct


class Crashes(Struct, frozen=True):
    restarts: int
    exit_status: int | None
    out_of_memory_kills: int
    last_at: float | None
    looping: bool
    disk_full: bool


class Instance(Struct, frozen=True):
    id: str | None  # None for a declared instance that has never started
    agent: str
    key: str
    state: str
    generation: int
    created: float | None
    since: float | None
    expires: float | None
    labels: dict[str, str]
    image: str | None
    size: str | None
    forked_from: str | None
    coherent: bool
    quarantined: bool
    notice: str | None
    crashes: Crashes


class Restored(Instance, frozen=True):
    undo: str | None  # the checkpoint of the state that was replaced


class Checkpoint(Struct, frozen=True):
    id: str
    name: str | None
    created: float
    reason: str
    consistency: str
    stored_bytes: int
    pinned: bool


class Action(Struct, frozen=True):
    id: str
    what: str
    tier: str
    state: str
    created: float
    decided_by: str | None


class Log(Struct, frozen=True):
    text: str
    cursor: str


class InstanceUsage(Struct, frozen=True):
    awake_seconds: float
    wakes: int
    stored_bytes: int


class TenantUsage(Struct, frozen=True):
    instances: int
    awake: int
    memory: int
    storage: int
    model_tokens_per_day: int
    missing_hosts: tuple[str, ...]


class Token(Struct, frozen=True):
    token: str
    expires: float
    path: str


class Event(Struct, frozen=True):
    type: str
    at: float
    instance: str
    agent: str
    outcome: str
    action: str | None
    state: str | None


class MissingHost(Struct, frozen=True):
    """A host's events stop, or go on with those that were missed."""

    host: str
    missing: bool


class Page(Struct, frozen=True):
    next: str | None
    instances: tuple[Instance, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    actions: tuple[Action, ...] = ()
    missing_hosts: tuple[str, ...] = ()
