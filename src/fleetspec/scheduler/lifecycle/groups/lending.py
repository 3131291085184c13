"""Making a checkpoint's memory safe to run as another instance."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from fleetspec.contract.groups import DATABASES
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import capture
from fleetspec.scheduler.lifecycle.groups import granting, places, switching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.stores import proxy
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.refusal import Refused


@contextlib.asynccontextmanager
async def proxies(host: Host, drill: Instance) -> AsyncIterator[None]:
    """A drill reaches its stores through proxies, so its parent can keep its password."""
    async with contextlib.AsyncExitStack() as stack:
        for store in places.stores(host.agent(drill.row), drill.row):
            if store.type in DATABASES:
                drill.relays[store.name] = await stack.enter_async_context(proxy.serving(store))
        yield


async def revoke_credentials(host: Host, parent: Instance, manifest: Manifest) -> None:
    """That memory holds the parent's password, with which a fork could reach the live data.

    So the parent gets another. Its open sessions stay, and it is frozen while the two differ.
    """
    stores = places.stores(host.agent(parent.row), parent.row)
    if not (manifest.group and any(store.type in DATABASES for store in stores)):
        return
    await switching.finish(host, parent)
    state, run = parent.row.group, parent.run
    # Also when the epoch has moved on: whoever moved it may have died before the stores knew.
    await granting.grant(host, parent)
    if state is None or state.epoch != manifest.group.epoch:
        return
    try:
        if run:
            await capture.drain(parent, run)
            await capture.freeze(host, parent, run)
        await host.commit(parent, group=msgspec.structs.replace(state, epoch=state.epoch + 1))
        failpoints.reach("stores.revoking")
        await granting.grant(host, parent)
    except Refused:
        if run:
            run.outdated = True  # its next request takes it through a wake, which grants again
        raise
    finally:
        if run:
            await capture.go_on(host, parent, run)
