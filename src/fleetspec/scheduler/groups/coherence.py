"""Checks, before an instance runs, that its state fits the current models, tools and stores."""

import asyncio
from dataclasses import dataclass

import msgspec

from fleetspec.contract.groups import Pins, StoreConfig
from fleetspec.policy import pins
from fleetspec.scheduler.groups import credentials, store_capture, store_restore
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.stores import locations, mcp, naming
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError, harmless
from fleetspec.scheduler.system.release import Agent


@dataclass(frozen=True)
class Current:
    pins: Pins
    listings: dict[str, mcp.Tools]
    misfits: tuple[str, ...]  # how its vector columns contradict the embedding pin


async def check(manager: InstanceManager, instance: LockedInstance) -> Current | None:
    """Raise if the instance must not start. Otherwise return the pins to pass to `adopt`."""
    agent = instance.agent
    if agent.config.group is None:
        return None
    await store_restore.finish(manager, instance)
    # The checks that need no store come first, so that nothing is created in a refused schema.
    _block_if(instance, [str(d) for d in locations.differences(agent, instance.row) if d.holds])
    await credentials.grant(manager, instance)
    current = await look(manager, instance)
    _block_if(instance, objections(instance, current))
    return current


async def look(manager: InstanceManager, instance: Instance) -> Current:
    agent = instance.agent
    group = agent.config.group
    assert group is not None
    listings = {s.name: await _list_tools(agent, s) for s in group.stores if s.type == "mcp"}
    misfits: list[str] = []
    for store in locations.stores(agent, instance.row):
        if group.embedding:
            columns = await manager.stores.vectors(store)
            found = naming.misfits(columns, group.embedding.dimensions, group.embedding.metric)
            misfits += (f"{store.name}: {text}" for text in found)
    tools = {name: listing.digests for name, listing in listings.items()}
    wanted = msgspec.structs.replace(locations.declared_pins(agent, instance.row), tools=tools)
    return Current(wanted, listings, tuple(misfits))


def objections(instance: Instance, current: Current) -> list[str]:
    row = instance.row
    state = row.group or GroupState()
    has_no_past = row.state == "new" and not row.forked_from
    differences = [] if has_no_past else pins.differences(state.pins, current.pins)
    found = [str(difference) for difference in differences if difference.holds]
    return found + [text for text in current.misfits if text not in state.tolerated]


async def adopt(instance: LockedInstance, current: Current) -> None:
    """Commit the pins that the guest is given, and that its later checkpoints record."""
    await _keep_schemas(instance, current)
    await _commit(instance, _with_pins(instance.row.group or GroupState(), current.pins))


async def accept(manager: InstanceManager, instance: LockedInstance) -> list[str]:
    """Adopt the current pins on an operator's order, and return what differed."""
    row = instance.row
    if instance.agent.config.group is None or row.group is None:
        message = f"{row.name} has not run with a consistency group, so has no pins"
        raise OperationError("conflict", message)
    async with manager.audit.operation(instance, "accept") as entry:
        await store_restore.finish(manager, instance, compare=False)
        await credentials.grant(manager, instance)
        current = await look(manager, instance)
        changes = [*map(str, pins.differences(row.group.pins, current.pins))]
        changes += (text for text in current.misfits if text not in row.group.tolerated)
        await _keep_schemas(instance, current)
        state = GroupState(pins=current.pins, epoch=row.group.epoch, tolerated=current.misfits)
        await _commit(instance, state)
        entry.detail = harmless("; ".join(changes))
    if instance.vm is None:
        await instance.set_problem("wake", None)
    return changes


def lags(instance: Instance) -> bool:
    agent = instance.agent
    return agent.config.group is not None and _caught_up(agent, instance) != instance.row.group


async def catch_up(manager: InstanceManager, instance: LockedInstance) -> None:
    """Give a running agent the current prompts and chat model, and credentials that work."""
    agent = instance.agent
    if agent.config.group and not any(d.holds for d in locations.differences(agent, instance.row)):
        await _commit(instance, _caught_up(agent, instance))
        await credentials.grant(manager, instance)


def _caught_up(agent: Agent, instance: Instance) -> GroupState:
    state = instance.row.group or GroupState()
    current = locations.declared_pins(agent, instance.row)
    return _with_pins(state, msgspec.structs.replace(current, tools=state.pins.tools))


def _with_pins(state: GroupState, current: Pins) -> GroupState:
    kept = pins.keeping(state.pins, current)
    if state.kept_against == pins.edition(current):
        return msgspec.structs.replace(state, pins=kept)
    return msgspec.structs.replace(state, pins=current, kept_against=None)


async def _commit(instance: LockedInstance, state: GroupState) -> None:
    if state != instance.row.group:
        await instance.commit(group=state)


def _block_if(instance: Instance, reasons: list[str]) -> None:
    if reasons:
        name = instance.row.name
        raise OperationError(
            "conflict",
            f"{name} is held, as its state no longer fits: {harmless('; '.join(reasons))}. "
            "Undo that change, restore a checkpoint that fits, or take the new pins with "
            f"`fleetspec agent accept {name}`",
        )


async def _list_tools(agent: Agent, store: StoreConfig) -> mcp.Tools:
    values = [agent.group_secrets[name].decode(errors="replace") for name in store.secrets]
    bearer = values.pop(0) if store.bearer else None
    headers = dict(store.plain_headers) | dict(zip(store.headers, values, strict=True))
    return await mcp.list_tools(store.name, store.url, headers, bearer=bearer)


async def _keep_schemas(instance: Instance, current: Current) -> None:
    for listing in current.listings.values():
        if not (instance.directory / store_capture.tools_file(listing.digests)).exists():
            await asyncio.to_thread(_seal_schemas, instance.vault(), listing)


def _seal_schemas(vault: Vault, listing: mcp.Tools) -> None:
    path = vault.directory / store_capture.tools_file(listing.digests)
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    frames.seal(partial, vault.key, [msgspec.json.encode(listing)])
    partial.replace(path)
    files.sync(vault.directory)
