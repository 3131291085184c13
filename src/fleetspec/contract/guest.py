"""Calls from the scheduler to a guest's supervisor.

A sleeping guest keeps the supervisor that it was born with, so these only ever gain optional
fields. A guest may answer anything at all; every answer is checked against its type.
"""

from typing import Literal

import msgspec

from fleetspec.contract.control import Call, Exec, ExecResult, Nothing
from fleetspec.contract.host import Boot, Hooks, Record

MAX_ANSWER_BYTES = 4 * 2**20

Reason = Literal["start", "wake", "restore", "fork", "drill"]


class Answer(Record, frozen=True, kw_only=True):
    id: str
    generation: int
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


class Clock(Record, frozen=True, kw_only=True):
    now: float


class Handover(Clock, frozen=True, kw_only=True):
    """Repeated under the same generation, it renews the secrets and changes nothing else."""

    entropy: bytes
    token: str
    reason: Reason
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
    """Nothing of a tenant's goes in here: tenants share the template that it leaves."""

    command: tuple[str, ...]
    workdir: str
    env: dict[str, str]
    port: int


class Prepare(Record, frozen=True, kw_only=True):
    boot: Boot
    persist: tuple[str, ...]
    identity: Identity | None


class Release(Record, frozen=True, kw_only=True):
    hooks: Hooks
    health: str | None


class Released(Record, frozen=True, kw_only=True):
    failure: str | None = None


class Activity(Record, frozen=True, kw_only=True):
    cpu_seconds: float
    holds: int
    now: float
    log: str
    work: int = 0  # holds that give way to a wait on the gateway
    calls: int = 0  # to the gateway, that it has no whole reply to


class Freeze(Record, frozen=True, kw_only=True):
    quiesce: tuple[str, ...] = ()
    abruptly: bool = False  # with no hook and no callback


class Frozen(Record, frozen=True, kw_only=True):
    quiesced: bool
    failure: str | None
    monotonic: float
    log: str


class TreePiece(Record, frozen=True, kw_only=True):
    """Of a tar.gz. An empty one only asks whether the guest has that commit."""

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
ACTIVITY = Call("activity", Nothing, Activity)
EXEC = Call("exec", Exec, ExecResult)
FREEZE = Call("freeze", Freeze, Frozen)  # quiesce, freeze and sync
TREE = Call("tree", TreePiece, TreeState)  # deliver a directory under /run/fleetspec
SURVEY = Call("survey", Nothing, Files)  # the next page of what is on a disk that is not in use
