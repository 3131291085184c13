"""The files of a release: what `apply` tells a host. Sizes are bytes, durations seconds."""

import hashlib
from typing import Literal, Self

import msgspec

from fleetspec.contract import layout, users
from fleetspec.contract.access import DEFAULT_RATE, Role, Scope
from fleetspec.contract.groups import GroupConfig
from fleetspec.contract.pauses import DelayBudget, PauseKind
from fleetspec.contract.prices import Prices
from fleetspec.contract.record import Record
from fleetspec.contract.risk import Approvers, RiskPolicy, ServiceConfig, WebhookFormat
from fleetspec.contract.write_log import LogPolicy

FORMAT = 1
# Longer than the 600 s for which common load balancers keep an idle connection.
KEEP_ALIVE_SECONDS = 620
READY_SECONDS = 3600.0
UNRESPONSIVE_SECONDS = 180.0
DEFAULT_PORT = 8080
NO_PORT = 0  # The agent serves no HTTP.


def fingerprint(value: object) -> str:
    """Return a short, stable digest of anything that encodes as JSON."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


class Artifacts(Record, frozen=True, kw_only=True):
    """Names of directories under STORAGE/artifacts. A name is a digest of its inputs."""

    firecracker: str
    guest: str
    scheduler: str
    libraries: str  # completed by layout.libraries_artifact
    stores: str = ""  # likewise: the databases' clients, on a host whose groups need them
    bucket: str = ""  # likewise: the S3 client, in a fleet with `backup`


class IngressConfig(Record, frozen=True, kw_only=True):
    address: str | None  # None: every address
    port: int
    tls: bool
    keep_alive: float = KEEP_ALIVE_SECONDS
    public_url: str | None = None  # where a browser reaches this host


class MetricsConfig(Record, frozen=True, kw_only=True):
    address: str
    port: int


class TracingConfig(Record, frozen=True, kw_only=True):
    endpoint: str
    headers: tuple[str, ...] = ()  # names only
    sample: float = 1.0


class Budget(Record, frozen=True, kw_only=True):
    """This host's share of a tenant's budget. None means no limit."""

    instances: int | None = None
    awake: int | None = None
    memory: int | None = None
    storage: int | None = None
    model_tokens_per_day: int | None = None


class Client(Record, frozen=True, kw_only=True):
    tokens: int  # the number of tokens
    agents: tuple[str, ...] = ()  # empty: all of the tenant's
    scopes: tuple[Scope, ...] = ("call",)
    rate: int = DEFAULT_RATE


class Operator(Record, frozen=True, kw_only=True):
    role: Role
    tenants: tuple[str, ...] = ()  # empty: all


class TenantConfig(Record, frozen=True, kw_only=True):
    budget: Budget = Budget()
    clients: dict[str, Client] = msgspec.field(default_factory=dict)
    approvers: dict[str, Approvers] = msgspec.field(default_factory=dict)
    has_public_ports: bool = False


class Route(Record, frozen=True, kw_only=True):
    """The host of each of an agent's instances, by its key, or by its shard's."""

    per_user: bool = False
    owners: dict[str, str]

    def owner(self, key: str) -> str | None:
        return self.owners.get(users.shard_key(key) if self.per_user and key else key)

    def units(self, agent: str) -> dict[str, str]:
        return {f"{agent}/{key}".rstrip("/"): host for key, host in self.owners.items()}


class PeerConfig(Record, frozen=True, kw_only=True):
    port: int
    addresses: dict[str, str]  # of the hosts that it may forward to
    # The other hosts of each tenant, and of each operator under `access.operator_realm`.
    realms: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


class BackupConfig(Record, frozen=True, kw_only=True):
    url: str
    endpoint: str | None
    region: str
    every: float
    session_token: bool = False  # whether the key is temporary
    instance_role: bool = False  # the host's own role replaces the key

    @property
    def key_files(self) -> tuple[str, ...]:
        """Where a release holds the key's id, its secret and any session token."""
        if self.instance_role:
            return ()
        token = ("secrets/backup/session_token",) if self.session_token else ()
        return (*layout.BACKUP_KEY_FILES, *token)


class Need(Record, frozen=True, kw_only=True):
    """What placement counts against a host for each instance or shard of an agent."""

    stored: int  # the sizes of its disk and memory
    resident: int  # its memory, if it never sleeps


class FailoverConfig(Record, frozen=True, kw_only=True):
    after: float
    room: Need  # what the host has
    needs: dict[str, Need]  # by TENANT/AGENT, of the agents that it may take over
    # The whole fleet's limits, of which a host that takes over gets a larger share.
    budgets: dict[str, Budget]  # by tenant
    maxima: dict[str, int]  # by TENANT/AGENT


