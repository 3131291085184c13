"""Hosts, what is installed on them, and the order in which they change."""

import ipaddress
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from fleetspec.contract import layout
from fleetspec.contract.host import KEEP_ALIVE_SECONDS
from fleetspec.policy.compatibility import release_number
from fleetspec.spec import releases
from fleetspec.spec.model.base import REQUIRED, Section, Table, scalar, setting
from fleetspec.spec.model.deploys import Deploys
from fleetspec.spec.model.quantities import (
    Batch,
    Count,
    Duration,
    Flag,
    Interval,
    Port,
    Price,
    Reserve,
    Sample,
    Size,
    whole,
)
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Address,
    Header,
    Jump,
    Label,
    LocalPath,
    Mirror,
    Name,
    PublicKey,
    StoragePath,
    Text,
    Url,
    User,
    matching,
    parse_url,
)
from fleetspec.spec.problems import shown

DEFAULT_GROUP = "default"
PEER_ADDRESS = "peer_address"


def _release(text: str) -> str:
    version = text.removeprefix("v")
    if not re.fullmatch(r"(?:0|[1-9][0-9]{0,3})(?:\.(?:0|[1-9][0-9]{0,3})){2}", version):
        raise ValueError(f'{shown(text)} is not a release; write all three numbers, as in "1.16.2"')
    if release_number(version) < releases.OLDEST_USABLE:
        raise ValueError(f"{version} is too old to run; use {releases.DEFAULT_VERSION}")
    return version


