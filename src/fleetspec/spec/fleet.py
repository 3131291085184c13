"""A fleet with every default, override and reference resolved. Sizes are bytes, times seconds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fleetspec.contract.access import Role, Scope
from fleetspec.contract.host import (
    Hooks,
    Limits,
    Size,
    SnapshotPolicy,
    SuspendPolicy,
    fingerprint,
)
from fleetspec.contract.risk import WebhookFormat
from fleetspec.contract.write_log import LogPolicy
from fleetspec.spec.dockerfile import Dockerfile
from fleetspec.spec.git import Repository
from fleetspec.spec.groups import GroupStore
from fleetspec.spec.model.callers import Approvers
from fleetspec.spec.model.expectations import Test
from fleetspec.spec.model.groups import ConsistencyGroup
from fleetspec.spec.model.hosts import (
    Backup,
    Capacity,
    Failover,
    Guest,
    Metrics,
    Stage,
    Storage,
    Tracing,
)
from fleetspec.spec.model.policies import ReviewRule, RiskPolicy
from fleetspec.spec.model.prices import Prices
from fleetspec.spec.model.services import Service
from fleetspec.spec.model.tenants import Budget, PerUser
from fleetspec.spec.oci import Archived, Published
from fleetspec.spec.problems import Position
from fleetspec.spec.secrets import SecretRef
from fleetspec.spec.tree import Source


@dataclass(frozen=True)
class Firecracker:
    version: str
    archive: Path | str | None  # a file, a URL, or None for the official download
    sha256: str  # of the archive: as given, or else that of the official x86_64 one


@dataclass(frozen=True)
class Ssh:
    """A host's SSH settings. Those that the spec leaves out are None."""

    user: str | None = None
    port: int | None = None
    key: Path | None = None
    known_hosts: Path | None = None
    jump: str | None = None


@dataclass(frozen=True)
class Deploy:
    name: str  # its path from the fleet's directory, or a built-in one's name
    path: Path = field(compare=False)
    files: Mapping[str, str]  # the digests of the files beside it, its own included


@dataclass(frozen=True)
class Deploys:
    before: tuple[Deploy, ...] = ()
    after: tuple[Deploy, ...] = ()
    data: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, SecretRef] = field(default_factory=dict)

    @property
    def every(self) -> tuple[Deploy, ...]:
        return (*self.before, *self.after)

    @property
    def digest(self) -> str:
        """This is empty for a host without deploys."""
        stages = [[(d.name, dict(d.files)) for d in own] for own in (self.before, self.after)]
        return fingerprint((stages, dict(self.data), list(self.secrets))) if self.every else ""


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    peer_address: str
    group: str
    labels: Mapping[str, str]
    capacity: Capacity
    ssh: Ssh
    ssh_as_written: Mapping[str, object]  # the same wherever the fleet is checked out
    storage: Storage
    host_key: str | None
    kvm: bool
    state: Literal["active", "draining", "lost"]
    price_month: float | None = None
    deploys: Deploys = field(default_factory=Deploys)

    @property
    def usable_disk(self) -> int:
        return max(0, self.capacity.disk - self.storage.reserve.of(self.capacity.disk))

    def can_run(self, agent: "Agent") -> bool:
        size, has = agent.largest, self.capacity
        return size.vcpus <= has.vcpus and size.memory <= has.memory and size.disk <= has.disk


@dataclass(frozen=True)
class Copy:
    """A local file or directory that a build takes."""

    source: Path
    destination: str  # A final `/` means inside.
    # For ignore files: the fleet's or the included directory, and the path from it to the source.
    fleet_directory: Path = field(compare=False)
    from_fleet: str = field(compare=False)
    # The real paths in it that no build gets, such as secrets and the fleet's own files.
    withheld: frozenset[Path] = field(compare=False)


@dataclass(frozen=True)
class DebianRecipe:
    packages: tuple[str, ...]  # with those that `pip` and `npm` need
    pip: tuple[Copy, ...]  # the requirements file, and then the files that it names
    npm: tuple[Copy, ...]  # package.json, and then the other files that npm reads
    copy: tuple[Copy, ...]
    run: tuple[str, ...]
    suite: str
    mirror: str | None
    revision: str


@dataclass(frozen=True)
class DockerBuild:
    context: Copy
    dockerfile: Dockerfile
    engine_ignores: str  # the lines of an ignore file that only build engines know
    target: str | None
    args: Mapping[str, str]
    bases: tuple[Published, ...]


@dataclass(frozen=True)
class Image:
    """An image has one of `build`, `debian` and `oci`, or none if it is promoted."""

    name: str
    build: DockerBuild | None
    debian: DebianRecipe | None
    oci: Archived | Published | None
    build_secrets: Mapping[str, SecretRef]
    command: tuple[str, ...]  # empty: the container image's own
    env: Mapping[str, str]
    workdir: str  # empty: the container image's own
    start: Literal["fresh", "warm"]

    @property
    def is_promoted(self) -> bool:
        return not (self.build or self.debian or self.oci)

    @property
    def published(self) -> tuple[Published, ...]:
        """What it takes from registries."""
        if self.build:
            return self.build.bases
        return (self.oci,) if isinstance(self.oci, Published) else ()


@dataclass(frozen=True)
class Canary:
    image: str
    env: Mapping[str, str]  # the agent's, over that image's
    share: float
    keys: tuple[str, ...]


