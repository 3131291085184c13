"""The release that `apply` switched to, read whole so that a later switch cannot mix with it."""

import contextlib
import functools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from fleetspec.contract import groups, host, layout, risk
from fleetspec.contract.host import (
    AgentConfig,
    Applied,
    Choices,
    HostConfig,
    JailerConfig,
    TenantConfig,
)
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.contract.releases import Side
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.webhook import Webhook

# No spec can use this name.
PROBE_TENANT = "_probe"

_REMEDY = "run `fleetspec apply` to fix it"
_File = TypeVar("_File")


@dataclass(frozen=True)
class Agent:
    config: AgentConfig
    jailer: JailerConfig
    vm: bytes
    network: bytes
    secrets: dict[str, bytes] = field(repr=False)
    group_secrets: dict[str, bytes] = field(repr=False)  # No guest is given these.
    # Each service's headers, which no guest is given either.
    credentials: dict[str, dict[str, str]] = field(repr=False, default_factory=dict)
    oauth: dict[str, dict[str, str]] = field(repr=False, default_factory=dict)  # by service
    classifier_token: str | None = field(repr=False, default=None)
    stable: "Agent | None" = field(repr=False, default=None)  # only of a canary
    # The jailer's and Firecracker's settings for each size of an `on_demand` agent.
    sizes: dict[str, tuple[JailerConfig, bytes]] = field(repr=False, default_factory=dict)
    origin: "Agent | None" = field(repr=False, default=None)  # only of a result of `chosen`

    @functools.cached_property
    def canary(self) -> "Agent | None":
        """The agent as its canary's members run it."""
        if self.config.canary is None or self.stable:
            return None
        return replace(self, config=self.config.sides[1], stable=self)

    @functools.cached_property
    def sorted_keys(self) -> list[str]:
        return sorted(self.config.keys)

    def chosen(self, choices: Choices) -> "Agent":
        """The agent as an instance with these choices runs it."""
        jailer, vm = self.sizes.get(choices.size or "", (self.jailer, self.vm))
        config = msgspec.structs.replace(self.config, boot=self.config.boot_with(choices))
        return replace(self, config=config, jailer=jailer, vm=vm, origin=self)

    @property
    def side(self) -> Side:
        return "canary" if self.stable else "stable"


@dataclass(frozen=True)
class Tenant:
    config: TenantConfig
    keys: list[bytes] = field(repr=False)  # newest first
    tokens: dict[str, list[bytes]] = field(repr=False)  # by client
    approver_tokens: dict[tuple[str, str], bytes] = field(repr=False, default_factory=dict)
    webhooks: dict[str, Webhook] = field(default_factory=dict)  # by group of approvers


@dataclass(frozen=True)
class Release:
    directory: Path
    digest: str
    host: HostConfig
    agents: dict[tuple[str, str], Agent]
    probe: Agent
    tenants: dict[str, Tenant]
    alert_webhook: Webhook | None
    callers: dict[str, Tenant]  # `tenants`, and without keys those that it only forwards for
    peer_keys: dict[str, list[bytes]] = field(repr=False)  # by tenant, newest first
    operator_tokens: dict[str, list[bytes]] = field(repr=False)  # their digests
    backup_keys: tuple[str, ...] = field(repr=False)
    tracing_headers: dict[str, str] = field(repr=False)

    def applied(self) -> Applied | None:
        """`apply` writes this record once the release has passed its health check."""
        with contextlib.suppress(OSError, OperationError):
            return _decode(self.directory / layout.APPLIED_FILE, Applied)
        return None


def load(directory: Path) -> Release:
    try:
        return _load(directory.resolve())
    except OSError as error:
        raise OperationError("invalid", f"{describe(error)}; {_REMEDY}") from None


def _load(directory: Path) -> Release:
    config = _decode(directory / layout.HOST_FILE, HostConfig)
    if config.format > host.FORMAT:
        message = f"{directory} is from a later fleetspec; apply with that one"
        raise OperationError("invalid", message)
    agents = {}
    for path in directory.glob(f"{layout.agent_dir('*', '*')}/{layout.AGENT_FILE}"):
        agent = _decode(path, AgentConfig)
        agents[agent.tenant, agent.name] = _agent(directory, path.parent, agent)
    probe = AgentConfig(
        tenant=PROBE_TENANT,
        name="probe",
        keys=(),
        boot=PROBE_BOOT,
        suspend=host.SuspendPolicy(idle_after=None, wake_timeout=60),
    )
    webhook = directory / layout.ALERT_WEBHOOK_FILE
    tenants = {
        name: _tenant(directory, name, config.tenants.get(name, TenantConfig()))
        for name in {tenant for tenant, _ in agents}
    }
    routed = {name.partition("/")[0] for name in config.routes}
    forwarded = {
        name: Tenant(config.tenants[name], [], _tokens(directory, name, config.tenants[name]))
        for name in routed - tenants.keys()
    }
    return Release(
        directory=directory,
        digest=_decode(directory / layout.RELEASE_FILE, host.Release).digest,
        host=config,
        agents=agents,
        probe=_agent(directory, directory / layout.PROBE_DIR, probe),
        tenants=tenants,
        callers=tenants | forwarded,
        peer_keys={name: _numbered(directory / layout.peer_keys_dir(name)) for name in routed},
        operator_tokens={
            name: _numbered(directory / layout.operator_tokens_dir(name))
            for name in config.operators
        },
        backup_keys=tuple(
            _one_line(directory / path, f"`backup.{Path(path).name}`")
            for path in (config.backup.key_files if config.backup else ())
        ),
        tracing_headers={
            name: _one_line(directory / layout.TRACING_HEADERS_DIR / str(n), "a `tracing` header")
            for n, name in enumerate(config.tracing.headers if config.tracing else ())
        },
        alert_webhook=_webhook(webhook, config.alert_format) if webhook.exists() else None,
    )


