"""What an agent's own clock asks for: scheduled wakes, and the expiry of unused instances."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from fleetspec.contract.host import AgentConfig
from fleetspec.policy import cron
from fleetspec.scheduler.lifecycle import erasing, journal, waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

# A wake that came due while the scheduler was down is made up for, if it is no older than this.
LATEST_WAKE_SECONDS = 300

_TICK_SECONDS = 5
_WAKES_AT_ONCE = 2


async def keep_forever(host: Host) -> None:
    last_wakes: dict[tuple[str, str], float] = {}
    expiring: set[tuple[str, str]] = set()
    swept: dict[tuple[str, str], float] = {}

    async def expire(name: tuple[str, str], after: float) -> None:
        try:
            await _expire(host, *name, after)
        finally:
            expiring.discard(name)

    while True:
        now = time.time()
        for name, agent in host.release.agents.items():
            config = agent.config
            due = cron.last_due(config.wake, now) if config.wake else None
            if due and due > max(last_wakes.get(name, 0), now - LATEST_WAKE_SECONDS):
                last_wakes[name] = due
                host.spawn(_wake_all(host, config, due))
            after = config.per_user.expire_after if config.per_user else None
            if after and name not in expiring and now - swept.get(name, 0) > min(600, after / 10):
                swept[name] = now
                expiring.add(name)
                host.spawn(expire(name, after))
        await asyncio.sleep(_TICK_SECONDS - time.time() % _TICK_SECONDS)


async def _wake_all(host: Host, config: AgentConfig, due: float) -> None:
    """A few at a time, so that the tenant's callers are not queued behind them all."""
    journal.actor.set("schedule")
    users = host.database.instances_of(config.tenant, config.name) if config.per_user else ()
    keys = iter(config.keys) if config.keys else (row.key for row in users if not row.forked_from)

    async def work(keys: Iterator[str]) -> None:
        for key in keys:
            try:
                await _wake(host, await host.find(f"{config.tenant}/{config.name}/{key}"), due)
            except Refused as error:
                log.warning("a scheduled wake failed: %s", error)

    await asyncio.gather(*(work(keys) for _ in range(_WAKES_AT_ONCE)))


async def _wake(host: Host, instance: Instance, due: float) -> None:
    row = instance.row
    has_run_since = row.state in ("asleep", "stopped") and row.since > due
    if not (has_run_since or instance.quarantined):
        try:
            async with waking.admitted(host, instance, as_use=False):
                pass
        except Refused as error:
            journal.record(host, row, "scheduled-wake", journal.Entry(str(error), "failed"))


async def _expire(host: Host, tenant: str, agent: str, after: float) -> None:
    for instance_id in host.database.census.unused_since(tenant, agent, time.time() - after):
        await host.slots.lull()
        if row := host.database.instance(instance_id):
            instance = host.take(row)
            with contextlib.suppress(Refused):  # quarantined, or erased meanwhile
                async with instance.changing():
                    if _has_expired(host, instance, instance.row):
                        await erasing.erase_with_forks(host, instance, "unused for `expire_after`")


def _has_expired(host: Host, instance: Instance, row: InstanceRow) -> bool:
    """By the spec of this moment, since a long round may outlast the one that began it."""
    per_user = host.agent(row).config.per_user
    if not (per_user and per_user.expire_after) or (instance.run and instance.run.open_requests):
        return False
    return time.time() - max(instance.used, row.last_used) > per_user.expire_after
