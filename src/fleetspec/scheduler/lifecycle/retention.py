"""Which checkpoints and instances have outlived their agent's `keep` or `expire_after`.

Until a release that shortens either has passed its health check and its soak, the earlier values
apply too, so that a host that rolls back has lost nothing.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from fleetspec.contract.host import AgentConfig
from fleetspec.contract.lifetimes import EARLIER_LIFETIMES_FILE, EarlierLifetimes, Lifetime
from fleetspec.policy import lifetimes
from fleetspec.scheduler.state.rows import InstanceRow

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


def expired_checkpoints(manager: InstanceManager, row: InstanceRow) -> set[str]:
    agent, now = manager.registry.declared(row), time.time()
    if agent is None:
        return set()
    infos = [checkpoint.info for checkpoint in manager.database.checkpoints(row.id)]
    # Most rounds find nothing to prune, and then need not read the earlier lifetimes.
    own = lifetimes.to_prune(infos, [Lifetime.of(agent.config)], now)
    return own and lifetimes.to_prune(infos, in_force(manager, agent.config), now)


def surplus_action_checkpoints(manager: InstanceManager, row: InstanceRow) -> set[str]:
    """Return those of `expired_checkpoints` that exceed the limit on action checkpoints."""
    infos = (checkpoint.info for checkpoint in manager.database.checkpoints(row.id))
    surplus = lifetimes.surplus_of_actions(infos, manager.registry.agent(row).config.snapshots)
    return surplus and surplus & expired_checkpoints(manager, row)


def in_force(manager: InstanceManager, agent: AgentConfig) -> tuple[Lifetime, ...]:
    try:
        content = (manager.storage.root / EARLIER_LIFETIMES_FILE).read_bytes()
    except FileNotFoundError:
        content = b""
    return (Lifetime.of(agent), *EarlierLifetimes.decode(content).of(agent))
