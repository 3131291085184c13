"""Agents and the tenants that own them."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from fleetspec.spec.model.base import REQUIRED, Many, OneOrMany, Section, Table, setting
from fleetspec.spec.model.quantities import Count, Flag, GuestSize, Interval, Port, Size, whole
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Command,
    Cron,
    Egress,
    EnvName,
    Header,
    Label,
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

HttpPath = Annotated[str, matching(r"/[!-~]{0,1023}", "URL path", "write one such as /healthz")]


class Service(Section):
    """A server that agents reach through the gateway, which adds its credentials."""

    kind: Literal["http", "model", "mcp"] = setting("http", "Its protocol.")
    url: Url = setting(REQUIRED, "Its base URL.")
    bearer: Secret | None = setting(None, "A bearer token.")
    headers: Table[Header, Secret] = setting({}, "Other credentials, by header.")
    idempotency_header: Header = setting(
        "Idempotency-Key", "Carries the action's id, or a hash of the client's own key."
    )
    insecure: Flag = setting(False, "Allow credentials over http:// away from loopback.")


class Hooks(Section):
    """Commands that run in the guest."""

    quiesce: Command | None = setting(None, "Before a capture.")
    after_restore: Command | None = setting(
        None, "After a wake, restore or fork, and at each `wake` time."
    )
    verify: Command | None = setting(
        None, "Then, and in drills. It must pass for requests to flow."
    )


class PerUser(Section):
    """One instance for each user, made on that user's first request."""

    max: Annotated[int, whole(1, 10**7)] = setting(REQUIRED, "The most instances.")
    expire_after: Interval | None = setting(None, "Erase an instance unused for this long.")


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
    """An agent's settings. Overriding merges `env`, `secrets`, `hooks` and `limits` alone."""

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
    env: Table[EnvName, Text] = setting(
        {}, "Environment variables. `FLEETSPEC_` names are reserved."
    )
    secrets: Table[Variable, Secret] = setting({}, "Secrets to hand to the guest, by name.")
    persist: Many[PersistPath] | None = setting(
        None,
        "The only paths that survive a change of image. By default, all that the agent made does.",
    )
    hooks: Hooks = setting({}, "Commands around sleeps and restores.")
    suspend: Name = setting(DEFAULT_SUSPEND, "One of `suspend_policies`.")
    snapshots: Name | None = setting(
        None, "One of `snapshot_policies`, or `none`. By default, daily and without drills."
    )
    on_incompatible: Literal["refuse", "cold_boot"] = setting(
        "refuse", "What to do when the saved memory cannot be restored on the host."
    )
    protect: Flag = setting(
        False, "No apply may destroy its instances, or make them expire sooner."
    )
    per_user: PerUser | None = setting(None, "In place of `count`.")
    egress: Many[Egress] = setting([], "Names or networks that it may connect to.")
    limits: Limits = setting({}, "Its disk and network rates.")
    wake: Many[Cron] = setting([], "When to wake it, in UTC.")
    services: Many[Name] = setting([], "The services it may call. It needs `risk`.")
    risk: Name | None = setting(None, "One of `risk_policies`, or `standard`.")
    consistency_group: Name | None = setting(None, "One of `consistency_groups`.")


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
    model_tokens_per_day: Count | None = setting(None, "Through `model` services, each UTC day.")


class Client(Section):
    """An application that calls a tenant's agents."""

    tokens: OneOrMany[Secret] = setting(
        REQUIRED, "Its token of 32 or more random characters, or two while rotating."
    )
    agents: Many[Name] = setting([], "Limits it to these agents. Leave it out to allow all.")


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
    insecure: Flag = setting(False, "Allow an http:// URL away from loopback.")


class Approvers(Section):
    """People of whom any one may approve."""

    members: Table[Name, Approver] = setting(REQUIRED, "By name.")
    notify: Notify | None = setting(None, "Where approvals are announced.")


class Tenant(Section):
    """An owner of agents. Snapshots and forks never cross between tenants."""

    key: OneOrMany[Secret] = setting(
        REQUIRED,
        "Seals its snapshots; 32+ random characters. While rotating, a list, newest first.",
    )
    hosts: Selector = setting({}, "Where its agents may be placed. By default, anywhere.")
    agents: Table[Name, Agent] = setting({}, "By name.")
    budget: Budget | None = setting(None, "Its limits.")
    clients: Table[Name, Client] = setting({}, "By name. They need `ingress`.")
    approvers: Table[Name, Approvers] = setting({}, "By name.")
    services: Table[Name, Service] = setting({}, "Services for this tenant alone.")
