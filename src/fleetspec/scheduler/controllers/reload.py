"""Switches the scheduler to the release that `apply` has just linked."""

import asyncio
import contextlib
from pathlib import Path

from fleetspec.scheduler.lifecycle import key_rotation, network_policy, reconciliation
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.registry import declared_in
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import release as releases
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Release


async def reload(manager: InstanceManager, current: Path) -> None:
    registry = manager.registry
    async with manager.reload_lock, manager.audit.operation(None, "reload") as entry:
        applied = await asyncio.to_thread(releases.load, current)
        new = registry.handovers.over(applied)
        entry.detail = new.digest
        if new.host.storage != manager.release.host.storage:
            raise OperationError("conflict", "the storage path changed; restart the scheduler")
        with contextlib.ExitStack() as hooks:
            for hook in manager.hooks.reload:
                hooks.enter_context(hook(new))
            await _leave_dropped_keys(manager, new)
            await _sleep_undeclared(manager, new)
            async with reconciliation.renaming(manager, new):
                registry.serve(applied)
        for instance in registry.running():
            network_policy.update(manager, instance)
            reconciliation.refresh(manager, instance)
        await reconciliation.follow_release(manager)
        for finish in manager.hooks.reloaded:
            await finish()


async def _leave_dropped_keys(manager: InstanceManager, new: Release) -> None:
    """Rekey what is still under a key that the new release drops, while both are at hand."""
    registry, old = manager.registry, manager.release
    for tenant in new.tenants.keys() & old.tenants.keys():
        kept, known = Keyring(new.tenants[tenant].keys).by_id, registry.keyrings[tenant].by_id
        dropped = known.keys() - kept.keys()
        if not (stranded := key_rotation.count_under(manager, tenant, dropped)):
            continue
        if not known.keys() & kept.keys():
            raise OperationError(
                "conflict",
                f"the tenant {tenant} has a new key, and {stranded} instances here need the "
                "old one; list both, as `key: [NEW, OLD]`, apply, and then remove the old",
            )
        registry.keyrings[tenant] = Keyring(new.tenants[tenant].keys + old.tenants[tenant].keys)
        await key_rotation.leave(manager, tenant, dropped)


async def _sleep_undeclared(manager: InstanceManager, new: Release) -> None:
    """Put to sleep what the new release drops, while the old one still has its key."""

    def is_dropped(row: InstanceRow) -> bool:
        is_renamed = reconciliation.new_name(row, new) != (row.agent, row.key)
        return not (row.scratch or is_renamed or declared_in(new, row))

    leaving = [i for i in manager.registry.running() if i.vm and i.declared and is_dropped(i.row)]
    # An instance that cannot sleep goes on running, and `status` says so.
    await asyncio.gather(*map(manager.sleep, leaving), return_exceptions=True)
