"""Every store that an instance has had data in, so that it can be erased whatever the spec says.

The record holds the operator's URLs, so it is kept apart from the instance's own files.
"""

import asyncio
import contextlib
import logging
from pathlib import Path

import msgspec

from fleetspec.contract.host import Record
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import locations, naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

_LIVE, _DOOMED = ".json", ".erase"


class _Footprint(Record, frozen=True, kw_only=True):
    format: int = 1
    agent: tuple[str, str]
    stores: dict[str, Store]  # by name and place


async def record(manager: InstanceManager, row: InstanceRow, stores: list[Store]) -> None:
    """Before anything is made in a store."""
    path = _path(manager, row.id, _LIVE)
    known = _read(path)
    today = {f"{store.name}: {locations.describe(store)}": store for store in stores}
    footprint = _Footprint(
        agent=(row.tenant, row.agent), stores={**(known.stores if known else {}), **today}
    )
    if stores and footprint != known:
        await asyncio.to_thread(_write, path, footprint)


def export(manager: InstanceManager, instance_id: str) -> bytes:
    path = _path(manager, instance_id, _LIVE)
    return path.read_bytes() if path.exists() else b""


def adopt(manager: InstanceManager, instance_id: str, exported: bytes) -> None:
    if exported:
        _write(_path(manager, instance_id, _LIVE), msgspec.json.decode(exported, type=_Footprint))


def forget(manager: InstanceManager, instance_id: str) -> None:
    """Its data is another host's to erase."""
    _path(manager, instance_id, _LIVE).unlink(missing_ok=True)


async def write_tombstone(manager: InstanceManager, instance_id: str) -> None:
    """Once the instance's row is gone too, its data is erased, however long that takes."""
    with contextlib.suppress(FileNotFoundError):
        _path(manager, instance_id, _LIVE).rename(_path(manager, instance_id, _DOOMED))
        await asyncio.to_thread(files.sync, manager.storage.footprints)


async def erase(manager: InstanceManager, instance_id: str) -> list[str]:
    """Gives what is left."""
    path = _path(manager, instance_id, _DOOMED)
    footprint = _read(path)
    if footprint is None:
        return []
    left, failed = [], {}
    for where, store in footprint.stores.items():
        today = _as_declared_today(manager, footprint, store)
        try:
            await manager.stores.erase([today])
        except OperationError as error:
            failed[where] = store
            left.append(f"its data in {where} ({error}); the host tries again every hour")
        else:
            if naming.is_shared(store):
                left.append(f"what it wrote to {where}, which instances share")
            elif store.type == "command" and not today.erase:
                left.append(f"its data in {store.name}, which has no `erase` command")
    if failed:
        await asyncio.to_thread(_write, path, msgspec.structs.replace(footprint, stores=failed))
    else:
        path.unlink(missing_ok=True)
    return left


def unerased(manager: InstanceManager) -> list[str]:
    """The ids of erased instances whose data may still be in a store."""
    doomed = (path.stem for path in manager.storage.footprints.glob(f"*{_DOOMED}"))
    return [name for name in doomed if manager.database.instance(name) is None]


async def erase_leftovers(manager: InstanceManager) -> None:
    for instance_id in unerased(manager):
        if (
            instance_id not in manager.registry.loaded
            or not manager.registry.loaded[instance_id].is_locked
        ):
            for text in await erase(manager, instance_id):
                log.warning("left of the erased instance %s: %s", instance_id, text)


def _as_declared_today(manager: InstanceManager, footprint: _Footprint, store: Store) -> Store:
    """Its URL's password or `sslmode` may have changed, or an `erase` command been added."""
    agents = manager.release.agents
    own_first = sorted(agents, key=lambda name: name != footprint.agent)
    for agent in (agents[name] for name in own_first if name[0] == store.tenant):
        for given in agent.config.group.stores if agent.config.group else ():
            if store.type == "command":
                if given.capture == store.capture:
                    return msgspec.structs.replace(store, erase=given.erase or store.erase)
                continue
            url = agent.group_secrets.get(f"{given.name}.url", b"").decode(errors="replace")
            today = msgspec.structs.replace(store, url=url)
            with contextlib.suppress(OperationError):
                if locations.describe(today) == locations.describe(store):
                    return today
    return store


def _path(manager: InstanceManager, instance_id: str, suffix: str) -> Path:
    return manager.storage.footprints / f"{instance_id}{suffix}"


def _read(path: Path) -> _Footprint | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Footprint)
    except FileNotFoundError:
        return None
    except ValueError:
        raise OperationError(
            "damaged", f"{path} cannot be read; put it back, or delete it"
        ) from None


def _write(path: Path, footprint: _Footprint) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    files.replace(path, msgspec.json.encode(footprint))
