"""The records of actions: an agent's request, its outcome, and approvers' decisions."""

import hashlib
from typing import Literal

import msgspec

from fleetspec.contract.record import Record
from fleetspec.contract.risk import TierName

State = Literal[
    "pending",  # waits for approval
    "approved",  # is sent when its agent next asks
    "dispatching",  # may have been sent
    "executed",  # waits for its review
    "breached",  # waits for a person to keep it or roll it back
    "rolling_back",
    "unknown",  # waits for `action resolve`
    "done",
    "failed",  # did not happen
    "interrupted",  # like `unknown`, but needs no operator
    "rejected",
    "expired",
    "withdrawn",  # its agent no longer asks for it
    "rolled_back",
]
Decision = Literal["approve", "reject"]

UNSENT: tuple[State, ...] = ("pending", "approved")
UNDECIDED: tuple[State, ...] = ("pending", "breached")
OPEN: tuple[State, ...] = (
    *UNSENT,
    *("dispatching", "executed", "breached", "rolling_back", "unknown"),
)

APPROVALS_PATH = "/v1/approvals"
PAGE_PATH = "/approvals"
SIGNATURE_NAMESPACE = "fleetspec-approval"
SIGNATURE_SECONDS = 300
MAX_REASON_CHARACTERS = 500


class Intent(Record, frozen=True, kw_only=True):
    """The exact request to a service without its credentials, or a tool call inside the guest."""

    kind: Literal["http", "model", "mcp", "guest", "workspace"]
    service: str | None = None
    method: str | None = None
    path: str | None = None  # normalised, and relative to the service's URL
    query: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""  # for a tool in the guest, its arguments as JSON
    tool: str | None = None
    unreadable: str | None = None  # why the rules cannot classify it reliably

    @property
    def in_guest(self) -> bool:
        return self.kind in ("guest", "workspace")

    @property
    def what(self) -> str:
        """A short description, without the arguments."""
        if self.kind == "workspace":
            return f"workspace {self.tool}"[:200]
        words = [self.service, self.tool] if self.tool else [self.service, self.method, self.path]
        return " ".join(filter(None, words))[:200]

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()


class Action(Record, frozen=True, kw_only=True):
    """A row of the ledger. Its arguments and its reply are sealed beside the instance."""

    format: int = 1
    id: str
    call: str  # the supervisor's id for it
    key: str | None = None  # the idempotency key, from the framework or derived from the client's
    instance: str
    instance_id: str
    family: str  # the instance's id; for a fork, that of the original instance
    tenant: str
    tier: TierName
    what: str
    in_guest: bool = False
    digest: str  # of its Intent
    fingerprint: str  # equal for all spellings of one request
    headers_digest: str | None = None  # None, in an older row, is equal to any
    state: State
    detail: str = ""
    created: float
    sent: float | None = None
    checkpoint: str | None = None
    frozen_at: float = 0.0  # when the agent was frozen for that checkpoint, if that is known
    repeats: str | None = None  # an earlier action that it is equal to
    approvers: str | None = None
    expires: float | None = None
    announced: bool = False
    decided_by: str | None = None
    # Nobody asked for its rollback, so a quarantine replaces one that would undo callers' work.
    spares_callers: bool = False

    @property
    def is_replicated(self) -> bool:
        """Whether, with `backup`, the action is replicated to the bucket before it is sent."""
        return self.tier in ("high", "critical") or self.approvers is not None

    @property
    def needs_an_outcome(self) -> bool:
        """Whether an operator must resolve the action if its outcome is unknown."""
        return self.approvers is not None if self.in_guest else self.tier != "low"


class Shown(Record, frozen=True, kw_only=True):
    host: str
    action: Action
    intent: Intent | None = None  # only when one action is asked for, and until it is pruned

    @property
    def seen(self) -> str:
        """The state and the digest of the arguments, to which a decision is bound."""
        return f"{self.action.state}:{self.intent.digest if self.intent else ''}"


class Query(Record, frozen=True, kw_only=True):
    id: str | None = None
    instance: str | None = None  # an instance, an agent or a tenant
    closed: bool = False  # include closed actions
    limit: int = 200


class Resolution(Record, frozen=True, kw_only=True):
    id: str
    happened: bool
    reason: str = ""


class Statement(Record, frozen=True, kw_only=True):
    """An approver's query or decision. Without an id, it lists the actions that wait for them."""

    format: int = 1
    fleet: str = ""
    host: str = ""
    at: float = 0.0
    id: str | None = None
    decision: Decision | None = None
    seen: str = ""
    reason: str = ""


class Signed(Record, frozen=True, kw_only=True):
    statement: bytes
    key: str  # the type and the base64 of an SSH public key
    signature: str  # from `ssh-keygen -Y sign`
