"""Restores all of an instance's stores to a checkpoint, or none of them.

The contents are first staged beside the live data. The commit that restores the VM also records
the switch. From then on, each operation retries `finish` before the agent may run.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from fleetspec.contract.groups import Layers
from fleetspec.contract.manifest import Manifest
from fleetspec.policy import pins
from fleetspec.scheduler.groups import credentials, store_capture, store_inventory
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import GroupState, InstanceRow, Switch
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.storage import new_id

log = logging.getLogger(__name__)

# pgvector is PostgreSQL with one more type.
_FAMILY = {"pgvector": "postgres"}


def gaps(agent: Agent, row: InstanceRow, manifest: Manifest) -> list[str]:
    """Describe the stores that would not be restored with the VM."""
    restorable = {store.name for store in _restorable(agent, row, manifest.group)}
    current = {store.name for store in locations.own(agent, row)}
    then = set(manifest.group.captured if manifest.group else ())
    return [
        f"{name} is not {'the same store in the spec' if name in then else 'in it'}"
        for name in sorted((current | then) - restorable)
    ]


@contextlib.asynccontextmanager
async def staged(
    manager: InstanceManager, instance: Instance, manifest: Manifest
) -> AsyncIterator[str]:
    """Stage the stores, and yield a token for `intent`. An error before its commit drops them."""
    token = new_id()
    stores = _restorable(instance.agent, instance.row, manifest.group)
    try:
        if stores:
            await store_inventory.record(manager, instance.row, stores)
            async with _unsealed(manager, instance, manifest) as captures:
                await manager.stores.stage(stores, captures, token)
            failpoints.reach("stores.staged")
        yield token
    except Exception:
        switch = instance.row.group.switch if instance.row.group else None
        if stores and not (switch and switch.token == token):
            try:
                await manager.stores.discard(stores)
            except OperationError as error:
                log.warning("%s: a stage stays until its next restore: %s", manifest.id, error)
        raise


def intent(agent: Agent, row: InstanceRow, manifest: Manifest, token: str) -> GroupState | None:
    """Return the row's `group` for the commit that restores the VM."""
    if agent.config.group is None:
        return row.group
    state, current = row.group or GroupState(), locations.declared_pins(agent, row)
    had = manifest.group.pins if manifest.group else state.pins
    # The contents go to where the current spec has them, so that is no longer a difference.
    moved = locations.described(_restorable(agent, row, manifest.group))
    for name, saved in manifest.group.captured.items() if manifest.group else ():
        if saved.stray and name in moved:
            moved[name] = had.places[name]
    differs = pins.edition(pins.keeping(had, current)) != pins.edition(current)
    return GroupState(
        pins=msgspec.structs.replace(had, places=state.pins.places | moved),
        kept_against=pins.edition(current) if differs else None,
        epoch=state.epoch + 1,
        tolerated=state.tolerated,
        switch=Switch(checkpoint=manifest.id, token=token),
    )


async def finish(
    manager: InstanceManager, instance: LockedInstance, *, compare: bool = True
) -> None:
    """Roll a committed restore forward, if there is one."""
    state = instance.row.group
    if state is None or state.switch is None:
        return
    vault, switch = instance.vault(), state.switch
    try:
        manifest = vault.read_manifest(switch.checkpoint)
        await asyncio.to_thread(vault.check_payloads, manifest)
        async with _unsealed(manager, instance, manifest) as captures:
            await _switch(manager, instance, manifest, captures, switch.token, compare=compare)
    except OperationError as error:
        raise OperationError(
            error.code,
            f"the stores of {instance.row.name} are not yet back at {switch.checkpoint}, so it is "
            f"held: {error}. Each wake tries again; or restore a checkpoint",
        ) from None
    await instance.commit(group=msgspec.structs.replace(state, switch=None))


async def seed(
    manager: InstanceManager, copy: LockedInstance, manifest: Manifest, captures: dict[str, Path]
) -> None:
    """Give a fork or a drill its own copy of the data."""
    agent, token = copy.agent, new_id()
    if agent.config.group and (state := intent(agent, copy.row, manifest, token)):
        await copy.commit(group=msgspec.structs.replace(state, switch=None))
        await _switch(manager, copy, manifest, captures, token, compare=True)


async def _switch(
    manager: InstanceManager,
    instance: LockedInstance,
    manifest: Manifest,
    captures: dict[str, Path],
    token: str,
    *,
    compare: bool,
) -> None:
    stores = _restorable(instance.agent, instance.row, manifest.group)
    await store_inventory.record(manager, instance.row, stores)
    await manager.stores.switch(stores, captures, token)
    failpoints.reach("stores.switched")
    await credentials.grant(manager, instance, keep_sessions=False)
    if compare and manifest.group:
        for name, found in (await manager.stores.fingerprints(stores)).items():
            if found != manifest.group.stores[name].fingerprint:
                raise OperationError(
                    "conflict",
                    f"{name}: its contents are not the checkpoint's; stop what else writes to "
                    "it, or take them as they are with `fleetspec agent accept`",
                )


def _restorable(agent: Agent, row: InstanceRow, then: Layers | None) -> list[Store]:
    captured = then.captured if then else {}
    return [
        store
        for store in locations.own(agent, row)
        if (saved := captured.get(store.name))
        and _FAMILY.get(saved.type, saved.type) == _FAMILY.get(store.type, store.type)
        and saved.stray in (None, locations.describe(store))
    ]


@contextlib.asynccontextmanager
async def _unsealed(
    manager: InstanceManager, instance: Instance, manifest: Manifest
) -> AsyncIterator[dict[str, Path]]:
    with manager.storage.temporary_directory() as scratch:
        yield await asyncio.to_thread(store_capture.unseal, instance.vault(), manifest, scratch)
