"""Before the host goes down every agent is put to sleep, and afterwards those agents go on."""

import asyncio
import contextlib
import math
import time

from fleetspec.contract.control import CLOSED_SECONDS
from fleetspec.scheduler.lifecycle import capture, sleeping, waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused, describe, harmless

_WAKES_AT_ONCE = 2


async def for_reboot(host: Host, *, force: bool) -> dict[str, str]:
    """As `close`. The host opens again by itself if no reboot follows."""
    stays_closed = 0
    try:
        unsaved = await close(host)
        stays_closed = CLOSED_SECONDS if force or not unsaved else 0
        return unsaved
    finally:
        host.closed_until = time.monotonic() + stays_closed
        host.spawn(resume(host))


async def close(host: Host) -> dict[str, str]:
    """Start no more VMs, and save all that run."""
    host.closed_until = math.inf
    return await save_all(host)


async def save_all(host: Host) -> dict[str, str]:
    """Gives the cause for each that is still running."""
    up = [i for i in host.in_hand.values() if (i.run or i.claim) and not i.row.scratch]
    causes = await asyncio.gather(*(_save(host, instance) for instance in up))
    return {i.row.name: harmless(cause) for i, cause in zip(up, causes, strict=True) if cause}


async def resume(host: Host) -> None:
    """They were not idle, so no request may come to wake them."""
    if host.closed_until == math.inf:
        return
    await asyncio.sleep(host.closed_until - time.monotonic())
    rows = filter(None, map(host.database.instance, list(host.database.census.interrupted)))

    async def work() -> None:
        for row in rows:
            with contextlib.suppress(Refused):  # `status` has the cause
                async with waking.admitted(host, host.take(row), as_use=False):
                    pass

    await asyncio.gather(*(work() for _ in range(_WAKES_AT_ONCE)))


async def _save(host: Host, instance: Instance) -> str | None:
    try:
        async with host.saving(instance):
            if run := instance.run:
                if not (run.booted or instance.quarantined):
                    return "its guest does not answer"
                await capture.drain(instance, run)
                await sleeping.sleep(host, instance, run, sleeping.FOR_SHUTDOWN)
    except (Refused, OSError) as error:
        return describe(error) if instance.run else None
    return None
