"""Agents and the tenants that own them."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from fleetspec.contract import users
from fleetspec.contract.access import DEFAULT_RATE, Role, Scope
from fleetspec.contract.host import DEFAULT_PORT
from fleetspec.contract.risk import WebhookFormat
from fleetspec.policy.intents import HOP_BY_HOP
from fleetspec.spec.model.base import REQUIRED, Many, OneOrMany, Section, Table, setting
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


HeaderValue = Annotated[
    str,
    matching(r"[!-~](?:[ -~]{0,1022}[!-~])?", "header value", "use one line of ASCII", echo=False),
]

_GRANT_FIELDS = {"grant_type", "client_id", "client_secret", "refresh_token", "scope"}
_CREDENTIAL_HEADERS = {"authorization", "proxy-authorization", "cookie", "x-api-key", "api-key"}


class OAuth(Section):
    """An OAuth 2 client. Hosts obtain its access tokens, and renew them before they expire.

    - Each host gets a token at its first call, and another within a minute of the expiry, or after
      five minutes if none is stated. After a 401 it gets one for a later call, at most every 10 s.
      It never repeats the refused call.
    - A call keeps the token that it began with, so an MCP stream that breaks after the expiry
      cannot be resumed.
    - If the host cannot get a token, the call is not sent. The agent gets a 502 with the cause,
      which the journal also has.
    - A host stores a refresh token that the server replaces, and uses it until the spec gives
      another. Hosts do not share it, and backups do not hold it. If each use revokes the last
      token, keep the service's agents on one host.
    - A consistency group's `mcp` store cannot use a service with `oauth`.
    """

    token_url: Url = setting(REQUIRED, "The token endpoint.")
    client_id: Text = setting(REQUIRED, "The client's id.")
    client_secret: Secret | None = setting(None, "The client's secret.")
    refresh_token: Secret | None = setting(
        None, "Use the refresh-token grant, in place of the client-credentials grant."
    )
    scope: OneOrMany[Text] = setting([], "The scopes to ask for.")
    parameters: Table[Header, Text] = setting(
        {}, "More fields of the token request, such as `audience` or `resource`."
    )
    client_auth: Literal["basic", "body"] = setting(
        "basic", "Send the id and the secret by HTTP Basic, or in the request's body."
    )

    @model_validator(mode="after")
    def _has_a_grant(self) -> Self:
        if not (self.client_secret or self.refresh_token):
            raise ValueError("has no way to get a token; give `client_secret` or `refresh_token`")
        if taken := sorted(_GRANT_FIELDS & self.parameters.keys()):
            raise ValueError(
                f"has `{taken[0]}` in `parameters`, but its other keys set that; remove it"
            )
        return self


class Service(Section):
    """A server that agents reach through the gateway, which adds its credentials.

    - Replies stream, and redirects are the client's to follow. Echoed credentials of 8 or more
      characters are masked, cookies are dropped, and the service's URLs in `Location`,
      `Content-Location`, `Operation-Location` and `Link` lead through the gateway.
    - Each action carries an `Idempotency-Key`: its id, or a hash of the client's own key and the
      instance.
    - For MCP, the gateway renews forgotten sessions, resumes broken streams and follows a redirect
      to a final slash. Standing streams and WebSockets are not passed on.
    - Model calls are charged the usage that the reply states in OpenAI's, Anthropic's, Gemini's,
      Bedrock's or Cohere's form. Otherwise four bytes count as a token, and a file as 1,000. Past
      the budget, calls get 429 until midnight UTC.
    """

    kind: Literal["http", "model", "mcp"] = setting("http", "Its protocol.")
    url: Url = setting(REQUIRED, "Its base URL.")
    bearer: Secret | None = setting(None, "A bearer token.")
    oauth: OAuth | None = setting(None, "Replaces `bearer` for tokens that expire.")
    headers: Table[Header, Secret] = setting({}, "Other credentials, by header.")
    plain_headers: Table[Header, HeaderValue] = setting(
        {}, "Headers that are not secret, such as an API version. They are not masked in replies."
    )
    idempotency_header: Header = setting(
        "Idempotency-Key", "Carries the action's id, or a hash of the client's own key."
    )
    insecure: Flag = setting(False, "Allow credentials over http:// away from loopback.")

    @property
    def urls_with_credentials(self) -> dict[tuple[str, ...], str]:
        """The URLs that get a secret, by their keys."""
        if self.oauth:
            return {("url",): self.url, ("oauth", "token_url"): self.oauth.token_url}
        return {("url",): self.url} if self.bearer or self.headers else {}

    @model_validator(mode="after")
    def _sets_each_header_once(self) -> Self:
        taken = {name.lower() for name in (*self.headers, self.idempotency_header)}
        if self.oauth and (self.bearer or "authorization" in taken):
            raise ValueError("sets `Authorization` both by `oauth` and by a secret; keep one")
        for name in self.plain_headers:
            if name.lower() in _CREDENTIAL_HEADERS:
                raise ValueError(f"has the credential `{name}` in `plain_headers`; use `headers`")
            if name.lower() in {*taken, *HOP_BY_HOP, "accept-encoding"}:
                raise ValueError(
                    f"has `{name}` in `plain_headers`, but it is set already; remove it"
                )
            taken.add(name.lower())
        return self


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


class Client(Section):
    """An application that calls a tenant's agents."""

    tokens: OneOrMany[Secret] = setting(
        REQUIRED, "Its token of 32 or more random characters, or two while rotating."
    )
    agents: Many[Name] = setting([], "Limits it to these agents. Leave it out to allow all.")
    scopes: Many[Scope] = setting(
        ["call"],
        "`call` sends requests to agents. In the [API](api.md), `read` looks at instances and "
        "their logs, and `manage` creates, changes and erases them. `workspace` runs commands "
        "and reaches files and ports in them, as any user, and so sees the agent's secrets.",
    )
    rate: Annotated[int, whole(1, 10**6)] = setting(
        DEFAULT_RATE, "The requests that it may send each host in a second."
    )


