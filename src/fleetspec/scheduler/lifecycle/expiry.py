"""Deleting what has outlived its agent's `expire_after` or `keep`.

Until a release that shortens either has passed its gate and its soak, the earlier values apply
too, so a host that goes back has lost nothing.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

from fleetspec.contract.host import AgentConfig
from fleetspec.contract.lifetimes import EARLIER_LIFETIMES_FILE, EarlierLifetimes, Lifetime
from fleetspec.policy import lifetimes
from fleetspec.scheduler.lifecycle import erasing
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.refusal import Refused

_TICK_SECONDS = 5
_LONGEST_PAUSE = 600


async def expire_forever(host: Host) -> None:
    due: dict[tuple[str, str], float] = {}

    async def round_of(name: tuple[str, str], config: AgentConfig, pause: float) -> None:
        try:
            await expire(host, config)
        finally:
            due[name] = time.monotonic() + pause

    while True:
        for name, agent in host.release.agents.items():
            after = Lifetime.of(agent.config).expire_after
            if after and due.get(name, 0) <= time.monotonic():
                due[name] = math.inf
                host.spawn(round_of(name, agent.config, min(_LONGEST_PAUSE, after / 10)))
        await asyncio.sleep(_TICK_SECONDS)


async def expire(host: Host, agent: AgentConfig) -> None:
    """Erase the agent's expired instances, with their forks."""
    cutoff = time.time() - lifetimes.expire_after(_in_force(host, agent))
    for instance_id in host.database.census.unused_since(agent.tenant, agent.name, cutoff):
        await asyncio.sleep(0)
        if row := host.database.instance(instance_id):
            instance = host.take(row)
            with contextlib.suppress(Refused):  # quarantined, or erased meanwhile
                async with instance.changing():
                    if _has_expired(host, instance):
                        await erasing.erase_with_forks(host, instance, "unused for `expire_after`")


def expired_checkpoints(host: Host, row: InstanceRow) -> set[str]:
    agent, now = host.declared(row), time.time()
    if agent is None:
        return set()
    infos = [checkpoint.info for checkpoint in host.database.checkpoints(row.id)]
    # Most rounds find nothing to prune, and then need not read the earlier lifetimes.
    own = lifetimes.to_prune(infos, [Lifetime.of(agent.config)], now)
    return own and lifetimes.to_prune(infos, _in_force(host, agent.config), now)


def surplus_action_checkpoints(host: Host, row: InstanceRow) -> set[str]:
    """Return those of `expired_checkpoints` that exceed the limit on action checkpoints."""
    infos = (checkpoint.info for checkpoint in host.database.checkpoints(row.id))
    surplus = lifetimes.surplus_of_actions(infos, host.agent(row).config.snapshots)
    return surplus and surplus & expired_checkpoints(host, row)


def _in_force(host: Host, agent: AgentConfig) -> tuple[Lifetime, ...]:
    try:
        content = (host.storage.root / EARLIER_LIFETIMES_FILE).read_bytes()
    except FileNotFoundError:
        content = b""
    return (Lifetime.of(agent), *EarlierLifetimes.decode(content).of(agent))


def _has_expired(host: Host, instance: Instance) -> bool:
    """Judge by the current release, since a long round can outlast the one that began it."""
    after = lifetimes.expire_after(_in_force(host, host.agent(instance.row).config))
    if instance.run and instance.run.open_requests:
        return False
    if time.time() - max(instance.used, instance.row.last_used) <= after:
        return False
    return not any(
        checkpoint.info.pinned
        for row in _with_forks(host, instance.row)
        for checkpoint in host.database.checkpoints(row.id)
    )


def _with_forks(host: Host, row: InstanceRow) -> Iterator[InstanceRow]:
    yield row
    for fork in host.database.forks_of(row):
        yield from _with_forks(host, fork)
