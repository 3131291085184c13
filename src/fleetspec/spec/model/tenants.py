"""Images, agents and the tenants that own them."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from fleetspec.spec.model.base import REQUIRED, Many, OneOrMany, Section, Table, setting
from fleetspec.spec.model.quantities import Count, Flag, GuestSize, Interval, Port, Size, whole
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Command,
    CopyTarget,
    Cron,
    Egress,
    GuestPath,
    Header,
    Label,
    LocalPath,
    Mirror,
    Name,
    PersistPath,
    PublicKey,
    Text,
    Url,
    Variable,
    matching,
)

DEFAULT_SUSPEND = "interactive"
MAX_INSTANCES = 200_000

Package = Annotated[
    str,
    matching(
        r"[a-z0-9][a-z0-9+.-]+(?:=[A-Za-z0-9.+:~-]+)?", "package name", "list each one separately"
    ),
]
Suite = Annotated[str, matching(r"[a-z][a-z-]{1,31}", "suite", "write a name such as trixie")]
OciReference = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,511}(?:@sha256:[0-9a-f]{64})?",
        "image reference",
        "write REGISTRY/NAME:TAG",
        echo=False,
    ),
]
HttpPath = Annotated[str, matching(r"/[!-~]{0,1023}", "URL path", "write one such as /healthz")]


class Debian(Section):
    """An image built from Debian packages and local files."""

    packages: Many[Package] = setting([], "Packages to install.")
    files: Table[LocalPath, CopyTarget] = setting(
        {},
        "Local files or directories, each with its path in the image. A final `/` means inside.",
        alias="copy",
    )
    suite: Suite = setting("trixie", "The Debian release.")
    mirror: Mirror | None = setting(None, "The Debian mirror to build from.")
    revision: Text = setting(
        "", "Free text. Change it to rebuild from the mirror's current packages."
    )


class Image(Section):
    """An agent's read-only file system, from either `debian` or `oci`."""

    debian: Debian | None = setting(None, "A recipe. It needs `command`.")
    oci: OciReference | None = setting(None, "A container image.", pending=True)
    command: Command | None = setting(None, "The program that serves HTTP, and its arguments.")
    env: Table[Variable, Text] = setting({}, "Environment variables. An agent's override them.")
    workdir: GuestPath = setting("/", "Where the command starts.")
    start: Literal["fresh", "warm"] = setting(
        "fresh", "`warm` templates hold the agent already running; `fresh` ones stop before it."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.debian is None) == (self.oci is None):
            raise ValueError("needs exactly one source; give either `debian` or `oci`")
        if self.debian and not self.command:
            raise ValueError("has no `command`; add the one that starts the agent")
        return self


class Service(Section):
    """Something that agents reach through the gateway, which adds the credentials."""

    kind: Literal["http", "model", "mcp"] = setting("http", "Its protocol.")
    url: Url = setting(REQUIRED, "Its base URL.")
    bearer: Secret | None = setting(None, "A bearer token.")
    headers: Table[Header, Secret] = setting({}, "Other credentials, by header.")
    idempotency_header: Header | None = setting(None, "The header that carries an idempotency key.")


class Hooks(Section):
    """Commands that run in the guest."""

    quiesce: Command | None = setting(None, "Before a capture.")
    after_restore: Command | None = setting(None, "After a wake, restore or fork.")
    verify: Command | None = setting(
        None, "Then, and in drills. It must pass for requests to flow."
    )


class PerUser(Section):
    """One instance for each user, made on that user's first request."""

    max: Annotated[int, whole(1, 10**7)] = setting(REQUIRED, "The most instances.")
    expire_after: Interval | None = setting(None, "Erase an instance unused for this long.")


