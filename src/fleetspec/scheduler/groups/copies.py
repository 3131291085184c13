"""Making a checkpoint's memory safe to run as another instance."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from fleetspec.contract.groups import DATABASES
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.groups import credentials, store_restore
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
            if store.type in DATABASES:
                drill.relays[store.name] = await stack.enter_async_context(proxy.serving(store))
        yield


async def revoke_credentials(
    manager: InstanceManager, parent: LockedInstance, manifest: Manifest
) -> None:
    """That memory holds the parent's password, with which a fork could reach the live data.

    So the parent gets another. Its open sessions stay, and it is frozen while the two differ.
    """
    stores = locations.stores(parent.agent, parent.row)
    if not (manifest.group and any(store.type in DATABASES for store in stores)):
        return
    await store_restore.finish(manager, parent)
    state, vm = parent.row.group, parent.vm
    # Also when the epoch has moved on: whoever moved it may have died before the stores knew.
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
