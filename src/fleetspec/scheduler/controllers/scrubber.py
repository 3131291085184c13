"""Finds bit rot, by hashing sleeping disks, templates and artifacts again once a week."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from fleetspec.scheduler.lifecycle import verification
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.state.agenda import NEVER, NEXT_ROUND, Agenda
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.telemetry.alerts import WHOLE_HOST

log = logging.getLogger(__name__)

EVERY = 7 * 86400
BYTES_PER_SECOND = 32 * 2**20

_ROUND_SECONDS = 3600
# In a sleep snapshot's directory. Its modification time is when the disk was last scrubbed.
_MARKER = "scrubbed"


async def scrub_forever(manager: InstanceManager) -> None:
    agenda = Agenda(manager.database)  # Its times are when each disk was last hashed.
    while True:
        await scrub(manager, agenda, time.time() - EVERY)
        await asyncio.sleep(_ROUND_SECONDS)


async def scrub(manager: InstanceManager, agenda: Agenda, before: float) -> None:
    """Hash, one at a time, each file that was last hashed before that time."""
    for path in await asyncio.to_thread(manager.digests.due, before):
        await manager.slots.lull()
        with _skipping(path):
            await _scrub_shared(manager, path)
    await agenda.visit_gently(before, functools.partial(_scrub_disk, manager, before))


def shared_problem(path: Path) -> str:
    return (
        f"{path} is damaged, so the sleepers that need it do not wake; put the file back, "
        "or start them from their disks with `fleetspec agent wake --cold`"
    )


@contextlib.contextmanager
def _skipping(subject: object) -> Iterator[None]:
    """One file that cannot be checked must not keep the others from their turn."""
    try:
        yield
    except InterruptedError:
        pass  # Its instance woke or was erased.
    except (OSError, OperationError) as error:
        log.warning("%s was not scrubbed, and is tried again in an hour: %s", subject, error)


async def _scrub_shared(manager: InstanceManager, path: Path) -> None:
    known = path in manager.digests.damaged()
    sound = await asyncio.to_thread(manager.digests.recheck, path, BYTES_PER_SECOND)
    if not (sound or known):
        text = shared_problem(path)
        manager.audit.record(None, "scrub", audit.Entry(text, "failed"))
        manager.alert("damage found", WHOLE_HOST, text)


async def _scrub_disk(manager: InstanceManager, before: float, row: InstanceRow) -> float:
    """Hash a sleeper's disk if that is due, and return when it was last hashed."""
    if not row.sleep or row.since >= before:
        return row.since if row.sleep else NEVER
    instance = manager.registry.load(row)

    def still_asleep() -> bool:
        return instance.row.sleep == row.sleep and not instance.erased

    with _skipping(row.name):
        marker = instance.vault().path(row.sleep, _MARKER)
        if marker.exists() and (scrubbed := marker.stat().st_mtime) >= before:
            return scrubbed
        await manager.slots.lull()
        if still_asleep() and (digest := verification.recorded_digest(instance)):
            sound = await asyncio.to_thread(
                digests.still_matches, instance.disk, digest, BYTES_PER_SECOND, still_asleep
            )
            async with manager.lock(instance, fetch=False) as locked:
                if still_asleep():
                    if not sound:
                        await verification.report_damaged_disk(manager, locked)
                    marker.touch()
            return time.time()
    return NEXT_ROUND
