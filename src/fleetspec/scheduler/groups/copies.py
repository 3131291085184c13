"""Keeps forks and drills, which inherit an instance's memory, away from its live data."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from fleetspec.contract.groups import DATABASES
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.groups import credentials, relays, store_restore
from fleetspec.scheduler.lifecycle import capture
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.stores import locations, proxy
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError


@contextlib.asynccontextmanager
async def proxies(manager: InstanceManager, drill: Instance) -> AsyncIterator[None]:
    """A drill reaches its stores through proxies, so its parent can keep its password."""
    async with contextlib.AsyncExitStack() as stack:
        for store in locations.stores(drill.agent, drill.row):
            if store.type == "chroma":
                chroma = relays.chroma_proxy(manager, store)
                stack.callback(chroma.close)
                drill.relays[store.name] = chroma.port
            elif store.type in DATABASES:
                drill.relays[store.name] = await stack.enter_async_context(proxy.serving(store))
        yield


async def revoke_credentials(
    manager: InstanceManager, parent: LockedInstance, manifest: Manifest
) -> None:
    """Change the parent's password, because a fork finds the old one in the checkpoint's memory.

    The parent's sessions stay open, and it is frozen until it has the new password.
    """
    stores = locations.stores(parent.agent, parent.row)
    if not (manifest.group and any(store.type in DATABASES for store in stores)):
        return
    await store_restore.finish(manager, parent)
    state, vm = parent.row.group, parent.vm
    # Grant even if the epoch is already higher, as a crash may have kept that from the stores.
    await credentials.grant(manager, parent)
    if state is None or state.epoch != manifest.group.epoch:
        return
    try:
        if vm:
            await capture.drain(parent, vm)
            await capture.freeze(manager, parent, vm)
        await parent.commit(group=msgspec.structs.replace(state, epoch=state.epoch + 1))
        failpoints.reach("stores.revoking")
        await credentials.grant(manager, parent)
    except OperationError:
        if vm:
            vm.outdated = True  # its next request takes it through a wake, which grants again
        raise
    finally:
        if vm:
            await capture.resume(manager, parent, vm)
