"""Finds bit rot, by hashing sleeping disks, templates and artifacts again once a week."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from fleetspec.scheduler.lifecycle import journal
from fleetspec.scheduler.lifecycle.alerts import WHOLE_HOST
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import digests, vault
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

EVERY = 7 * 86400
BYTES_PER_SECOND = 32 * 2**20

_ROUND_SECONDS = 3600
# In a sleep snapshot's directory. Its modification time is when the disk was last scrubbed.
_MARKER = "scrubbed"


async def scrub_forever(host: Host) -> None:
    while True:
        await scrub(host, time.time() - EVERY)
        await asyncio.sleep(_ROUND_SECONDS)


async def scrub(host: Host, before: float) -> None:
    """Hash, one at a time, each file that was last hashed before that time."""
    for path in await asyncio.to_thread(host.digests.due, before):
        await host.slots.lull()
        with _skipping(path):
            await _scrub_shared(host, path)
    for row in host.database.instances():
        await asyncio.sleep(0)
        if row.sleep and row.since < before:
            with _skipping(row.name):
                await _scrub_disk(host, host.take(row), row.sleep, before)


def recorded_digest(host: Host, instance: Instance) -> str | None:
    """Return the digest that a sleeper's disk should have, if one is known."""
    if instance.row.sleep:
        with contextlib.suppress(Refused):
            return host.vault(instance).read_manifest(instance.row.sleep).disk.digest
    return None


async def hold(host: Host, instance: Instance) -> str:
    """Stop a sleeper with a damaged disk from waking, and report it. Needs the instance's lock."""
    name = instance.row.name
    text = (
        f"{instance.disk} is damaged: it changed while {name} slept. Put the file back, restore "
        f"a checkpoint, or start from it as it is with `fleetspec agent wake --cold {name}`"
    )
    if "wake" not in instance.row.problems:
        journal.record(host, instance.row, "scrub", journal.Entry(text, "failed"))
        host.spawn(host.alerts.send(host.release, "damage found", name, text))
    await host.set_problem(instance, "wake", text)
    with contextlib.suppress(FileNotFoundError):  # a missing disk holds the wake by itself
        await asyncio.to_thread(vault.distrust, instance.disk)
    return text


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
        pass  # its instance woke or was erased
    except (OSError, Refused) as error:
        log.warning("%s was not scrubbed, and is tried again in an hour: %s", subject, error)


async def _scrub_shared(host: Host, path: Path) -> None:
    known = path in host.digests.damaged()
    sound = await asyncio.to_thread(host.digests.recheck, path, BYTES_PER_SECOND)
    if not (sound or known):
        text = shared_problem(path)
        journal.record(host, None, "scrub", journal.Entry(text, "failed"))
        host.spawn(host.alerts.send(host.release, "damage found", WHOLE_HOST, text))


async def _scrub_disk(host: Host, instance: Instance, snapshot: str, before: float) -> None:
    def still_asleep() -> bool:
        return instance.row.sleep == snapshot and not instance.erased

    marker = host.vault(instance).path(snapshot, _MARKER)
    if marker.exists() and marker.stat().st_mtime >= before:
        return
    await host.slots.lull()
    if not (still_asleep() and (digest := recorded_digest(host, instance))):
        return
    sound = await asyncio.to_thread(
        digests.still_matches, instance.disk, digest, BYTES_PER_SECOND, still_asleep
    )
    async with instance.changing():
        if still_asleep():
            if not sound:
                await hold(host, instance)
            marker.touch()
