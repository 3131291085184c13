"""Moves instances from their tenant's older keys to its newest."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.errors import OperationError, describe

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager


def remaining(manager: InstanceManager) -> int:
    """Return how many instances are still under an older key."""
    tenants = manager.registry.keyrings
    return sum(count_under(manager, tenant, _older_keys(manager, tenant)) for tenant in tenants)


def count_under(manager: InstanceManager, tenant: str, keys: Collection[str]) -> int:
    return sum(manager.database.counts.by_key[tenant, key] for key in keys)


async def rotate(manager: InstanceManager) -> None:
    for tenant in list(manager.registry.keyrings):
        await leave(manager, tenant, _older_keys(manager, tenant))


async def leave(manager: InstanceManager, tenant: str, keys: Collection[str]) -> None:
    """Move the instances that are under these keys to the newest. If none is, read no row."""
    agents = [agent for agent in manager.database.counts.of_agent if agent[0] == tenant]
    pages = (page for agent in agents for page in manager.database.pages_of(*agent))
    while count_under(manager, tenant, keys) and (page := next(pages, None)):
        for row in page:
            if row.tenant_key in keys:
                await _rekey(manager, manager.registry.load(row))
        await asyncio.sleep(0)


def _older_keys(manager: InstanceManager, tenant: str) -> set[str]:
    keyring = manager.registry.keyrings.get(tenant)
    return keyring.by_id.keys() - {keyring.newest.id} if keyring else set()


async def _rekey(manager: InstanceManager, instance: Instance) -> None:
    """Put an instance under its tenant's newest key. A failure becomes the instance's problem."""
    with contextlib.suppress(OperationError):  # It was erased meanwhile.
        async with manager.lock(instance, fetch=False) as locked:
            row = locked.row
            if row.tenant_key not in _older_keys(manager, row.tenant):
                return
            keyring = manager.registry.keyrings[row.tenant]
            snapshots = [saved.info.id for saved in manager.database.checkpoints(row.id)]
            snapshots += [row.sleep] if row.sleep else []
            try:
                async with manager.audit.operation(locked, "rotate-key"):
                    await asyncio.to_thread(locked.vault(keyring).rekey, snapshots)
                    await locked.commit(tenant_key=keyring.newest.id)
                await locked.set_problem("key", None)
            except OperationError as error:
                await locked.set_problem("key", f"its key was not rotated: {describe(error)}")
