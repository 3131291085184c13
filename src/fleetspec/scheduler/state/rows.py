"""The rows of the database. A row is stored as JSON, so a new field only needs a default."""

import time
from typing import Literal, Self

import msgspec

from fleetspec.contract.api import Answer
from fleetspec.contract.control import Crashes, DrillResult, SnapshotInfo
from fleetspec.contract.groups import Pins
from fleetspec.contract.guest import Reason
from fleetspec.contract.host import Boot, Choices
from fleetspec.contract.manifest import Manifest
from fleetspec.contract.pauses import History
from fleetspec.contract.record import Record
from fleetspec.contract.sandboxes import Sandbox
from fleetspec.contract.write_log import Jump, Mark

# An earlier scheduler must be able to read these rows after a rollback, so add no kind.
ProblemKind = Literal["wake", "sleep", "checkpoint", "drill", "key", "update"]
State = Literal["new", "awake", "asleep", "stopped"]


class Notice(Record, frozen=True, kw_only=True):
    text: str
    at: float
    generation: int  # whose callers are told

    @classmethod
    def now(cls, text: str, generation: int) -> Self:
        return cls(text=text, at=time.time(), generation=generation)


class Switch(Record, frozen=True, kw_only=True):
    """A restore that is decided, and that the stores may not have followed yet."""

    checkpoint: str
    token: str


class GroupState(Record, frozen=True, kw_only=True):
    pins: Pins = Pins()
    # The spec's prompts and chat model when a restore brought back others. See policy/pins.py.
    kept_against: str | None = None
    epoch: int = 0  # of its credentials
    tolerated: tuple[str, ...] = ()  # misfits of its vector columns that an operator accepted
    switch: Switch | None = None


class InstanceRow(Record, frozen=True, kw_only=True):
    format: int = 1
    id: str
    tenant: str
    agent: str
    key: str
    former_agents: tuple[str, ...] = ()  # so that a rename can be taken back
    uid: int
    tenant_key: str  # the id of the key that wraps its own
    created: float
    since: float
    state: State = "new"
    generation: int = 0
    reason: Reason = "start"  # why this generation began
    boot: Boot | None = None
    firecracker: str | None = None
    template: str | None = None
    disk: str | None = None
    sleep: str | None = None  # the sleep snapshot, until it is spent
    restored: str | None = None  # the last sleep snapshot that a restore made
    sleep_bytes: int = 0
    owes_prepare: bool = False  # Its guest was last saved before it had its disk and identity.
    parent: str | None = None  # the checkpoint that its current state descends from
    checkpointed: float = 0.0
    forked_from: str | None = None  # an instance's id
    scratch: bool = False  # a drill, a probe or an unfinished fork: nothing in it is kept
    used: float = 0.0  # when it last had a request
    stored_bytes: int = 0  # all its files, as last measured
    quarantined: bool = False
    trial: str | None = None  # the checkpoint to go back to, until a new boot has come up once
    trial_notice: str | None = None  # what no caller had been told yet at that checkpoint
    rejected: Boot | None = None  # the boot that it failed on
    group: GroupState | None = None
    # By store, the schemas that follow `public` on the search path in the guest's PostgreSQL URL.
    extension_schemas: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)
    awaited_cut: str | None = None  # the checkpoint that it went back to, until its cut has too
    awaited_calls: tuple[str, ...] = ()  # to the gateway, as it fell asleep
    held_in: int | None = None  # the cookie of the namespace with the requests open in that sleep
    interrupted: bool = False  # put to sleep by a shutdown or a move, so it wakes afterwards
    tenure: int = 0  # its ownership epoch, which rises at each move
    ledger_since: float | None = None  # after a move, since when its ledger is complete
    owes_restore: str | None = None  # the checkpoint that it was recovered at, until its stores are
    sandboxed: bool = False  # a fork that holds a breach, and reaches nothing
    scheduled: float = 0.0  # the last due time of its `wake` schedule that reached it
    # Keyed digests of the secrets in a guest whose supervisor is too old to compare them itself.
    secret_digests: dict[str, str] | None = None
    drill: DrillResult | None = None
    crashes: Crashes | None = None
    notice: Notice | None = None
    problems: dict[ProblemKind, str] = msgspec.field(default_factory=dict)
    pauses: History | None = None  # with `auto` thresholds, as of its last sleep
    # While its files are in the bucket alone, the checkpoint that takes the place of `sleep`.
    cold: str | None = None
    log_index: int = 0  # the last entry of its write log that its disk was saved with
    log_jumps: tuple[Jump, ...] = ()
    # An application sets these three.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    choices: Choices | None = None
    expires: float | None = None
    sandbox: Sandbox | None = None  # if it was made through E2B's API

    @property
    def last_used(self) -> float:
        return self.used or self.since

    @property
    def shared_files(self) -> list[str]:
        """The names of the template and the artifacts that it needs."""
        image = self.boot.image if self.boot else None
        pinned = self.group.pins.artifacts if self.group else ()
        return [name for name in (self.template, image, *pinned) if name]

    @property
    def checkpoints_in_use(self) -> set[str | None]:
        switching_to = self.group.switch.checkpoint if self.group and self.group.switch else None
        return {self.trial, self.awaited_cut, self.owes_restore, self.cold, switching_to}

    @property
    def name(self) -> str:
        return instance_name(self.tenant, self.agent, self.key)

    @property
    def current_notice(self) -> Notice | None:
        """Every caller of the generation that lost memory or went back in time is told."""
        return self.notice if self.notice and self.notice.generation == self.generation else None

    @property
    def untold_notice(self) -> str | None:
        """The notice that waits for the callers of its next VM."""
        notice = self.notice
        return notice.text if notice and notice.generation == self.generation + 1 else None

    def problems_without(self, *kinds: ProblemKind) -> dict[ProblemKind, str]:
        return {kind: text for kind, text in self.problems.items() if kind not in kinds}


class CheckpointRow(Record, frozen=True, kw_only=True):
    instance_id: str
    info: SnapshotInfo
    template: str | None
    artifacts: tuple[str, ...]
    prompts: tuple[str, ...] = ()  # the artifacts of its `git` stores
    log: Mark = Mark()

    @classmethod
    def of(cls, manifest: Manifest) -> "CheckpointRow":
        return cls(
            instance_id=manifest.instance,
            info=snapshot_info(manifest),
            template=manifest.template.id if manifest.template else None,
            artifacts=tuple(manifest.artifacts),
            prompts=manifest.group.pins.artifacts if manifest.group else (),
            log=manifest.log,
        )


class ReceiptRow(Record, frozen=True, kw_only=True):
    request: str  # a digest
    answer: Answer | None = None  # None until the work has ended


def instance_name(tenant: str, agent: str, key: str) -> str:
    return f"{tenant}/{agent}/{key}" if key else f"{tenant}/{agent}"


def snapshot_info(manifest: Manifest) -> SnapshotInfo:
    return SnapshotInfo(
        id=manifest.id,
        name=manifest.name,
        instance=manifest.instance_name,
        kind=manifest.kind,
        reason=manifest.reason,
        created=manifest.created,
        generation=manifest.generation,
        consistency=manifest.consistency,
        stored_bytes=manifest.stored_bytes,
        under_default=manifest.under_default,
        cut=manifest.cut,
    )
