"""What an agent asks to do, what became of it, and what people are asked about it."""

import hashlib
from typing import Literal

import msgspec

from fleetspec.contract.record import Record
from fleetspec.contract.risk import TierName

State = Literal[
    "pending",  # waits for approval
    "approved",  # goes when its agent next asks
    "dispatching",  # may have been sent
    "executed",  # waits for its review
    "breached",  # waits for a person to keep it or roll it back
    "rolling_back",
    "unknown",  # waits for `action resolve`
    "done",
    "failed",  # did not happen
    "interrupted",  # as `unknown`, where nobody need look into it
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
    """Exactly what a service will receive, less its credentials; or a tool inside the guest."""

    kind: Literal["http", "model", "mcp", "guest"]
    service: str | None = None
    method: str | None = None
    path: str | None = None  # below the service's URL, in its one spelling
    query: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""  # for a tool in the guest, its arguments as JSON
    tool: str | None = None
    unreadable: str | None = None  # why no rule can vouch for it

    @property
    def what(self) -> str:
        """Without its arguments."""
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
    key: str | None = None  # the framework's, or the one that the service gets for its client's
    instance: str
    instance_id: str
    family: str  # the id of the instance that it, or its fork, came from
    tenant: str
    tier: TierName
    what: str
    in_guest: bool = False
    digest: str  # of its Intent
    fingerprint: str  # the same however it is spelled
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
    def is_witnessed(self) -> bool:
        """With `backup`, the bucket has it before it is sent."""
        return self.tier in ("high", "critical") or self.approvers is not None

    @property
    def needs_an_outcome(self) -> bool:
        """Whether an operator is asked, if nobody knows how it ended."""
        return self.approvers is not None if self.in_guest else self.tier != "low"


class Shown(Record, frozen=True, kw_only=True):
    host: str
    action: Action
    intent: Intent | None = None  # only when one action is asked for, and until it is pruned

    @property
    def seen(self) -> str:
        """What a decision is bound to: these arguments, at this question."""
        return f"{self.action.state}:{self.intent.digest if self.intent else ''}"


class Query(Record, frozen=True, kw_only=True):
    id: str | None = None
    instance: str | None = None  # or an agent, or a tenant
    closed: bool = False  # those too
    limit: int = 200


class Resolution(Record, frozen=True, kw_only=True):
    id: str
    happened: bool
    reason: str = ""


class Statement(Record, frozen=True, kw_only=True):
    """An approver's question or decision. Without an id, it asks what waits for them."""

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
