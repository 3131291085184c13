"""Services, risk policies and approvers, as a host is told of them."""

from typing import Literal, get_args

import msgspec

from fleetspec.contract.record import Record

TierName = Literal["low", "medium", "high", "critical"]
TIERS: tuple[TierName, ...] = get_args(TierName)


class ServiceConfig(Record, frozen=True, kw_only=True):
    kind: Literal["http", "model", "mcp"]
    url: str
    bearer: bool = False
    headers: tuple[str, ...] = ()  # names only
    idempotency_header: str | None = None


class Review(Record, frozen=True, kw_only=True):
    deny_paths: tuple[str, ...] = ()
    max_changed_files: int | None = None
    otherwise: Literal["rollback", "sandbox", "ask"] = "rollback"


class Approval(Record, frozen=True, kw_only=True):
    by: str  # one of the tenant's approvers
    within: float


class Tier(Record, frozen=True, kw_only=True):
    checkpoint: Literal["none", "vm", "group"] = "none"
    review: Review | None = None
    approval: Approval | None = None


class Condition(Record, frozen=True, kw_only=True):
    min: float | None = None
    max: float | None = None
    equals: str | None = None


class Rule(Record, frozen=True, kw_only=True):
    tier: TierName
    service: str | None = None
    method: str | None = None
    path: str | None = None
    tool: str | None = None
    when: dict[str, Condition] = msgspec.field(default_factory=dict)


class RiskPolicy(Record, frozen=True, kw_only=True):
    tiers: dict[TierName, Tier]
    default: TierName
    rules: tuple[Rule, ...] = ()


class Approver(Record, frozen=True, kw_only=True):
    public_key: str | None = None
    token: bool = False


class Approvers(Record, frozen=True, kw_only=True):
    members: dict[str, Approver]
    webhook: bool = False
