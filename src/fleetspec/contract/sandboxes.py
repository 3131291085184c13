"""What E2B's API needs of an instance beyond fleetspec's own: a timeout, a pause and snapshots.

These records pass only between the ingress and schedulers, apart from Sandbox, which rows store.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fleetspec.contract import api, guest
from fleetspec.contract.api import Input, Operation
from fleetspec.contract.host import Size
from fleetspec.contract.record import Record

DEFAULT_TIMEOUT = 300

Timeout = Annotated[int, Meta(ge=0, le=api.MAX_LIFETIME_SECONDS)]
# After `paused-disk` it starts from its disk. One that is `killed` is kept for its forks and
# snapshots, which an erasure would take with it.
Ending = Literal["killed", "paused", "paused-disk"]
State = Literal["running"] | Ending


class Terms(Record, frozen=True, kw_only=True):
    timeout: Timeout = DEFAULT_TIMEOUT
    on_timeout: Ending = "killed"
    auto_resume: bool = False
    is_public: bool | None = None  # None: as far as the agent has `public_ports`


class Sandbox(Record, frozen=True, kw_only=True):
    terms: Terms
    state: State = "running"
    ends: float  # when its timeout passes; if it is killed, when to try its erasure again
    snapshots: dict[str, str] = msgspec.field(default_factory=dict)  # checkpoints' ids and names

    @property
    def due(self) -> float | None:
        return self.ends if self.state in ("running", "killed") else None

    def state_at(self, now: float) -> State:
        return self.terms.on_timeout if self.state == "running" and self.ends <= now else self.state


class NewSandbox(api.Creation, frozen=True, kw_only=True):
    """With `checkpoint`, it is a fork of the order's instance, and `agent` is not used."""

    terms: Terms
    variables: api.Environment = msgspec.field(default_factory=dict)
    vcpus: int | None = None
    memory: int | None = None
    is_offline: bool = False
    checkpoint: str | None = None


class View(Record, frozen=True, kw_only=True):
    id: str
    agent: str
    labels: dict[str, str]
    created: float
    expires: float | None
    size: Size
    sandbox: Sandbox  # in its state at this moment


class Views(Record, frozen=True, kw_only=True):
    views: list[View]


class Search(Input, frozen=True, kw_only=True):
    """The reply has one more than `limit`, if there are more."""

    states: tuple[State, ...]
    agent: str | None = None
    id: str | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    since: float = 0.0
    with_snapshots: bool = False
    is_ascending: bool = False
    after: tuple[float, str] | None = None  # a time of creation, and an id
    limit: api.PageSize = 100


class Resumption(Input, frozen=True, kw_only=True):
    timeout: Timeout
    keeps_memory: bool = True


class Pause(Input, frozen=True, kw_only=True):
    keeps_memory: bool = True


class NewTimeout(Input, frozen=True, kw_only=True):
    timeout: Timeout


class Forks(NewTimeout, frozen=True, kw_only=True):
    count: Annotated[int, Meta(ge=1, le=api.MAX_FAMILY)]


class Snapshot(Input, frozen=True, kw_only=True):
    id: str = ""
    name: Annotated[str, Meta(max_length=256)] = ""


class Sample(Record, frozen=True, kw_only=True):
    usage: guest.Usage | None  # None while it sleeps


CREATE = Operation("create_sandbox", "manage", NewSandbox, View)
READ = Operation("read_sandbox", None, Input, View)
SEARCH = Operation("search_sandboxes", "read", Search, Views)
SAMPLE = Operation("sample_sandbox", "read", Input, Sample)
RESUME = Operation("resume_sandbox", "manage", Resumption, View)
PAUSE = Operation("pause_sandbox", "manage", Pause, bool)  # false if it was paused already
SET_TIMEOUT = Operation("set_sandbox_timeout", "manage", NewTimeout, View)
KILL = Operation("kill_sandbox", "erase", Input, bool)  # whether all that had to go is gone
FORK = Operation("fork_sandbox", "manage", Forks, Views)
SNAPSHOT = Operation("snapshot_sandbox", "manage", Snapshot, Snapshot)
DELETE_SNAPSHOT = Operation("delete_sandbox_snapshot", "erase", Snapshot, bool)