class Blueprint(Section):
    """An agent's settings. Overriding merges `env`, `secrets` and `hooks` and replaces the rest."""

    extends: Name | None = setting(None, "A blueprint to start from.")
    image: Name | None = setting(None, "One of `images`. Every agent needs one.")
    count: Annotated[int, whole(1, MAX_INSTANCES)] | None = setting(
        None, "Makes the instances `TENANT/AGENT/1` and up, in place of `TENANT/AGENT`."
    )
    vcpus: Annotated[int, whole(1, 32)] = setting(1, "Virtual CPUs.")
    memory: GuestSize = setting("256MiB", "Memory, in whole MiB.")
    disk: GuestSize = setting("2GiB", "The sparse, writable disk. It can grow but not shrink.")
    port: Port = setting(8080, "Where the agent serves HTTP.")
    health: HttpPath | None = setting(None, "A path that answers once the agent is ready.")
    env: Table[Variable, Text] = setting(
        {}, "Environment variables. `FLEETSPEC_` names are reserved."
    )
    secrets: Table[Variable, Secret] = setting({}, "Secrets to hand to the guest, by name.")
    persist: Many[PersistPath] = setting(
        ["/data", "/home", "/root"], "Paths that survive a change of image."
    )
    hooks: Hooks = setting({}, "Commands around sleeps and restores.")
    suspend: Name = setting(DEFAULT_SUSPEND, "One of `suspend_policies`.")
    snapshots: Name | None = setting(None, "One of `snapshot_policies`.")
    on_incompatible: Literal["refuse", "cold_boot"] = setting(
        "refuse", "What to do when the saved memory cannot be restored on the host."
    )
    protect: Flag = setting(False, "No apply may destroy its instances.")
    per_user: PerUser | None = setting(None, "In place of `count`.", pending=True)
    egress: Many[Egress] = setting([], "Names or networks that it may connect to.", pending=True)
    wake: Many[Cron] = setting([], "When to wake it.", pending=True)
    services: Many[Name] = setting([], "The services it may call. It needs `risk`.", pending=True)
    risk: Name | None = setting(None, "One of `risk_policies`.", pending=True)
    consistency_group: Name | None = setting(None, "One of `consistency_groups`.", pending=True)


class Agent(Blueprint):
    """An agent takes every key of a blueprint, and one more."""

    renamed_from: OneOrMany[Name] = setting(
        [], "Earlier names in this tenant, whose state it keeps."
    )


class Selector(Section):
    """The hosts that match every key given."""

    group: OneOrMany[Name] = setting([], "In one of these groups.")
    labels: Table[Label, Text] = setting({}, "With all these labels.")


class Budget(Section):
    """A tenant's limits over the whole fleet, which are divided among its hosts."""

    instances: Count | None = setting(None, "Instances, awake or asleep.")
    awake: Count | None = setting(None, "Instances awake at once.")
    memory: Size | None = setting(None, "Memory of those awake.")
    storage: Size | None = setting(None, "Disks and snapshots.")
    model_tokens_per_day: Count | None = setting(None, "Tokens through `model` services.")


class Client(Section):
    """An application that calls a tenant's agents."""

    tokens: OneOrMany[Secret] = setting(REQUIRED, "Its token, or two while rotating.")
    agents: Many[Name] = setting([], "Limits it to these agents.")


class Approver(Section):
    """A person who may approve actions."""

    public_key: PublicKey | None = setting(None, "For signed approvals.")
    token: Secret | None = setting(None, "For the approval page.")

    @model_validator(mode="after")
    def _can_prove_identity(self) -> Self:
        if not (self.public_key or self.token):
            raise ValueError("has no way to approve; give `public_key` or `token`")
        return self


class Notify(Section):
    """Where to send word."""

    webhook: Secret = setting(REQUIRED, "The URL to post to.")


class Approvers(Section):
    """People of whom any one may approve."""

    members: Table[Name, Approver] = setting(REQUIRED, "By name.")
    notify: Notify | None = setting(None, "Where approvals are announced.")


class Tenant(Section):
    """An owner of agents. Snapshots and forks never cross between tenants."""

    key: OneOrMany[Secret] = setting(
        REQUIRED, "Seals its snapshots; at least 16 bytes. While rotating, a list, newest first."
    )
    hosts: Selector = setting({}, "Where its agents may be placed. By default, anywhere.")
    agents: Table[Name, Agent] = setting({}, "By name.")
    budget: Budget | None = setting(None, "Its limits.", pending=True)
    clients: Table[Name, Client] = setting({}, "By name.", pending=True)
    approvers: Table[Name, Approvers] = setting({}, "By name.", pending=True)
    services: Table[Name, Service] = setting({}, "Services for this tenant alone.", pending=True)
