"""Agents and the tenants that own them."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from fleetspec.contract import users
from fleetspec.contract.host import DEFAULT_PORT
from fleetspec.spec.model.base import REQUIRED, Many, OneOrMany, Section, Table, setting
from fleetspec.spec.model.callers import Approvers, Client
from fleetspec.spec.model.quantities import (
    Count,
    Flag,
    GuestSize,
    Interval,
    Port,
    PortOrNone,
    Sample,
    Size,
    whole,
)
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.services import Service
from fleetspec.spec.model.words import (
    Command,
    Cron,
    Egress,
    EnvName,
    Label,
    Name,
    PersistPath,
    Text,
    Variable,
    matching,
)

DEFAULT_SUSPEND = "interactive"
MAX_INSTANCES = 200_000

HttpPath = Annotated[str, matching(r"/[!-~]{0,1023}", "URL path", "write one such as /healthz")]


class Hooks(Section):
    """Commands that run in the guest."""

    quiesce: Command | None = setting(None, "Runs before a capture.")
    after_restore: Command | None = setting(
        None, "Runs after a wake, restore or fork, and at each `wake` time."
    )
    verify: Command | None = setting(
        None, "Runs after `after_restore`, and in drills. Requests are served only if it passes."
    )
    replay: Command | None = setting(
        None,
        "Runs before `verify`, to apply the entries in /run/fleetspec/replay. See `write_log`.",
    )


def _roomy(size: int) -> int:
    if size < 4 * 2**20:
        raise ValueError("is too little for the largest entries; write 4MiB or more")
    return size


class WriteLog(Section):
    """A log outside the VM, from which an agent [redoes lost work](agents.md#the-write-log).

    Without an SDK, send a line such as `{"entry": {"add": 1}}` to the Unix socket
    /run/fleetspec/log, and read a line with `index` or `error`. An entry is any JSON of up to
    256 KiB. Entries that wait together are written together, up to about 40 times a second. An
    append fails while a replay is owed, and when a restore or a fork interrupts it. Its entry may
    then still be replayed, as after any other failure.

    The hook or the callback gets up to 1 MiB of entries at a time, and has 60 s for them.
    /run/fleetspec/replay has a line for each, with `index`, `time` and `entry`. Indexes rise, and
    skip one at each restore. If entries are owed and the agent has no hook and no callback, or an
    entry is damaged, the agent is not coherent until that is fixed or a checkpoint is restored.

    Entries are sealed under the instance's key, and go with its moves, backups and erasure. They
    are kept back to its oldest checkpoint, unless the log would exceed `max`. Those after the last
    sleep or checkpoint are never dropped: if they alone reach `max`, appends fail.
    """

    durable: Literal["host", "bucket"] = setting(
        "host",
        "Where an entry is before it is acknowledged. With `bucket`, it outlives its host, takes "
        "three requests, and cannot be appended while the bucket is down.",
    )
    max: Annotated[Size, AfterValidator(_roomy)] = setting("64MiB", "The size of each log.")


class UserBudget(Section):
    """What one user's instance may use in a UTC day, together with its forks.

    A model call that begins within the budget runs to its end. An instance that has used its time
    is put to sleep within seconds, and its callers get 429 until midnight. Operators can still
    enter it with `agent exec`. The counts move with the instance.
    """

    model_tokens_per_day: Count | None = setting(None, "Tokens of `model` services.")
    awake_per_day: Interval | None = setting(None, "Time awake.")


class PerUser(Section):
    """One instance for each user, made on that user's first request.

    A key is 1 to 256 bytes of UTF-8 without NUL, compared byte for byte, so `Ann` and `ann` are two
    users. The first byte of its SHA-256, modulo 64, picks its shard. Each shard has a host and a
    share of `max`, so one host can be full before the total is reached. Forks do not count towards
    `max`. An agent cannot change between `count` and `per_user`.
    """

    max: Annotated[int, whole(1, 10**7)] = setting(REQUIRED, "The maximum number of instances.")
    expire_after: Interval | None = setting(None, "Erase an instance unused for this long.")
    budget: UserBudget | None = setting(None, "The limits of each user.")


class InstanceSize(Section):
    """A size that an application may choose. What it leaves out is the agent's own."""

    vcpus: Annotated[int, whole(1, 32)] | None = setting(None, "Virtual CPUs.")
    memory: GuestSize | None = setting(None, "Memory, in whole MiB.")
    disk: GuestSize | None = setting(None, "The writable disk.")


class OnDemand(PerUser):
    """Instances that applications create through the [API](api.md). No request creates one.

    They are placed by the shard of their key, and their forks count against `max`. Hosts need room
    for `max` of the largest size. An instance whose image or size leaves the spec restarts on the
    agent's own. `apply` tries out only the agent's own, so the first instance of another waits for
    its template. An instance with its own `env` starts `fresh`.
    """

    max_lifetime: Interval | None = setting(
        None, "Erase a new instance after this long, or sooner if its application asks."
    )
    images: Many[Name] = setting([], "Other `images` that an application may choose.")
    sizes: Table[Name, InstanceSize] = setting({}, "Sizes that it may choose, by name.")


def _key(text: str) -> str:
    if why := users.why_not_a_key(text):
        raise ValueError(f"{why}; write a user's key, or an instance's number")
    return text


class Canary(Section):
    """Another image for some of an agent's instances. They restart on it with their files.

    A key's membership depends on its SHA-256 alone, so it is the same on every host. A fork stays
    on its parent's side. `status` counts from the last change of either side, or from the
    scheduler's start. An error is a reply of 500 or more, or none. Latency is the time to the
    reply's headers, without any wake, rounded up by at most 42%.
    """

    image: Name = setting(REQUIRED, "One of `images`.")
    share: Sample | None = setting(None, "This share of the keys. A larger one keeps its members.")
    keys: Many[Annotated[Text, AfterValidator(_key)]] = setting(
        [], "These users' keys, or numbers of instances, as well."
    )

    @model_validator(mode="after")
    def _has_members(self) -> Self:
        if not (self.share or self.keys):
            raise ValueError("has no members; give `share`, such as 10%, or `keys`")
        return self


def _fast_enough(size: int) -> int:
    if size < 2**16:
        raise ValueError("is too little for a guest to work with; write 64KiB or more")
    return size


Throughput = Annotated[Size, AfterValidator(_fast_enough)]


class Limits(Section):
    """What one VM may use each second. `vcpus` and `memory` bound the rest."""

    disk_throughput: Throughput = setting("256MiB", "Bytes read and written.")
    disk_operations: Annotated[int, whole(10, 10**7)] = setting(10_000, "Reads and writes.")
    network_throughput: Throughput = setting("128MiB", "Bytes, in each direction.")


class Blueprint(Section):
    """An agent's settings. `extends` merges only `env`, `secrets`, `hooks` and `limits`.

    **Names in `egress`.** The host resolves declared names only, also from its `/etc/hosts`. It
    answers with up to eight A and eight AAAA records, and no SRV, TXT or other type. A lookup opens
    those addresses for an hour. A name under a wildcard must be looked up again after a sleep or a
    scheduler restart.

    On port 443, a connection that only a name allows must begin with a TLS hello for an allowed
    name at that address. Other clients need a network rule.

    DNS answers have a TTL of one second. The host resolves services every 10 s and other hosts
    every 5 minutes. A site that shares a service's address is reachable on port 443 by its exact
    name.
    """

    extends: Name | None = setting(None, "A blueprint to start from.")
    image: Name | None = setting(None, "One of `images`. Every agent needs one.")
    canary: Canary | None = setting(None, "A new image, for some instances first.")
    count: Annotated[int, whole(1, MAX_INSTANCES)] | None = setting(
        None, "Makes the instances `TENANT/AGENT/1` and up, in place of `TENANT/AGENT`."
    )
    vcpus: Annotated[int, whole(1, 32)] = setting(1, "Virtual CPUs.")
    memory: GuestSize = setting("256MiB", "Memory, in whole MiB.")
    disk: GuestSize = setting("2GiB", "The sparse, writable disk. It can grow but not shrink.")
    port: PortOrNone = setting(
        DEFAULT_PORT,
        "Where the agent serves HTTP. If this is left out, and a container image exposes only "
        "other ports, the lowest of those is tried too. With `none` it serves no HTTP, and is "
        "used through its [workspace](workspaces.md): its image needs no command, and one that "
        "ends with status 0 is not started again.",
    )
    public_ports: Many[Port] = setting(
        [],
        "Ports of an [E2B sandbox](workspaces.md#moving-from-e2b) that anyone who knows its id "
        "may reach without a token, at `PORT-ID.DOMAIN`. It needs `on_demand`.",
    )
    health: HttpPath | None = setting(
        None, "A path that answers once the agent is ready. It replaces an image's HEALTHCHECK."
    )
    env: Table[EnvName, Text] = setting({}, "Environment variables. `FLEETSPEC_*` is reserved.")
    secrets: Table[Variable, Secret] = setting({}, "Secrets to hand to the guest, by name.")
    persist: Many[PersistPath] | None = setting(
        None, "The paths that survive a change of image. By default, all of the agent's files do."
    )
    hooks: Hooks = setting({}, "Commands that run around sleeps and restores.")
    suspend: Name = setting(DEFAULT_SUSPEND, "One of `suspend_policies`.")
    snapshots: Name | None = setting(
        None, "One of `snapshot_policies`, or `none`. By default, daily and without drills."
    )
    on_incompatible: Literal["refuse", "cold_boot"] = setting(
        "refuse", "What to do when the saved memory cannot be restored on the host."
    )
    protect: Flag = setting(False, "Stop `apply` from destroying instances or shortening expiry.")
    per_user: PerUser | None = setting(None, "One instance for each user, in place of `count`.")
    on_demand: OnDemand | None = setting(None, "Instances made through the API, likewise.")
    egress: Many[Egress] = setting([], "Names or networks that it may connect to.")
    limits: Limits = setting({}, "Its disk and network rates.")
    wake: Many[Cron] = setting(
        [],
        "When to wake it, in UTC. Each due time wakes every instance once, two at a time, and "
        "runs `after_restore` with the reason `schedule`. A time that cannot be delivered is "
        "retried each minute, and only the last missed one is made up. A new schedule skips "
        "earlier times.",
    )
    services: Many[Name] = setting([], "The services it may call. It needs `risk`.")
    risk: Name | None = setting(None, "One of `risk_policies`, or `standard`.")
    self_service: Many[Literal["checkpoint", "fork"]] = setting(
        [], "What the agent may [do to itself](api.md#from-inside-a-guest). It needs `risk`."
    )
    write_log: WriteLog | None = setting(
        None, "A log of its writes, which is replayed after a loss."
    )
    consistency_group: Name | None = setting(None, "One of `consistency_groups`.")


class Agent(Blueprint):
    """An agent takes every key of a blueprint, and one more."""

    renamed_from: OneOrMany[Name] = setting([], "Earlier names, whose state the agent keeps.")


class Selector(Section):
    """The hosts that match every key given."""

    group: OneOrMany[Name] = setting([], "The host is in one of these groups.")
    labels: Table[Label, Text] = setting({}, "The host has all of these labels.")


class Budget(Section):
    """A tenant's limits over the whole fleet, which are divided among its hosts."""

    instances: Count | None = setting(None, "Instances, awake or asleep.")
    awake: Count | None = setting(None, "Instances awake at once.")
    memory: Size | None = setting(None, "The total memory of awake instances.")
    storage: Size | None = setting(None, "The total size of disks and snapshots.")
    model_tokens_per_day: Count | None = setting(None, "Tokens of `model` services per UTC day.")


class Tenant(Section):
    """An owner of agents. Snapshots and forks never cross between tenants."""

    key: OneOrMany[Secret] = setting(
        REQUIRED, "The snapshot key, of 32+ random characters. To rotate, list the newest first."
    )
    hosts: Selector = setting({}, "Where its agents may be placed. By default, anywhere.")
    agents: Table[Name, Agent] = setting({}, "The tenant's agents.")
    budget: Budget | None = setting(None, "The tenant's limits.")
    clients: Table[Name, Client] = setting(
        {}, "Applications that call agents. They need `ingress`."
    )
    approvers: Table[Name, Approvers] = setting({}, "Groups of people who approve actions.")
    services: Table[Name, Service] = setting({}, "Services for this tenant alone.")
