"""Finds the data of instances that this host lacks, by the marks on their logins in stores.

Each wake marks the instance's login with its fleet, its tenant's key and its host. Data without
such a mark may be another fleet's, and is never touched.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Collection

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.control import Erased
from fleetspec.contract.groups import DATABASES
from fleetspec.contract.host import fingerprint
from fleetspec.contract.store_search import Search, Stranger
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.stores import locations, naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.storage import Storage, new_id
from fleetspec.scheduler.telemetry import audit


def mark(manager: InstanceManager, tenant: str) -> str:
    owner = _owner(manager, tenant, manager.registry.keyrings[tenant].newest.id)
    return f"{owner}:{fingerprint(manager.release.host.host)}"


async def search(manager: InstanceManager) -> Search:
    here, found = manager.release.host.host, await _strangers(manager)
    units = (
        unit
        for name, agent in manager.release.agents.items()
        for unit, owner in agent.config.route(here).units("/".join(name)).items()
        if owner == here
    )
    path = manager.storage.root / layout.STORAGE_ID_FILE
    storage_id = path.read_text().strip() if path.exists() else ""
    return Search(storage_id=storage_id, units=tuple(units), strangers=tuple(found))


async def held(manager: InstanceManager, ids: Collection[str]) -> set[str]:
    """Return those of the instances that have a row here, or any files."""
    manager.registry.require_membership()
    manager.registry.require_all_known()
    on_disk = await asyncio.to_thread(_with_files, manager.storage)
    return set(ids).difference(manager.database.lacking(set(ids) - on_disk))


async def erase(manager: InstanceManager, ids: Collection[str]) -> Erased:
    """Erase what these instances have in stores. The caller has seen that no other host has any."""
    found = defaultdict[str, list[Store]](list)
    for stranger, stores in (await _strangers(manager)).items():
        if stranger.id in ids:
            found[stranger.id] += stores
    unreached = []
    for instance_id, stores in found.items():
        unreached += (left := await store_inventory.erase_unrecorded(manager, stores))
        detail = "; ".join([f"{instance_id} of {stores[0].tenant}, which no host has", *left])
        manager.audit.record(None, "prune-stores", audit.Entry(detail, "failed" if left else "ok"))
    return Erased(names=tuple(found), unreached=tuple(unreached))


async def _strangers(manager: InstanceManager) -> dict[Stranger, list[Store]]:
    """An instance has a row before it has a login, so the logins are listed first."""
    found = defaultdict[Stranger, list[Store]](list)
    for store in _declared_stores(manager):
        keys = manager.registry.keyrings[store.tenant].by_id
        owners = {_owner(manager, store.tenant, key) for key in keys}
        for instance_id, text in (await manager.stores.marks(store)).items():
            owner, _, host = text.partition(":")
            if owner in owners:
                stranger = Stranger(id=instance_id, tenant=store.tenant, woken_on=host)
                found[stranger].append(msgspec.structs.replace(store, instance=instance_id))
    own = await held(manager, [stranger.id for stranger in found])
    return {stranger: stores for stranger, stores in found.items() if stranger.id not in own}


def _declared_stores(manager: InstanceManager) -> set[Store]:
    """Return the stores that can be listed, as an instance that does not exist would have them."""
    nobody, agents = new_id(), manager.release.agents.values()
    stores = (store for agent in agents for store in locations.stores_of(agent, nobody))
    return {store for store in stores if store.type in DATABASES}


def _owner(manager: InstanceManager, tenant: str, key_id: str) -> str:
    return naming.tag(manager.release.host.fleet, tenant, key_id)


def _with_files(storage: Storage) -> set[str]:
    moving = (*storage.arriving.glob("*/*"), *storage.departed.glob("*"))
    elsewhere = (*moving, *storage.superseded.glob("*/*"))
    return {*os.listdir(storage.instances), *(path.name for path in elsewhere)}