class Operator(Section):
    """A person who runs day-to-day commands [without SSH](api.md#operators). It needs `ingress`.

    - A `viewer` runs `status`, `audit`, `agent list`, `show` and `logs`, `snapshot list` and
      `show`, and `action list` and `show` without the arguments. In the API, it has `read`.
    - An `operator` also runs `agent call`, `sleep`, `wake`, `fork` and `quarantine`, and `snapshot
      create`, `restore`, `verify`, `pin` and `drill`, and has all of the API but deletions,
      tokens and workspaces.
    - An `admin` also runs `agent exec`, `shell`, `cp`, `port-forward`, `erase`, `accept` and
      `quarantine --release`, and `snapshot diff`. In the API, it deletes and has `workspace`. No
      risk rule applies to its work in an instance.

    Hosts store only a digest of the token, and logs come with the agent's secrets masked.
    """

    role: Role = setting(REQUIRED, "What the person may do.")
    token: OneOrMany[Secret] = setting(
        REQUIRED, "The token of 32 or more random characters, or two while rotating."
    )
    tenants: Many[Name] = setting([], "Limits the person to these. Leave it out to allow all.")


class Approver(Section):
    """A person who may approve actions."""

    public_key: PublicKey | None = setting(None, "The SSH key that signs the person's approvals.")
    token: Secret | None = setting(
        None, "The person's token for the [console](console.md#approvals)."
    )

    @model_validator(mode="after")
    def _can_prove_identity(self) -> Self:
        if not (self.public_key or self.token):
            raise ValueError("has no way to approve; give `public_key` or `token`")
        return self


class Notify(Section):
    """A webhook that receives notifications.

    The `slack` format has `text`, `fleet`, `host`, `instance`, `event` and `detail`. An approval
    adds `id`, `tier`, `what`, `approvers`, `expires`, `repeats`, `page` and `url`. `teams` posts an
    Adaptive Card to a workflow, whose history alone shows a failure. `discord` posts a code block.
    `pagerduty` triggers an Events API v2 `error`, or `warning` for an approval, with the fields in
    `custom_details`. Equal messages join one incident. Markup and mentions are disabled, and long
    text loses its middle.
    """

    webhook: Secret = setting(REQUIRED, "The URL to post to.")
    format: WebhookFormat = setting(
        "slack", "The [body](operations.md#alerts) to post. `slack` also suits your own receiver."
    )
    routing_key: Secret | None = setting(None, "The integration key, for `pagerduty`.")
    insecure: Flag = setting(False, "Allow an http:// URL away from loopback.")

    @model_validator(mode="after")
    def _has_a_key_for_pagerduty(self) -> Self:
        if self.format == "pagerduty" and not self.routing_key:
            raise ValueError("has the format `pagerduty`, which needs a key; give `routing_key`")
        if self.format != "pagerduty" and self.routing_key:
            raise ValueError("has an unused `routing_key`; remove it, or add `format: pagerduty`")
        return self


class Approvers(Section):
    """A group of people. Any one of them may approve."""

    members: Table[Name, Approver] = setting(REQUIRED, "The people, by name.")
    notify: Notify | None = setting(None, "Where approvals are announced.")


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