@dataclass(frozen=True)
class OnDemand:
    images: Mapping[str, Mapping[str, str]]  # the agent's `env` over each image's
    sizes: Mapping[str, Size]
    max_lifetime: float | None


@dataclass(frozen=True)
class Agent:
    tenant: str
    name: str
    image: str
    canary: Canary | None
    count: int | None
    vcpus: int
    memory: int
    disk: int
    port: int  # NO_PORT if it serves no HTTP
    public_ports: tuple[int, ...]
    fixed_port: bool  # The spec names the default port.
    health: str | None
    env: Mapping[str, str]  # over the image's
    secrets: Mapping[str, SecretRef]
    persist: tuple[str, ...] | None  # None: all that the agent made
    hooks: Hooks
    suspend: SuspendPolicy
    snapshots: SnapshotPolicy
    on_incompatible: Literal["refuse", "cold_boot"]
    protect: bool
    renamed_from: tuple[str, ...]
    per_user: PerUser | None  # also of an `on_demand` agent
    on_demand: OnDemand | None
    self_service: tuple[Literal["checkpoint", "fork"], ...]
    write_log: LogPolicy | None
    egress: tuple[str, ...]
    limits: Limits
    wake: tuple[str, ...]
    services: Mapping[str, Service]
    service_secrets: Mapping[str, SecretRef]  # by path in a release
    risk: RiskPolicy | None
    risk_name: str | None
    consistency_group: ConsistencyGroup | None
    stores: tuple[GroupStore, ...]  # of that group

    @property
    def id(self) -> str:
        return f"{self.tenant}/{self.name}"

    @property
    def images(self) -> set[str]:
        others = self.on_demand.images if self.on_demand else ()
        return {self.image, *others, *([self.canary.image] if self.canary else ())}

    @property
    def largest(self) -> Size:
        """The most of each resource that one of its instances may have."""
        sizes = (self, *(self.on_demand.sizes.values() if self.on_demand else ()))
        return Size(**{key: max(getattr(s, key) for s in sizes) for key in Size.__struct_fields__})

    @property
    def group_secrets(self) -> dict[str, SecretRef]:
        return {name: secret for store in self.stores for name, secret in store.secrets.items()}

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of its declared instances. Per-user instances are not known in advance."""
        if self.per_user:
            return ()
        return tuple(map(str, range(1, self.count + 1))) if self.count else ("",)


@dataclass(frozen=True)
class Client:
    tokens: tuple[SecretRef, ...]
    agents: tuple[str, ...]
    scopes: tuple[Scope, ...]
    rate: int


@dataclass(frozen=True)
class Operator:
    role: Role
    tokens: tuple[SecretRef, ...]
    tenants: tuple[str, ...]  # empty: all


@dataclass(frozen=True)
class Ingress:
    address: str | None  # None: every address
    port: int
    tls: tuple[SecretRef, SecretRef] | None  # the certificate and its key
    peer_port: int
    keep_alive: float
    public_url: str | None  # with `{host}`


@dataclass(frozen=True)
class Tenant:
    name: str
    keys: tuple[SecretRef, ...]  # newest first
    hosts: tuple[str, ...]  # those that its selector matches
    agents: Mapping[str, Agent]
    budget: Budget | None
    clients: Mapping[str, Client]
    approvers: Mapping[str, Approvers]
    approver_secrets: Mapping[str, SecretRef]  # by path in a release


@dataclass(frozen=True)
class Fleet:
    """A whole fleet. Its mappings are read-only, and sorted by name."""

    name: str
    path: Path  # the file or directory, as it was named
    directory: Path  # absolute
    firecracker: Firecracker
    guest: Guest
    hosts: Mapping[str, Host]
    rollout: tuple[Stage, ...]  # covers every host
    alert_secrets: Mapping[str, SecretRef]  # by path in a release
    alert_format: WebhookFormat
    review: Mapping[str, ReviewRule]
    checks: Mapping[str, str]  # each file's digest, by its path from the fleet's directory
    tests: Mapping[str, Test]
    images: Mapping[str, Image]
    promote_from: Path | None
    repositories: Mapping[str, Repository]  # of the `git` stores in use, by `git_key`
    tenants: Mapping[str, Tenant]
    operators: Mapping[str, Operator]
    ingress: Ingress | None
    metrics: Metrics | None
    tracing: Tracing | None
    tracing_secrets: tuple[SecretRef, ...]  # in the order of `tracing.headers`
    backup: Backup | None
    backup_keys: tuple[SecretRef, ...]  # in the order of `backup.secrets`
    failover: Failover | None
    prices: Prices | None
    suspend_policies: Mapping[str, SuspendPolicy]  # with the built-in ones
    source: Source = field(compare=False, repr=False)

    def agents(self) -> Iterator[Agent]:
        for tenant in self.tenants.values():
            yield from tenant.agents.values()

    @property
    def images_in_use(self) -> set[str]:
        return {image for agent in self.agents() for image in agent.images}

    @property
    def renames(self) -> dict[str, str]:
        """The current TENANT/AGENT for each earlier one."""
        return {f"{a.tenant}/{old}": a.id for a in self.agents() for old in a.renamed_from}

    @property
    def living_hosts(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.state != "lost"]

    def position(self, *path: str | int) -> Position:
        """Return where a key is written, as in `position("hosts", "kvm-1", "address")`."""
        return self.source.position(*path)


def instance_name(agent_id: str, key: str) -> str:
    return f"{agent_id}/{key}" if key else agent_id
