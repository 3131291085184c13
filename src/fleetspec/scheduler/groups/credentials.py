"""Gives a guest its store credentials, its pins and its prompts."""

import asyncio
import functools
import hashlib
from collections.abc import Callable

from fleetspec.contract import groups, guest, layout
from fleetspec.scheduler.groups import authorities, store_inventory, store_search
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.stores import locations, naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import OperationError

_PIECE_BYTES = 2**17
_PIECE_SECONDS = 120


async def grant(
    manager: InstanceManager, instance: LockedInstance, *, keep_sessions: bool = True
) -> None:
    """Create the instance's missing schemas and users, and revoke all but its current password."""
    stores = locations.stores(instance.agent, instance.row)
    await store_inventory.record(manager, instance.row, stores)
    password, mark = _password(instance), store_search.mark(manager, instance.row.tenant)
    found = await manager.stores.grant(stores, password, keep_sessions=keep_sessions, mark=mark)
    schemas = {name: a.extension_schemas for name, a in found.items() if a.extension_schemas}
    # A changed URL restarts the agent, so its search path changes only at a cold start or together
    # with its password.
    may_change = instance.row.state in ("new", "stopped") or not keep_sessions
    if may_change and schemas != instance.row.extension_schemas:
        await instance.commit(extension_schemas=schemas)


def variables(instance: Instance) -> dict[str, bytes]:
    row = instance.row
    agent = instance.agent
    if not (agent.config.group and row.group):
        return {}
    pins, password = row.group.pins, _password(instance)
    values = {}
    for store in _as_seen(instance):
        if access := naming.access(store, password, row.extension_schemas.get(store.name, ())):
            values[f"{store.name}_url"] = access.url
            if access.asyncpg_url:
                # Supervisors restart an agent when a new name that ends in _URL appears.
                values[f"{store.name}_url_asyncpg"] = access.asyncpg_url
            values[f"{store.name}_{groups.PLACE_KEYS[store.type]}"] = access.place
    for name, prompts in pins.prompts.items():
        values |= {f"{name}_dir": f"/run/fleetspec/{name}", f"{name}_commit": prompts.commit}
    if pins.chat:
        values["chat_model"] = pins.chat
    if pins.embedding:
        values["embedding_model"] = pins.embedding.name
        values["embedding_dimensions"] = str(pins.embedding.dimensions)
        values["embedding_metric"] = pins.embedding.metric
    return {f"FLEETSPEC_{name.upper()}": value.encode() for name, value in values.items()}


async def deliver_prompts(manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
    """Deliver the prompts, and the stores' CA bundles, which are too large for variables."""
    if (group := instance.row.group) is None or instance.agent.config.group is None:
        return
    for name, prompts in group.pins.prompts.items():
        await _deliver(vm, name, prompts.commit, functools.partial(read_prompts, manager, prompts))
    if tree := authorities.tree(_as_seen(instance)):
        await _deliver(vm, naming.AUTHORITIES, tree[0], lambda: tree[1])


async def _deliver(vm: RunningVm, name: str, version: str, read: Callable[[], bytes]) -> None:
    query = guest.TreePiece(name=name, commit=version)
    if (await vm.link.call(guest.TREE, query, _PIECE_SECONDS)).has:
        return
    archive = await asyncio.to_thread(read)
    for offset in range(0, len(archive), _PIECE_BYTES):
        data, last = archive[offset : offset + _PIECE_BYTES], offset + _PIECE_BYTES >= len(archive)
        piece = guest.TreePiece(name=name, commit=version, offset=offset, piece=data, last=last)
        await vm.link.call(guest.TREE, piece, _PIECE_SECONDS)


def _as_seen(instance: Instance) -> list[Store]:
    """Return the instance's stores, at the addresses where its guest reaches them."""
    relays = instance.relays
    return [
        naming.proxied(store, relays[store.name])
        if store.name in relays and store.type != "chroma"  # Its URL always names a proxy.
        else store
        for store in locations.stores(instance.agent, instance.row)
    ]


def read_prompts(manager: InstanceManager, prompts: groups.Prompts) -> bytes:
    directory = manager.storage.artifacts / prompts.artifact
    try:
        archive = (directory / groups.PROMPTS_ARCHIVE).read_bytes()
        line = f"{hashlib.sha256(archive).hexdigest()}  {groups.PROMPTS_ARCHIVE}"
        if line.encode() in (directory / layout.CHECKSUMS).read_bytes().splitlines():
            return archive
    except FileNotFoundError:
        pass
    raise OperationError(
        "damaged",
        f"the prompts in {directory} are missing or damaged; "
        f"apply a spec whose `ref` is {prompts.commit} to bring them back",
    )


def _password(instance: Instance) -> str:
    """The password is derived from the instance's key, so it is not stored."""
    epoch = (instance.row.group or GroupState()).epoch
    return derive(instance.vault().key, f"stores/{epoch}").hex()
