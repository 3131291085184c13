"""A host's configuration of services, risk policies and approvers."""

from typing import Literal, get_args

import msgspec

from fleetspec.contract.record import Record

TierName = Literal["low", "medium", "high", "critical"]
TIERS: tuple[TierName, ...] = get_args(TierName)
WebhookFormat = Literal["slack", "teams", "discord", "pagerduty"]

# Where the supervisor listens, inside the guest. Tools in the guest ask under GATE.
DOOR_PORT = 7411
DOOR = f"http://127.0.0.1:{DOOR_PORT}"
GATE = "-"
# In place of a service's name, among the credentials. No service can have this name.
CLASSIFIER = "_classifier"
GATEWAY_VARIABLE = "FLEETSPEC_GATEWAY_URL"


def url_variable(service: str) -> str:
    return f"FLEETSPEC_SERVICE_{service.upper().replace('-', '_')}_URL"


def credential_path(tenant: str, service: str, key: str) -> str:
    """Return the credential's path in a release. It is apart from the secrets that guests get."""
    return f"secrets/tenants/{tenant}/services/{service}/{key}"


def webhook_path(tenant: str, approvers: str) -> str:
    return f"secrets/tenants/{tenant}/approvers/{approvers}/webhook"


def routing_key_path(webhook: str) -> str:
    """PagerDuty's key lies beside the file with the webhook's URL."""
    return f"{webhook}-routing-key"


def token_path(tenant: str, approvers: str, member: str) -> str:
    return f"secrets/tenants/{tenant}/approvers/{approvers}/tokens/{member}"


def bare_key(line: str) -> str:
    """Return an SSH public key without its comment."""
    return " ".join(line.split()[:2])


class OAuthConfig(Record, frozen=True, kw_only=True):
    token_url: str
    client_id: str
    client_auth: Literal["basic", "body"] = "basic"
    parameters: dict[str, str] = msgspec.field(default_factory=dict)  # with any `scope`
    client_secret: bool = False
    refresh_token: bool = False

    @property
    def secrets(self) -> tuple[str, ...]:
        """The names of its files among the service's credentials."""
        return ("client_secret",) * self.client_secret + ("refresh_token",) * self.refresh_token


class ServiceConfig(Record, frozen=True, kw_only=True):
    kind: Literal["http", "model", "mcp"]
    url: str
    bearer: bool = False
    headers: tuple[str, ...] = ()  # names only
    idempotency_header: str = "Idempotency-Key"
    plain_headers: dict[str, str] = msgspec.field(default_factory=dict)
    oauth: OAuthConfig | None = None


class Review(Record, frozen=True, kw_only=True):
    deny_paths: tuple[str, ...] = ()
    max_changed_files: int | None = None
    # None: roll back if that undoes no other caller's work, and else ask or quarantine.
    otherwise: Literal["rollback", "sandbox", "ask"] | None = None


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
    kind: str | None = None
    method: str | None = None
    path: str | None = None
    tool: str | None = None
    command: str | None = None
    writes: str | None = None
    when: dict[str, Condition] = msgspec.field(default_factory=dict)


class Classifier(Record, frozen=True, kw_only=True):
    url: str
    timeout: float
    token: str | None = None  # its file's name among the credentials of CLASSIFIER


class RiskPolicy(Record, frozen=True, kw_only=True):
    tiers: dict[TierName, Tier]
    default: TierName
    rules: tuple[Rule, ...] = ()
    classifier: Classifier | None = None

    @property
    def longest_wait(self) -> float:
        approvals = (tier.approval for tier in self.tiers.values() if tier.approval)
        return max((approval.within for approval in approvals), default=0)

    def asked_about(self, tier: TierName) -> Approval | None:
        """Return the approval that decides on a breach of the tier's review."""
        approvals = (self.tiers.get(name, Tier()).approval for name in (tier, "critical"))
        return next(filter(None, approvals), None)


class Approver(Record, frozen=True, kw_only=True):
    public_key: str | None = None
    token: bool = False


class Approvers(Record, frozen=True, kw_only=True):
    members: dict[str, Approver]
    webhook: bool = False
    webhook_format: WebhookFormat = "slack"
