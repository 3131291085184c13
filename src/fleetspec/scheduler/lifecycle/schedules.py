"""What an agent's own clock asks for: scheduled wakes."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from fleetspec.contract.host import AgentConfig
from fleetspec.policy import cron
from fleetspec.scheduler.lifecycle import journal, waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused

# A wake that came due while the scheduler was down is made up for, if it is no older than this.
LATEST_WAKE_SECONDS = 300

_TICK_SECONDS = 5
_WAKES_AT_ONCE = 2

_Job = tuple[str, tuple[str, str]]  # its kind, and its tenant and agent


async def keep_forever(host: Host) -> None:
    began: dict[_Job, float] = {}
    under_way: set[_Job] = set()

    def begin(job: _Job, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await work
            finally:
                under_way.discard(job)

        began[job] = time.time()
        under_way.add(job)
        host.spawn(run())

    def is_free(job: _Job, since: float) -> bool:
        return job not in under_way and began.get(job, 0) < since

    while True:
        now = time.time()
        for name, agent in host.release.agents.items():
            config = agent.config
            due = cron.last_due(config.wake, now) if config.wake else None
            if due and now - due < LATEST_WAKE_SECONDS and is_free(("wake", name), due):
                begin(("wake", name), _wake_all(host, config, due))
        await asyncio.sleep(_TICK_SECONDS - time.time() % _TICK_SECONDS)


async def _wake_all(host: Host, config: AgentConfig, due: float) -> None:
    """A few at a time, so that the tenant's callers are not queued behind them all."""
    journal.actor.set("schedule")
    users = host.database.instances_of(config.tenant, config.name) if config.per_user else ()
    keys = iter(config.keys) if config.keys else (row.key for row in users if not row.forked_from)

    async def work(keys: Iterator[str]) -> None:
        for key in keys:
            with contextlib.suppress(Refused):  # erased or renamed meanwhile
                await _wake(host, await host.find(f"{config.tenant}/{config.name}/{key}"), due)

    await asyncio.gather(*(work(keys) for _ in range(_WAKES_AT_ONCE)))


async def _wake(host: Host, instance: Instance, due: float) -> None:
    row = instance.row
    has_run_since = row.state in ("asleep", "stopped") and row.since > due
    if has_run_since or instance.quarantined:
        return
    try:
        async with waking.admitted(host, instance, as_use=False):
            pass
    except Refused as error:
        journal.record(host, row, "scheduled-wake", journal.Entry(str(error), "failed"))