class HostConfig(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    fleet: str
    host: str
    storage: str
    reserve_bytes: int = 0
    reserve_fraction: float = 0.0
    kvm: bool = True  # false on a host that is provisioned but boots no guests
    state: str = "active"  # informational: only placement moves instances
    firecracker_version: str
    artifacts: Artifacts
    runtime: str  # digest of the launcher and the units: another one needs a restart
    ingress: IngressConfig | None = None
    metrics: MetricsConfig | None = None
    tenants: dict[str, TenantConfig] = msgspec.field(default_factory=dict)  # if not default
    routes: dict[str, Route] = msgspec.field(default_factory=dict)  # by TENANT/AGENT
    peers: PeerConfig | None = None
    operators: dict[str, Operator] = msgspec.field(default_factory=dict)
    backup: BackupConfig | None = None
    alert_format: WebhookFormat = "slack"
    # The `address` and `peer_address` of every host, as names or IP addresses. It is empty
    # unless an agent on this host has an egress rule with a wildcard or a network.
    fleet_addresses: tuple[str, ...] = ()
    prices: Prices | None = None
    tracing: TracingConfig | None = None
    failover: FailoverConfig | None = None


class Release(Record, frozen=True, kw_only=True):
    """Identifies a release. The digest covers its other files and keyed digests of its secrets."""

    format: int = FORMAT
    digest: str


class Commit(Record, frozen=True, kw_only=True):
    id: str
    time: int
    dirty: bool = False  # the fleet's directory had uncommitted changes

    def __str__(self) -> str:
        return self.id[:12]


class Applied(Record, frozen=True, kw_only=True):
    """The record that a release gets once it has passed its health check."""

    format: int = FORMAT
    commit: Commit | None
    actor: str
    at: float  # when it passed, by the host's clock
    deploys: str = ""  # the digest of the fleet's own, which ran before it passed


class Boot(Record, frozen=True, kw_only=True):
    """The settings that a running agent cannot change. Changing one restarts the agent."""

    image: str  # an artifact; empty for the probe, which runs on the system drive
    command: tuple[str, ...]  # empty: the image's own
    env: dict[str, str] = msgspec.field(default_factory=dict)
    workdir: str = "/"  # empty: the image's own
    port: int = DEFAULT_PORT
    vcpus: int = 1
    memory: int
    disk: int
    start: Literal["fresh", "warm"] = "fresh"


class Hooks(Record, frozen=True, kw_only=True):
    quiesce: tuple[str, ...] = ()
    after_restore: tuple[str, ...] = ()
    verify: tuple[str, ...] = ()
    replay: tuple[str, ...] = ()


class SuspendPolicy(Record, frozen=True, kw_only=True):
    idle_after: float | None  # None: never sleeps by itself
    waiting_after: float | None = None
    wake_timeout: float = 30.0
    verify_disk: Literal["changed", "always"] = "changed"
    unresponsive_after: float | None = UNRESPONSIVE_SECONDS  # None: a hung guest is left running
    ready_for: float = READY_SECONDS
    auto: tuple[PauseKind, ...] = ()  # For these, the threshold above is only the longest.
    delay_budget: DelayBudget | None = None  # of `auto`; None: no limit
    cold_after: float | None = None


class Retention(Record, frozen=True, kw_only=True):
    within: float = 0.0
    daily: int = 0
    weekly: int = 0


class DrillPolicy(Record, frozen=True, kw_only=True):
    every: float
    sample: float = 1.0  # a fraction of the agent's instances


class SnapshotPolicy(Record, frozen=True, kw_only=True):
    every: float | None = None
    keep: Retention | None = None  # None: nothing is pruned
    drill: DrillPolicy | None = None
    implicit: bool = False  # true for the default policy of an agent that names none


class UserBudget(Record, frozen=True, kw_only=True):
    """What one instance may use in a UTC day, with its forks. None means no limit."""

    model_tokens_per_day: int | None = None
    awake_per_day: float | None = None


class PerUser(Record, frozen=True, kw_only=True):
    max: int  # this host's share
    expire_after: float | None = None
    owners: tuple[str, ...]  # the host of each shard
    budget: UserBudget | None = None


class Size(Record, frozen=True, kw_only=True):
    vcpus: int
    memory: int
    disk: int


class OnDemand(Record, frozen=True, kw_only=True):
    """What an application may choose. Such an agent also has `per_user`, which places it."""

    images: dict[str, Boot] = msgspec.field(default_factory=dict)
    sizes: dict[str, Size] = msgspec.field(default_factory=dict)
    max_lifetime: float | None = None


class Choices(Record, frozen=True, kw_only=True):
    """What an application chose for an instance."""

    image: str | None = None
    size: str | None = None
    env: dict[str, str] = msgspec.field(default_factory=dict)


class Limits(Record, frozen=True, kw_only=True):
    """The most that one VM may use each second."""

    disk_throughput: int = 256 * 2**20
    disk_operations: int = 10_000
    network_throughput: int = 128 * 2**20


class Canary(Record, frozen=True, kw_only=True):
    """Another way to start an agent, for some of its instances."""

    boot: Boot
    share: float = 0.0
    keys: tuple[str, ...] = ()

    def includes(self, key: str) -> bool:
        """A key's place depends on the key alone, so a larger share keeps all of a smaller one."""
        digest = hashlib.sha256(b"canary\0" + key.encode()).digest()
        return key in self.keys or int.from_bytes(digest[:6]) < self.share * 2**48


class AgentConfig(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    tenant: str
    name: str
    keys: tuple[str, ...]  # the instances placed here: ("",) for the only one, or ("1", "4")
    boot: Boot
    health: str | None = None
    persist: tuple[str, ...] | None = None  # None: a new image keeps all that the agent made
    hooks: Hooks = Hooks()
    secrets: tuple[str, ...] = ()  # names only
    suspend: SuspendPolicy
    snapshots: SnapshotPolicy = SnapshotPolicy()
    on_incompatible: Literal["refuse", "cold_boot"] = "refuse"
    protect: bool = False
    renamed_from: tuple[str, ...] = ()  # earlier names in this tenant
    per_user: PerUser | None = None
    egress: tuple[str, ...] = ()  # NAME:PORT, *.NAME:PORT, NETWORK:PORT or [NETWORK]:PORT
    wake: tuple[str, ...] = ()  # cron lines, in UTC
    limits: Limits = Limits()
    group: GroupConfig | None = None
    services: dict[str, ServiceConfig] = msgspec.field(default_factory=dict)
    risk: RiskPolicy | None = None
    canary: Canary | None = None
    fixed_port: bool = False  # The spec names the default port, which overrules an image's EXPOSE.
    on_demand: OnDemand | None = None
    self_service: tuple[Literal["checkpoint", "fork"], ...] = ()
    public_ports: tuple[int, ...] = ()
    write_log: LogPolicy | None = None

    @property
    def sides(self) -> tuple[Self, ...]:
        """The agent as its stable instances run it, and then as its canary's do."""
        canary = (msgspec.structs.replace(self, boot=self.canary.boot),) if self.canary else ()
        return (self, *canary)

    def boot_of(self, key: str) -> Boot:
        return self.canary.boot if self.canary and self.canary.includes(key) else self.boot

    def boot_with(self, choices: Choices) -> Boot:
        """A choice that the spec no longer allows gives way to the agent's own setting."""
        allowed = self.on_demand or OnDemand()
        boot = allowed.images.get(choices.image or "", self.boot)
        if size := allowed.sizes.get(choices.size or ""):
            boot = msgspec.structs.replace(boot, **msgspec.structs.asdict(size))
        if self.on_demand and choices.env:  # A warm template's process has its environment already.
            boot = msgspec.structs.replace(boot, env=choices.env | boot.env, start="fresh")
        return boot

    @property
    def artifacts(self) -> tuple[str, ...]:
        stores = self.group.stores if self.group else ()
        images = [side.boot.image for side in self.sides]
        images += (boot.image for boot in (self.on_demand or OnDemand()).images.values())
        return (*images, *(store.prompts.artifact for store in stores if store.prompts))

    def owner(self, key: str) -> str | None:
        """Return the host of a user's instance."""
        return self.per_user.owners[users.shard_of(key)] if self.per_user and key else None

    def declares(self, key: str, host: str) -> bool:
        return key in self.keys or self.owner(key) == host

    def route(self, host: str) -> Route:
        """Return the part of the agent's route that this file on `host` shows."""
        if self.per_user is None:
            return Route(owners=dict.fromkeys(self.keys, host))
        owners = dict(zip(users.SHARD_KEYS, self.per_user.owners, strict=True))
        return Route(per_user=True, owners=owners)

    def unit(self, key: str) -> str:
        """Return the unit that moves between hosts: the instance itself, or its shard."""
        part = users.shard_key(key) if self.per_user else key
        return f"{self.tenant}/{self.name}/{part}".rstrip("/")


class JailerConfig(Record, frozen=True, kw_only=True):
    """The jailer's settings, less the id and uid, which differ for each instance."""

    parent_cgroup: str
    cgroups: dict[str, str]
    resource_limits: dict[str, int]
