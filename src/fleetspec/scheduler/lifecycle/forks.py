"""Starts copies of an instance from a checkpoint. Forks are kept, and drills reuse the steps."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fleetspec.contract.control import MAX_FORKS
from fleetspec.contract.guest import Reason
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import (
    capacity,
    checkpoints,
    disks,
    loader,
    log_places,
    upgrade,
    usage,
    verification,
    wake,
)
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.snapshots.log_files import Batch
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, logged
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.vm import api

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)

_DISK = "disk"


class Origin(NamedTuple):
    """A checkpoint that is unsealed for copies to start from."""

    manifest: Manifest
    disk: Path
    stores: dict[str, Path]
    owed: list[Batch]  # the entries of the write log that were yet to be replayed
    source: loader.Source | None = None  # None if its memory cannot run here


async def fork(
    manager: InstanceManager, parent: Instance, count: int, checkpoint: str | None, *, sandbox: bool
) -> list[Instance]:
    """Make all of the forks or none. The parent is locked only while it is captured."""
    if not 1 <= count <= MAX_FORKS:
        raise OperationError("invalid", f"--count must be from 1 to {MAX_FORKS}, not {count}")
    async with manager.audit.operation(parent, "fork") as entry:
        manager.require_space("a new instance (`storage.reserve`)", manager.reserve())
        usage.require_growth(manager, parent.row.tenant, count)
        with manager.storage.temporary_directory() as scratch:
            async with manager.lock_to_save(parent) as locked:
                origin = await _capture(manager, locked, checkpoint, scratch)
            forks = [create(manager, parent, origin, "fork", sandbox=sandbox) for _ in range(count)]
            try:
                starts = (start(manager, copy, origin) for copy in forks)
                for failure in filter(None, await asyncio.gather(*starts, return_exceptions=True)):
                    raise failure
                failpoints.reach("fork.started")
                await _publish(manager, parent, forks)
            except BaseException:
                for copy in forks:
                    with logged(log):  # The next start of the scheduler erases what is left.
                        await manager.erase(copy)
                raise
        entry.detail = " ".join(copy.row.name for copy in forks)
    return forks


def unpack(manager: InstanceManager, instance: Instance, snapshot: str, scratch: Path) -> Origin:
    """Verify a checkpoint and unseal it into a scratch directory. It blocks."""
    vault = instance.vault()
    manifest = verification.verified(manager, instance, vault, snapshot)
    if not (scratch / _DISK).exists():
        vault.unseal_disk(manifest, scratch / _DISK)
    stores = manager.hooks.groups.unseal(instance, manifest, scratch)
    owed = list(log_places.owed(instance, manifest.log.index, manifest.log.last))
    if verification.incompatibility(manager, manifest) or manifest.template is None:
        return Origin(manifest, scratch / _DISK, stores, owed)
    source = loader.from_snapshot(manager, vault, manifest, scratch)
    filled = dataclasses.replace(source, fill=source.fill().copy)
    return Origin(manifest, scratch / _DISK, stores, owed, filled)


def create(
    manager: InstanceManager,
    parent: Instance,
    origin: Origin,
    reason: Reason,
    *,
    sandbox: bool = False,
) -> Instance:
    """Make a copy in the parent's tenant and agent. No request finds it while it is scratch."""
    row = parent.row
    return manager.registry.create(
        row.tenant,
        row.agent,
        f"{reason}-{new_id()[:8]}",
        scratch=True,
        reason=reason,
        forked_from=row.id,
        sandboxed=sandbox or row.sandboxed,
        group=row.group and GroupState(tolerated=row.group.tolerated),
        former_agents=row.former_agents,
        labels=row.labels,
        choices=row.choices,
        expires=row.expires,
        generation=origin.manifest.generation,
    )


async def start(manager: InstanceManager, instance: Instance, origin: Origin) -> None:
    source, reason = origin.source, instance.row.reason

    async def share(directory: Path) -> loader.Source:
        # Each copy maps one file privately, so the pages that none has changed exist once.
        assert source is not None
        os.link(source.memory, directory / api.MEMORY)
        return dataclasses.replace(source, memory=directory / api.MEMORY)

    async with manager.lock(instance) as copy, capacity.reserve(manager, copy):
        await copy.store()
        await disks.give_disk(copy, origin.disk)
        await log_places.inherit(copy, origin.manifest.log, origin.owed)
        await manager.hooks.groups.seed(copy, origin.manifest, origin.stores)
        if reason == "fork":
            await wake.adopt_pins(manager, copy)
        if source:
            await loader.load(manager, copy, reason, share)
        if copy.vm and copy.vm.stale:  # Its process holds the parent's credentials.
            await upgrade.stop_agent(manager, copy)
            await copy.transition("restart")
        if copy.vm is None:
            await wake.cold_start(manager, copy, reason)


async def _capture(
    manager: InstanceManager, parent: LockedInstance, checkpoint: str | None, scratch: Path
) -> Origin:
    parent.refuse_if_quarantined()
    if checkpoint:
        info = checkpoints.find(manager, parent, checkpoint).info
        if info.leaves_out_stores and parent.agent.config.group:
            message = f"{checkpoint} lacks the instance's stores; fork another checkpoint"
            raise OperationError("conflict", message)
        saved = info.id
    else:
        if parent.row.state in ("new", "stopped"):
            await wake.for_request(manager, parent)
        saved = (await checkpoints.create(manager, parent, "fork", keep_disk=scratch / _DISK)).id
    async with parent.write_log.lock:
        origin = await asyncio.to_thread(unpack, manager, parent, saved, scratch)
    # Unlike a drill, a fork may be refused for memory that cannot run here.
    wake.must_cold_start(manager, parent, origin.manifest)
    await manager.hooks.groups.before_fork(parent, origin.manifest)
    return origin


async def _publish(manager: InstanceManager, parent: Instance, forks: list[Instance]) -> None:
    # The parent is locked too, so that its erasure either finds these forks or stops them.
    async with manager.lock_many([parent, *forks]) as locked:
        for instance in (parent, *forks):
            instance.refuse_if_gone()
        for copy in forks:
            if copy.declared is None:
                raise OperationError("conflict", "the spec changed during the fork; try again")
            if problem := copy.row.problems.get("wake"):
                raise OperationError("failed", f"no fork was kept, because one was {problem}")
        await LockedInstance.commit_all({i: {"scratch": False} for i in locked if i is not parent})