def _agent(release: Path, directory: Path, config: AgentConfig) -> Agent:
    secrets = release / layout.agent_secrets_dir(config.tenant, config.name)
    token = config.risk.classifier.token if config.risk and config.risk.classifier else None
    sizes = config.on_demand.sizes if config.on_demand else ()
    jailer, vm = _machine(directory)
    return Agent(
        config=config,
        jailer=jailer,
        vm=vm,
        sizes={size: _machine(directory / layout.size_dir(size)) for size in sizes},
        network=(directory / layout.NETWORK_FILE).read_bytes(),
        secrets={name: (secrets / name).read_bytes() for name in config.secrets},
        group_secrets={
            name: (release / groups.secret_path(config.tenant, config.name, name)).read_bytes()
            for store in (config.group.stores if config.group else ())
            for name in store.secrets
        },
        credentials={name: _credentials(release, config, name) for name in config.services},
        oauth={
            name: {key: _credential(release, config, name, key) for key in given.oauth.secrets}
            for name, given in config.services.items()
            if given.oauth
        },
        classifier_token=token and _credential(release, config, risk.CLASSIFIER, token),
    )


def _machine(directory: Path) -> tuple[JailerConfig, bytes]:
    jailer = _decode(directory / layout.JAILER_FILE, JailerConfig)
    return jailer, (directory / layout.VM_FILE).read_bytes()


def _tokens(directory: Path, tenant: str, config: TenantConfig) -> dict[str, list[bytes]]:
    return {c: _numbered(directory / layout.client_tokens_dir(tenant, c)) for c in config.clients}


def _tenant(directory: Path, name: str, config: TenantConfig) -> Tenant:
    approver_tokens = {
        (group, member): (directory / risk.token_path(name, group, member)).read_bytes().strip()
        for group, approvers in config.approvers.items()
        for member, person in approvers.members.items()
        if person.token
    }
    webhooks = {
        group: _webhook(directory / risk.webhook_path(name, group), approvers.webhook_format)
        for group, approvers in config.approvers.items()
        if approvers.webhook
    }
    keys = _numbered(directory / layout.tenant_keys_dir(name))
    return Tenant(config, keys, _tokens(directory, name, config), approver_tokens, webhooks)


def _webhook(path: Path, kind: risk.WebhookFormat) -> Webhook:
    key = Path(risk.routing_key_path(str(path)))
    routing_key = _one_line(key, "a webhook's `routing_key`") if kind == "pagerduty" else ""
    return Webhook(path.read_text(errors="replace").strip(), kind, routing_key)


def _credential(directory: Path, agent: AgentConfig, service: str, key: str) -> str:
    path = directory / risk.credential_path(agent.tenant, service, key)
    return _one_line(path, f"a credential of the service {service} of {agent.tenant}")


def _credentials(directory: Path, agent: AgentConfig, name: str) -> dict[str, str]:
    read = functools.partial(_credential, directory, agent, name)
    service = agent.services[name]
    headers = {header: read(f"header-{n}") for n, header in enumerate(service.headers)}
    return headers | ({"Authorization": f"Bearer {read('bearer')}"} if service.bearer else {})


def _one_line(path: Path, what: str) -> str:
    value = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    if not re.fullmatch(rb"[ -~]{1,8000}", value):
        message = f"{what} is not one line of ASCII, so it cannot be a header; fix its secret"
        raise OperationError("invalid", message)
    return value.decode()


def _numbered(directory: Path) -> list[bytes]:
    found = [(directory / "0").read_bytes()]
    while (following := directory / str(len(found))).exists():
        found.append(following.read_bytes())
    return found


def _decode(path: Path, kind: type[_File]) -> _File:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except ValueError as error:
        raise OperationError("invalid", f"{path}: {error}; {_REMEDY}") from None
