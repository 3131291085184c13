"""Collects garbage each hour: instances' spent files, old records, templates and artifacts."""

import asyncio
import contextlib
import functools
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.host import AgentConfig, HostConfig
from fleetspec.scheduler.lifecycle import compaction, garbage, log_places, sleep, templates, usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.agenda import NEVER, NEXT_ROUND, Agenda
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import apply_lock
from fleetspec.scheduler.system.errors import logged

log = logging.getLogger(__name__)

AUDIT_DAYS = 400
PAYLOAD_DAYS = 30
SUPERSEDED_DAYS = 7  # for a returned host's copies of what was recovered elsewhere

_EVERY_SECONDS = 3600
_REST = 20  # After each instance, the collector rests this many times as long as it worked.
# What is unused stays this long, because it is slow to make again and may be about to be used.
_GRACE = 86400


async def collect_forever(manager: InstanceManager) -> None:
    agenda = Agenda(manager.database)
    while True:
        with logged(log):
            await manager.hooks.groups.retry_erasures()
        await agenda.visit(time.time(), functools.partial(_tidy, manager))
        with logged(log):
            await manager.database.forget_events(time.time() - AUDIT_DAYS * 86400)
            await manager.database.forget_old_receipts()
            await manager.ledger.forget_old()
            await manager.metering.meter.forget_old()
        try:
            collect_shared(manager)
        except (OSError, ValueError) as error:
            log.warning("templates and artifacts were not collected: %s", error)
        await asyncio.sleep(_EVERY_SECONDS)


async def _tidy(manager: InstanceManager, row: InstanceRow) -> float:
    """Collect one instance's garbage, and return when it next has any."""
    await manager.slots.lull()
    instance, started, due = manager.registry.load(row), time.monotonic(), NEXT_ROUND
    with logged(log):
        async with manager.lock(instance, fetch=False) as locked:
            garbage.sweep(manager, locked)
            await log_places.trim(manager, locked)
            with logged(log):
                await manager.hooks.groups.finish_restore(locked)
        next_expiry = drop_old_payloads(manager, instance)
        await sleep.hash_disk(manager, instance)
        await compaction.compact(manager, instance)
        await usage.account(manager, instance)
        if not (instance.vm or (instance.row.group and instance.row.group.switch)):
            due = next_expiry
    await asyncio.sleep(min(1, (time.monotonic() - started) * _REST))
    return due


def drop_old_payloads(manager: InstanceManager, instance: Instance) -> float:
    """Return when the oldest payload that is left expires."""
    earliest = NEVER
    with contextlib.suppress(OSError):
        for path in (instance.directory / garbage.ACTIONS).iterdir():
            expiry = path.stat().st_mtime + PAYLOAD_DAYS * 86400
            if expiry >= time.time() or path.stem in manager.ledger.open or instance.quarantined:
                earliest = min(earliest, expiry)
            else:
                path.unlink()
                manager.database.notify(instance.row.id)
    return earliest


def collect_shared(manager: InstanceManager) -> None:
    """Discard the templates and artifacts that no instance, checkpoint or release needs."""
    for directory in manager.storage.superseded.glob("*"):
        if time.time() - directory.stat().st_mtime > SUPERSEDED_DAYS * 86400:
            manager.storage.discard(directory)
    if any(manager.storage.arriving.glob("*")):
        return  # No row names the templates of arriving instances yet.
    needed, keys = manager.database.shared_files(), templates.keys_in_use(manager)
    for directory in manager.storage.templates.iterdir():
        # The next new user of an agent must not wait for a bake, however rare users are.
        is_next = directory.name.partition("-")[0] in keys and templates.is_own(directory)
        is_kept = directory.name in needed or is_next
        if not is_kept and time.time() - directory.stat().st_mtime > _GRACE:
            manager.storage.discard(directory)
        elif directory.name in needed or (directory / templates.RECORD).exists():
            # An unreadable record raises, because its artifacts are then unknown.
            template = templates.read(directory)
            needed |= {template.firecracker, template.guest, template.image}
    if apply_lock.holder() is not None:
        return  # `apply` pushes artifacts before any release names them.
    needed.update(_named_by_releases())
    # This process imports packages late, from artifacts that no release may name any more.
    needed.update(Path(entry).name for entry in sys.path)
    needed.update(msgspec.structs.astuple(manager.release.host.artifacts))
    for artifact in manager.storage.artifacts.glob("[!.]*"):
        libraries = artifact.name.rpartition("-py")[0]
        unused = artifact.name not in needed and not (libraries and libraries in needed)
        if unused and time.time() - artifact.stat().st_ctime > _GRACE:
            manager.storage.discard(artifact)


def _named_by_releases() -> Iterator[str]:
    for release in Path(layout.RELEASES).iterdir():
        config = msgspec.json.decode((release / layout.HOST_FILE).read_bytes(), type=HostConfig)
        yield from msgspec.structs.astuple(config.artifacts)
        for path in release.glob(f"{layout.agent_dir('*', '*')}/{layout.AGENT_FILE}"):
            yield from msgspec.json.decode(path.read_bytes(), type=AgentConfig).artifacts
