"""The instance state machine: its transitions, and the fields of a row that may change."""

import time
from typing import Literal, TypedDict

import msgspec

from fleetspec.contract.control import Crashes, DrillResult
from fleetspec.contract.guest import Reason
from fleetspec.contract.host import Boot, Choices
from fleetspec.contract.pauses import History
from fleetspec.contract.sandboxes import Sandbox
from fleetspec.contract.write_log import Jump
from fleetspec.scheduler.state.rows import GroupState, InstanceRow, Notice, ProblemKind, State
from fleetspec.scheduler.system.errors import OperationError

Event = Literal[
    "start", "wake", "cold-start", "sleep", "lose-memory", "restart", "restore", "restore-disk"
]

# For each event, the states that allow it and the state that it leads to. A checkpoint changes no
# state, an erasure or a migration removes the row, and a quarantine is a separate flag.
TRANSITIONS: dict[Event, tuple[tuple[State, ...], State]] = {
    "start": (("new",), "awake"),
    "wake": (("asleep",), "awake"),
    "cold-start": (("stopped",), "awake"),
    "sleep": (("awake",), "asleep"),
    "lose-memory": (("awake",), "stopped"),
    # A sleeper is awake during a restart if it was woken to get its stop signal.
    "restart": (("awake", "asleep", "stopped"), "stopped"),
    # An instance is awake during a restore only if a failed upgrade is rolled back.
    "restore": (("awake", "asleep", "stopped"), "asleep"),
    "restore-disk": (("awake", "asleep", "stopped"), "stopped"),
}


class Fields(TypedDict, total=False):
    """The fields that may change in any state. `InstanceRow` says what each means."""

    agent: str
    key: str
    former_agents: tuple[str, ...]
    uid: int
    tenant_key: str
    disk: str
    parent: str
    checkpointed: float
    scratch: bool
    stored_bytes: int
    sleep_bytes: int
    quarantined: bool
    trial: str | None
    rejected: Boot | None
    group: GroupState | None
    awaited_cut: str | None
    tenure: int
    scheduled: float
    secret_digests: dict[str, str] | None
    extension_schemas: dict[str, tuple[str, ...]]
    drill: DrillResult
    crashes: Crashes
    notice: Notice | None
    problems: dict[ProblemKind, str]
    labels: dict[str, str]
    choices: Choices | None
    expires: float | None
    sandbox: Sandbox
    log_index: int
    log_jumps: tuple[Jump, ...]


class Changes(Fields, total=False):
    """Also the fields that change only in a transition."""

    reason: Reason
    boot: Boot
    template: str
    firecracker: str
    sleep: str | None
    cold: str | None
    owes_prepare: bool
    restored: str | None
    trial_notice: str | None
    owes_restore: None
    awaited_calls: tuple[str, ...]
    held_in: int | None
    interrupted: bool
    pauses: History | None


def after(row: InstanceRow, event: Event, changes: Changes) -> InstanceRow:
    """Return the row after an event, or raise if its state does not allow the event.

    Every transition spends the earlier sleep snapshot, and each new VM gets a higher generation.
    """
    allowed, state = TRANSITIONS[event]
    assert row.cold is None
    if row.state not in allowed:
        raise OperationError("conflict", f"{row.name} is {row.state}, so it cannot {event}")
    assert ("sleep" in changes) == (state == "asleep")
    implied: dict[str, object] = {
        "sleep": None,
        "sleep_bytes": 0,
        "held_in": None,
        "since": time.time(),
    }
    if state == "awake":
        implied |= {"generation": row.generation + 1, "awaited_calls": (), "interrupted": False}
    return msgspec.structs.replace(row, state=state, **{**implied, **changes})
