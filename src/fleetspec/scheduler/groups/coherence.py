"""Whether an instance's state fits today's models, tools and stores. Checked before it runs."""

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
class Today:
    pins: Pins
    listings: dict[str, mcp.Tools]
    misfits: tuple[str, ...]  # how its vector columns contradict the embedding pin


async def check(manager: InstanceManager, instance: LockedInstance) -> Today | None:
    """Before a VM is loaded. If it passes, `adopt` the result."""
    agent = instance.agent
    if agent.config.group is None:
        return None
    await store_restore.finish(manager, instance)
    # First what needs no store, so that nothing is made in a place that is refused.
    _hold(instance, [str(d) for d in locations.differences(agent, instance.row) if d.holds])
    await credentials.grant(manager, instance)
    today = await look(manager, instance)
    _hold(instance, objections(instance, today))
    return today


async def look(manager: InstanceManager, instance: Instance) -> Today:
    agent = instance.agent
    group = agent.config.group
    assert group is not None
    listings = {s.name: await _list_tools(agent, s) for s in group.stores if s.type == "mcp"}
    misfits: list[str] = []
    for store in locations.stores(agent, instance.row):
        if group.embedding and store.type == "pgvector":
            columns = await manager.stores.vectors(store)
            found = naming.misfits(columns, group.embedding.dimensions, group.embedding.metric)
            misfits += (f"{store.name}: {text}" for text in found)
    tools = {name: listing.digests for name, listing in listings.items()}
    wanted = msgspec.structs.replace(locations.declared_pins(agent, instance.row), tools=tools)
    return Today(wanted, listings, tuple(misfits))


def objections(instance: Instance, today: Today) -> list[str]:
    row = instance.row
    state = row.group or GroupState()
    has_no_past = row.state == "new" and not row.forked_from
    differences = [] if has_no_past else pins.differences(state.pins, today.pins)
    found = [str(difference) for difference in differences if difference.holds]
    return found + [text for text in today.misfits if text not in state.tolerated]


async def adopt(instance: LockedInstance, today: Today | None) -> None:
    """From here on, these are the pins that it is given and that its checkpoints record."""
    if today is not None:
        await _keep_schemas(instance, today)
        await _commit(instance, _following(instance.row.group or GroupState(), today.pins))


async def accept(manager: InstanceManager, instance: LockedInstance) -> list[str]:
    """An operator's word that its state fits today's pins. Gives what differed."""
    row = instance.row
    if manager.registry.agent(row).config.group is None or row.group is None:
        raise OperationError(
            "conflict", f"{row.name} has not run with a consistency group, so has no pins"
        )
    async with manager.audit.operation(instance, "accept") as entry:
        await store_restore.finish(manager, instance, compare=False)
        await credentials.grant(manager, instance)
        today = await look(manager, instance)
        changes = [*map(str, pins.differences(row.group.pins, today.pins))]
        changes += (text for text in today.misfits if text not in row.group.tolerated)
        await _keep_schemas(instance, today)
        state = GroupState(pins=today.pins, epoch=row.group.epoch, tolerated=today.misfits)
        await _commit(instance, state)
        entry.detail = harmless("; ".join(changes))
    if instance.vm is None:
        await instance.set_problem("wake", None)
    return changes


def lags(instance: Instance) -> bool:
    agent = instance.agent
    return agent.config.group is not None and _caught_up(agent, instance) != instance.row.group


async def catch_up(manager: InstanceManager, instance: LockedInstance) -> None:
    """For a running agent: today's prompts and chat model, and credentials that work."""
    agent = instance.agent
    if agent.config.group and not any(d.holds for d in locations.differences(agent, instance.row)):
        await _commit(instance, _caught_up(agent, instance))
        await credentials.grant(manager, instance)


def _caught_up(agent: Agent, instance: Instance) -> GroupState:
    state = instance.row.group or GroupState()
    today = locations.declared_pins(agent, instance.row)
    return _following(state, msgspec.structs.replace(today, tools=state.pins.tools))


def _following(state: GroupState, today: Pins) -> GroupState:
    kept = pins.keeping(state.pins, today)
    if state.kept_against == pins.edition(today):
        return msgspec.structs.replace(state, pins=kept)
    return msgspec.structs.replace(state, pins=today, kept_against=None)


async def _commit(instance: LockedInstance, state: GroupState) -> None:
    if state != instance.row.group:
        await instance.commit(group=state)


def _hold(instance: Instance, reasons: list[str]) -> None:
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


async def _keep_schemas(instance: Instance, today: Today) -> None:
    for listing in today.listings.values():
        if not (instance.directory / store_capture.tools_file(listing.digests)).exists():
            await asyncio.to_thread(_seal_schemas, instance.vault(), listing)


def _seal_schemas(vault: Vault, listing: mcp.Tools) -> None:
    path = vault.directory / store_capture.tools_file(listing.digests)
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    frames.seal(partial, vault.key, [msgspec.json.encode(listing)])
    partial.replace(path)
    files.sync(vault.directory)