def _archive(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("is not a path or a URL; write one on a single line")
    return parse_url(text) if "://" in text else text


def _ip_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError(f"{shown(text)} is not an IP address; write one such as 0.0.0.0") from None


def _metrics_address(text: str) -> str:
    try:
        return text if text == PEER_ADDRESS else _ip_address(text)
    except ValueError as error:
        raise ValueError(f"{error}, or {PEER_ADDRESS}") from None


IpAddress = Annotated[str, scalar(_ip_address, "IP address")]
Sha256 = Annotated[str, matching(r"[0-9a-fA-F]{64}", "SHA-256", "write its 64 hexadecimal digits")]


class Firecracker(Section):
    """The Firecracker release that hosts run."""

    version: Annotated[str, scalar(_release, "release")] = setting(
        releases.DEFAULT_VERSION,
        f"The checksums of {', '.join(releases.CHECKSUMS)} are built in. "
        "Any other release needs `archive` and `sha256`.",
    )
    archive: Annotated[str, scalar(_archive, "path or URL")] | None = setting(
        None, "A release archive to use in place of the official download."
    )
    sha256: Sha256 | None = setting(None, "The archive's checksum.")
    allow_unsupported: Flag = setting(
        False, "Accept a release that is out of support or has a known flaw: any before 1.16.2."
    )


class Guest(Section):
    """The guest's kernel and system drive, which are built from Debian packages."""

    mirror: Mirror | None = setting(None, "The Debian mirror to build from.")
    revision: Text = setting("", "Any text. Change it to rebuild with the newest packages.")


class Ssh(Section):
    """How to reach a host. Key by key, a host overrides its group, and a group the fleet.

    Settings that are left out come from `ssh -G`, including certificates, jump hosts and
    `ProxyCommand`. Keys, including security keys, may be in ssh-agent. An unknown or changed host
    key is always an error. A jump host's key must be in `known_hosts`, and its user defaults to
    `ssh.user`. sudo must not have `requiretty`. Passwords, host certificates, post-quantum key
    exchange, ChaCha20 and UMAC are not supported. fleetspec never changes sshd.
    """

    user: User | None = setting(None, "Root, or a user with passwordless sudo.")
    port: Port | None = setting(None, "The SSH port.")
    key: LocalPath | None = setting(None, "A private key file.")
    known_hosts: LocalPath | None = setting(None, "A file of trusted host keys.")
    jump: Jump | None = setting(None, "A host to connect through, as `[USER@]HOST[:PORT]`.")


class Storage(Section):
    """Where a host keeps images, disks and snapshots. It is overridden as `ssh` is."""

    path: StoragePath = setting(layout.DEFAULT_STORAGE, "A directory for fleetspec alone.")
    reserve: Reserve = setting("5%", "Space to keep free. New instances are refused below it.")
    overcommit: Annotated[int, whole(1, 1000)] = setting(
        10,
        "Disks are sparse and snapshots small, so placement lets the disk and memory sizes of a "
        "host's instances add up to this many times its disk. 1 gives each its full size.",
    )


class Group(Section):
    """Hosts that share settings and are rolled out together."""

    ssh: Ssh = setting({}, "Overrides the fleet's `ssh`.")
    storage: Storage = setting({}, "Overrides the fleet's `storage`.")
    labels: Table[Label, Text] = setting({}, "Labels for all its hosts.")
    deploys: Deploys = setting({}, "Additions to the fleet's `deploys`.")


class Capacity(Section):
    """The resources of a host that placement may use."""

    vcpus: Annotated[int, whole(1, 4096)] = setting(REQUIRED, "The most for any one agent.")
    memory: Size = setting(REQUIRED, "The most for one agent, and for all that never sleep.")
    disk: Size = setting(REQUIRED, "The size of the storage volume.")


class Host(Section):
    """A Linux server."""

    address: Address = setting(REQUIRED, "Its host name or IP address, for SSH.")
    capacity: Capacity = setting(REQUIRED, "The resources that placement may use.")
    peer_address: Address | None = setting(
        None, "Where other hosts forward requests to it. By default, `address`."
    )
    group: Name = setting(DEFAULT_GROUP, "The group that the host belongs to.")
    labels: Table[Label, Text] = setting({}, "Labels by which tenants select hosts.")
    ssh: Ssh = setting({}, "Overrides the group's `ssh`.")
    storage: Storage = setting({}, "Overrides the group's `storage`.")
    deploys: Deploys = setting({}, "Additions to the group's `deploys`.")
    host_key: PublicKey | None = setting(None, "Its public SSH key, in place of `known_hosts`.")
    kvm: Flag = setting(True, "`false` provisions a host that boots no guests.")
    price_month: Price | None = setting(None, "Overrides `prices.host_month`.")
    state: Literal["active", "draining", "lost"] = setting(
        "active",
        "`apply` moves all instances off a `draining` host. A `lost` one is never contacted, "
        "and `host recover` brings its instances up elsewhere.",
    )


class Stage(Section):
    """One group's turn in a rollout.

    A host fails if a changed agent or canary does: if a fifth of the instances that started on it
    do not come up or are crash-looping, or if, after 10 requests, its share of errors is 25 points
    above that of the stable side or of the time before. Sleepers meet a change only when they wake,
    so give a stage a `soak` in which users come.
    """

    group: Name = setting(REQUIRED, "The group's name.")
    batch: Batch = setting("100%", "Hosts in each wave. A percentage rounds down, to at least one.")
    soak: Duration = setting("0s", "How long each wave must stay healthy before the next starts.")
    max_failures: Count = setting(0, "Hosts that may fail, counted over the whole group.")


class Tls(Section):
    """A certificate and its key, in PEM."""

    cert: Secret = setting(REQUIRED, "The certificate chain.")
    key: Secret = setting(REQUIRED, "The private key.")


def _public_url(text: str) -> str:
    parse_url(text.replace("{host}", "host"), ("http", "https"))
    if "?" in text or "#" in text:
        raise ValueError("has a query or a fragment; end it after the port or a path")
    return text.rstrip("/")


class Ingress(Section):
    """Where applications call agents."""

    address: IpAddress | None = setting(
        None, "Where to listen. By default, on every address with `tls`, and on loopback without."
    )
    port: Port = setting(8443, "The port on each host.")
    tls: Tls | None = setting(None, "The certificate to serve.")
    insecure: Flag = setting(False, "Allow an `address` away from loopback without `tls`.")
    peer_port: Port | None = setting(
        None, "Where a tenant's hosts forward requests to each other. By default, the next port."
    )
    keep_alive: Interval = setting(
        f"{KEEP_ALIVE_SECONDS}s",
        "How long an idle connection stays open. Keep it above a load balancer's idle timeout.",
    )
    public_url: Annotated[str, scalar(_public_url, "URL")] | None = setting(
        None,
        "Where a browser reaches each host, for links in notifications. `{host}` stands for its "
        "name. By default, with `tls`, it is the host's address and `port`.",
    )


class Metrics(Section):
    """A page for Prometheus. It asks for no token, and names tenants and agents but no users."""

    address: Annotated[str, scalar(_metrics_address, "IP address or peer_address")] = setting(
        "127.0.0.1", "Where to listen. The word `peer_address` means each host's own."
    )
    port: Port = setting(9464, "The port on each host.")
    insecure: Flag = setting(False, "Allow an `address` away from loopback.")


class Tracing(Section):
    """Where hosts send OpenTelemetry traces, as OTLP over HTTP in JSON.

    A request's span holds its wake, and the calls to services that its agent makes meanwhile, with
    their checkpoints. The ingress continues a caller's `traceparent`, and gives the agent its own.
    While an instance has several requests open, a call joins one only if it carries that header.
    Spans name an instance by its id, and hold no key, path or body. Traced requests share no lease.

    A host sends every 5 s, and keeps up to 4,096 spans while the endpoint fails. `status` says so,
    and counts those that were dropped.
    """

    endpoint: Url = setting(REQUIRED, "The whole URL, which usually ends in `/v1/traces`.")
    headers: Table[Header, Secret] = setting({}, "Credentials, by header.")
    sample: Sample = setting("100%", "The share to trace of requests without a `traceparent`.")
    insecure: Flag = setting(False, "Allow an http:// `endpoint` away from loopback.")


def _long_enough(seconds: float) -> float:
    if seconds < 30:
        raise ValueError("is too short to tell a lost host from a restart; write 30s or more")
    return seconds


class Failover(Section):
    """Has the other hosts take over from one that is lost. It needs `backup` and `ingress`.

    Each host renews a host lease in the bucket twelve times within `after`. A host that cannot asks
    its peers, which are the hosts that share a tenant with it. If none of them reaches the bucket
    either, they promise to take nothing over, and all go on. Otherwise the host cuts its requests
    and its agents' connections three quarters of `after` from its last renewal, and puts its agents
    to sleep. So a host that fails during an outage of the bucket stops its peers too.

    A peer that has seen a host lease unchanged for `after` marks it as lost, by a conditional
    write. Active hosts that the tenant selects then claim its instances and shards, as far as
    their `capacity` allows, with a matching share of each budget. For that, every such host is
    given the tenant's key, images and secrets in advance. What fits nowhere waits for its host.

    A new owner fetches each instance from its last backup at its first request, and meanwhile reads
    the bucket's records to list the others. Until it has, new users of those shards wait, and
    erasures, moves and `agent list` are refused there. Instances that were awake are then woken.

    No host reads another's clock. Monotonic clocks must count while a machine is paused or
    suspended, and their rates may differ by up to 20%. Before an orderly reboot or shutdown, a host
    backs up, and has its peers wait for 20 minutes. To change `backup.url` or `endpoint`, first
    apply without `failover`.
    """

    after: Annotated[Interval, AfterValidator(_long_enough)] = setting(
        "2m", "How long a host must be silent. At least 30s."
    )


class Backup(Section):
    """S3-compatible storage for checkpoints.

    The store must allow get, put, list and delete, and honour `If-Match` and `If-None-Match` on
    writes, which each host tests. MinIO is tested. Amazon S3, Cloudflare R2, DigitalOcean Spaces
    and Ceph should work, but are untested. Google Cloud Storage does not, because S3 clients cannot
    send its conditions. A versioned bucket keeps erased data, so have it expire old versions and
    unfinished uploads.
    """

    url: Annotated[str, scalar(lambda text: parse_url(text, ("s3",)), "URL")] = setting(
        REQUIRED, "`s3://BUCKET/PREFIX`."
    )
    endpoint: Url | None = setting(None, "The server. By default, Amazon S3.")
    insecure: Flag = setting(False, "Allow an http:// `endpoint` away from loopback.")
    region: Name = setting("us-east-1", "The bucket's region.")
    access_key: Secret | None = setting(None, "The access key's id.")
    secret_key: Secret | None = setting(None, "The access key's secret.")
    session_token: Secret | None = setting(
        None, "The token of a temporary key. Run `apply` with a new one before it expires."
    )
    instance_role: Flag = setting(
        False, "Use each host's EC2 instance role, in place of the three keys above."
    )
    every: Interval = setting("15m", "How often to upload.")

    @property
    def secrets(self) -> dict[str, Secret]:
        """The credentials that are given, by key."""
        keys = ("access_key", "secret_key", "session_token")
        return {key: secret for key in keys if (secret := getattr(self, key))}

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        if self.instance_role and self.secrets:
            raise ValueError(
                f"has both `instance_role` and `{next(iter(self.secrets))}`; keep one of them"
            )
        if not (self.instance_role or (self.access_key and self.secret_key)):
            raise ValueError(
                "lacks credentials; give `access_key` and `secret_key`, or `instance_role: true`"
            )
        return self
