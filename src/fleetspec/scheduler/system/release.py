"""The release that `apply` switched to, read whole so that a later switch cannot mix with it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from fleetspec.contract import host, layout
from fleetspec.contract.host import AgentConfig, HostConfig, JailerConfig, SuspendPolicy
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.scheduler.system.refusal import Refused, describe

# No spec can use this name.
PROBE_TENANT = "_probe"

_File = TypeVar("_File")


@dataclass(frozen=True)
class Agent:
    config: AgentConfig
    jailer: JailerConfig
    vm: bytes
    network: bytes
    secrets: dict[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class Release:
    digest: str
    host: HostConfig
    agents: dict[tuple[str, str], Agent]
    probe: Agent
    tenant_keys: dict[str, list[bytes]] = field(repr=False)
    alert_webhook: str | None = field(repr=False)


def load(directory: Path) -> Release:
    try:
        return _load(directory.resolve())
    except OSError as error:
        raise Refused("invalid", f"{describe(error)}; run `fleetspec apply` to mend it") from None


def _load(directory: Path) -> Release:
    config = _decode(directory / layout.HOST_FILE, HostConfig)
    if config.format > host.FORMAT:
        raise Refused("invalid", f"{directory} is from a later fleetspec; apply with that one")
    agents = {}
    for path in directory.glob(f"{layout.agent_dir('*', '*')}/{layout.AGENT_FILE}"):
        agent = _decode(path, AgentConfig)
        secrets = directory / layout.agent_secrets_dir(agent.tenant, agent.name)
        values = {name: (secrets / name).read_bytes() for name in agent.secrets}
        agents[agent.tenant, agent.name] = _agent(path.parent, agent, values)
    probe = AgentConfig(
        tenant=PROBE_TENANT,
        name="probe",
        keys=(),
        boot=PROBE_BOOT,
        suspend=SuspendPolicy(idle_after=None, wake_timeout=60),
    )
    webhook = directory / layout.ALERT_WEBHOOK_FILE
    return Release(
        digest=_decode(directory / layout.RELEASE_FILE, host.Release).digest,
        host=config,
        agents=agents,
        probe=_agent(directory / layout.PROBE_DIR, probe, {}),
        tenant_keys={tenant: _keys(directory, tenant) for tenant in {t for t, _ in agents}},
        alert_webhook=webhook.read_text().strip() if webhook.exists() else None,
    )


def _agent(directory: Path, config: AgentConfig, secrets: dict[str, bytes]) -> Agent:
    return Agent(
        config=config,
        jailer=_decode(directory / layout.JAILER_FILE, JailerConfig),
        vm=(directory / layout.VM_FILE).read_bytes(),
        network=(directory / layout.NETWORK_FILE).read_bytes(),
        secrets=secrets,
    )


def _keys(directory: Path, tenant: str) -> list[bytes]:
    keys = directory / layout.tenant_keys_dir(tenant)
    found = [(keys / "0").read_bytes()]
    while (following := keys / str(len(found))).exists():
        found.append(following.read_bytes())
    return found


def _decode(path: Path, kind: type[_File]) -> _File:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except ValueError as error:
        raise Refused("invalid", f"{path}: {error}; run `fleetspec apply` to mend it") from None
