"""Records every store that an instance has used, so that erasure works after the spec changes.

The inventory holds the operator's URLs, so it is kept apart from the instance's own files.
"""

import asyncio
import contextlib
import logging
import weakref
from pathlib import Path

import msgspec

from fleetspec.contract.record import Record
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import locations, naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import Storage

log = logging.getLogger(__name__)

_LIVE, _TOMBSTONE = ".json", ".erase"

_known_tombstones = weakref.WeakKeyDictionary[Storage, set[str]]()


class _Inventory(Record, frozen=True, kw_only=True):
    format: int = 1
    agent: tuple[str, str]
    stores: dict[str, Store]  # by name and location


async def record(manager: InstanceManager, row: InstanceRow, stores: list[Store]) -> None:
    """Add stores to the inventory. Call this before anything is created in them."""
    path = _path(manager, row.id, _LIVE)
    known = _read(path)
    earlier = known.stores if known else {}
    inventory = _Inventory(agent=(row.tenant, row.agent), stores=earlier | _by_place(stores))
    if stores and inventory != known:
        await asyncio.to_thread(_write, path, inventory)
        if manager.hooks.backup and not row.scratch:
            manager.hooks.backup.note_stores(row.id, msgspec.json.encode(inventory))


def export(manager: InstanceManager, instance_id: str) -> bytes:
    path = _path(manager, instance_id, _LIVE)
    return path.read_bytes() if path.exists() else b""


def adopt(manager: InstanceManager, instance_id: str, exported: bytes) -> None:
    if exported:
        _write(_path(manager, instance_id, _LIVE), msgspec.json.decode(exported, type=_Inventory))


def forget(manager: InstanceManager, instance_id: str) -> None:
    """Delete the inventory of an instance that another host now owns."""
    _path(manager, instance_id, _LIVE).unlink(missing_ok=True)


async def write_tombstone(manager: InstanceManager, instance_id: str) -> None:
    """Mark the instance's data for erasure, which is retried from the time its row is gone."""
    with contextlib.suppress(FileNotFoundError):
        _path(manager, instance_id, _LIVE).rename(_path(manager, instance_id, _TOMBSTONE))
        _tombstones(manager).add(instance_id)
        await asyncio.to_thread(files.sync, manager.storage.store_inventory)


async def erase(manager: InstanceManager, instance_id: str) -> list[str]:
    """Erase the data of an instance that has a tombstone, and describe what is left."""
    path = _path(manager, instance_id, _TOMBSTONE)
    inventory = _read(path)
    if inventory is None:
        _tombstones(manager).discard(instance_id)
        return []
    left, failed = [], {}
    for where, store in inventory.stores.items():
        current = _as_declared_now(manager, inventory, store)
        try:
            await manager.stores.erase([current])
        except OperationError as error:
            failed[where] = store
            left.append(f"its data in {where} ({error}); the host tries again every hour")
        else:
            if naming.is_shared(store):
                left.append(f"what it wrote to {where}, which instances share")
            elif store.type == "command" and not current.erase:
                left.append(f"its data in {store.name}, which has no `erase` command")
            elif store.type == "chroma":
                left.append(f"the index files that Chroma keeps of {where}; see docs/spec.md#store")
    if failed:
        await asyncio.to_thread(_write, path, msgspec.structs.replace(inventory, stores=failed))
    else:
        path.unlink(missing_ok=True)
        _tombstones(manager).discard(instance_id)
    return left


async def erase_unrecorded(manager: InstanceManager, stores: list[Store]) -> list[str]:
    """Like `erase`, for the stores of one instance that this host has no inventory of."""
    instance_id = stores[0].instance
    inventory = _Inventory(agent=(stores[0].tenant, ""), stores=_by_place(stores))
    await asyncio.to_thread(_write, _path(manager, instance_id, _LIVE), inventory)
    await write_tombstone(manager, instance_id)
    return await erase(manager, instance_id)


def unerased(manager: InstanceManager) -> list[str]:
    """Return the ids of erased instances whose data may still be in a store."""
    return list(manager.database.lacking(sorted(_tombstones(manager))))


async def erase_leftovers(manager: InstanceManager) -> None:
    for instance_id in unerased(manager):
        loaded = manager.registry.loaded.get(instance_id)
        if not (loaded and loaded.is_locked):
            for text in await erase(manager, instance_id):
                log.warning("left of the erased instance %s: %s", instance_id, text)


def _by_place(stores: list[Store]) -> dict[str, Store]:
    return {f"{store.name}: {locations.describe(store)}": store for store in stores}


def _as_declared_now(manager: InstanceManager, inventory: _Inventory, store: Store) -> Store:
    """The spec may have changed the URL's password or `sslmode`, or added an `erase` command."""
    agents = manager.release.agents
    own_first = sorted(agents, key=lambda name: name != inventory.agent)
    for agent in (agents[name] for name in own_first if name[0] == store.tenant):
        for given in agent.config.group.stores if agent.config.group else ():
            if store.type == "command":
                if given.capture == store.capture:
                    return msgspec.structs.replace(store, erase=given.erase or store.erase)
                continue
            url = agent.group_secrets.get(f"{given.name}.url", b"").decode(errors="replace")
            current = msgspec.structs.replace(store, url=url)
            with contextlib.suppress(OperationError):
                if locations.describe(current) == locations.describe(store):
                    return current
    return store


def _tombstones(manager: InstanceManager) -> set[str]:
    """The directory has a file for every instance with a store, so it is listed only once."""
    storage = manager.storage
    if storage not in _known_tombstones:
        found = storage.store_inventory.glob(f"*{_TOMBSTONE}")
        _known_tombstones[storage] = {path.stem for path in found}
    return _known_tombstones[storage]


def _path(manager: InstanceManager, instance_id: str, suffix: str) -> Path:
    return manager.storage.store_inventory / f"{instance_id}{suffix}"


def _read(path: Path) -> _Inventory | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Inventory)
    except FileNotFoundError:
        return None
    except ValueError:
        message = f"{path} cannot be read; put it back, or delete it"
        raise OperationError("damaged", message) from None


def _write(path: Path, inventory: _Inventory) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    files.replace(path, msgspec.json.encode(inventory))
