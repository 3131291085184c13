"""Tracks when agents got the default snapshot policy, and when it pauses for lack of space."""

import logging
import time

import msgspec

from fleetspec.contract.record import Record
from fleetspec.policy import checkpoint_schedule
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import files

log = logging.getLogger(__name__)

_FILE = "default-policy.json"


class _Adoptions(Record, frozen=True, kw_only=True):
    format: int = 1
    times: dict[str, float] = msgspec.field(default_factory=dict)  # by TENANT/AGENT


def record_adoptions(manager: InstanceManager) -> dict[tuple[str, str], float]:
    """Return when each agent got the default policy, and store the times that are new."""
    path, now = manager.storage.root / _FILE, time.time()
    try:
        known = msgspec.json.decode(path.read_bytes(), type=_Adoptions).times
    except (OSError, ValueError):
        known = {}
    adopted = {name: known.get("/".join(name), now) for name in _agents(manager)}
    times = {"/".join(name): at for name, at in adopted.items()}
    if times != known:
        try:
            files.replace(path, msgspec.json.encode(_Adoptions(times=times)))
        except OSError as error:
            log.warning("%s was not written, so a restart delays checkpoints: %s", path, error)
    return adopted


def shortage(manager: InstanceManager, tenant: str) -> str | None:
    """Say why the tenant's default checkpoints are paused, if they are."""
    why = checkpoint_schedule.shortage(
        manager.database.counts.stored_bytes[tenant],
        manager.registry.tenant(tenant).budget.storage,
        manager.storage.free_and_total()[0],
        manager.reserve(),
    )
    return why and (
        f"{tenant} gets no default daily checkpoints, because {why}, "
        "or write `snapshots` for its agents"
    )


def shortages(manager: InstanceManager) -> list[str]:
    """Return a line for each tenant that has instances whose default checkpoints are paused."""
    tenants = {name[0] for name in _agents(manager) if manager.database.counts.of_agent[name]}
    return [text for tenant in sorted(tenants) if (text := shortage(manager, tenant))]


def _agents(manager: InstanceManager) -> list[tuple[str, str]]:
    agents = manager.release.agents
    return [name for name, agent in agents.items() if agent.config.snapshots.implicit]
