"""Every store that an instance has had data in, so that it can be erased whatever the spec says.

The record holds the operator's URLs, so it is kept apart from the instance's own files.
"""

import asyncio
import contextlib
import logging
from pathlib import Path

import msgspec

from fleetspec.contract.host import Record
from fleetspec.scheduler.lifecycle.groups import places
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

_LIVE, _DOOMED = ".json", ".erase"


class _Footprint(Record, frozen=True, kw_only=True):
    format: int = 1
    agent: tuple[str, str]
    stores: dict[str, Store]  # by name and place


async def record(host: Host, row: InstanceRow, stores: list[Store]) -> None:
    """Before anything is made in a store."""
    path = _path(host, row.id, _LIVE)
    known = _read(path)
    today = {f"{store.name}: {places.describe(store)}": store for store in stores}
    footprint = _Footprint(
        agent=(row.tenant, row.agent), stores={**(known.stores if known else {}), **today}
    )
    if stores and footprint != known:
        await asyncio.to_thread(_write, path, footprint)


def export(host: Host, instance_id: str) -> bytes:
    path = _path(host, instance_id, _LIVE)
    return path.read_bytes() if path.exists() else b""


def adopt(host: Host, instance_id: str, exported: bytes) -> None:
    if exported:
        _write(_path(host, instance_id, _LIVE), msgspec.json.decode(exported, type=_Footprint))


def forget(host: Host, instance_id: str) -> None:
    """Its data is another host's to erase."""
    _path(host, instance_id, _LIVE).unlink(missing_ok=True)


async def doom(host: Host, instance_id: str) -> None:
    """Once the instance's row is gone too, its data is erased, however long that takes."""
    with contextlib.suppress(FileNotFoundError):
        _path(host, instance_id, _LIVE).rename(_path(host, instance_id, _DOOMED))
        await asyncio.to_thread(files.sync, host.storage.footprints)


async def erase(host: Host, instance_id: str) -> list[str]:
    """Gives what is left."""
    path = _path(host, instance_id, _DOOMED)
    footprint = _read(path)
    if footprint is None:
        return []
    left, failed = [], {}
    for where, store in footprint.stores.items():
        today = _as_declared_today(host, footprint, store)
        try:
            await host.stores.erase([today])
        except Refused as error:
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


def unerased(host: Host) -> list[str]:
    """The ids of erased instances whose data may still be in a store."""
    doomed = (path.stem for path in host.storage.footprints.glob(f"*{_DOOMED}"))
    return [name for name in doomed if host.database.instance(name) is None]


async def erase_leftovers(host: Host) -> None:
    for instance_id in unerased(host):
        if instance_id not in host.in_hand or not host.in_hand[instance_id].is_changing:
            for text in await erase(host, instance_id):
                log.warning("left of the erased instance %s: %s", instance_id, text)


def _as_declared_today(host: Host, footprint: _Footprint, store: Store) -> Store:
    """Its URL's password or `sslmode` may have changed, or an `erase` command been added."""
    agents = host.release.agents
    own_first = sorted(agents, key=lambda name: name != footprint.agent)
    for agent in (agents[name] for name in own_first if name[0] == store.tenant):
        for given in agent.config.group.stores if agent.config.group else ():
            if store.type == "command":
                if given.capture == store.capture:
                    return msgspec.structs.replace(store, erase=given.erase or store.erase)
                continue
            url = agent.group_secrets.get(f"{given.name}.url", b"").decode(errors="replace")
            today = msgspec.structs.replace(store, url=url)
            with contextlib.suppress(Refused):
                if places.describe(today) == places.describe(store):
                    return today
    return store


def _path(host: Host, instance_id: str, suffix: str) -> Path:
    return host.storage.footprints / f"{instance_id}{suffix}"


def _read(path: Path) -> _Footprint | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Footprint)
    except FileNotFoundError:
        return None
    except ValueError:
        raise Refused("damaged", f"{path} cannot be read; put it back, or delete it") from None


def _write(path: Path, footprint: _Footprint) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    files.replace(path, msgspec.json.encode(footprint))
