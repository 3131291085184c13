"""Finishes the moves of an `apply` that has died, by asking the other host.

The source's transfer decides a move. Its target takes the unit once the source says so, and the
source deletes its copy once the target says that it has it.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping

from fleetspec.contract.transit import PeerQuestion
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination
from fleetspec.scheduler.system import apply_lock
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

EVERY_SECONDS = 5
# What an abandoned move has copied stays this long, for the next apply to go on from.
KEPT_SECONDS = 86400

_ANSWER_SECONDS = 30


async def finish_forever(manager: InstanceManager) -> None:
    while True:
        await asyncio.sleep(EVERY_SECONDS)
        await finish(manager)


async def finish(manager: InstanceManager) -> None:
    if apply_lock.holder() is None and manager.registry.membership == "member":
        if any(manager.storage.arriving.glob("*")):
            await _take_what_was_given(manager)
        if manager.storage.departed.exists():
            await _delete_what_has_arrived(manager)


def known_owners(manager: InstanceManager, question: PeerQuestion) -> dict[str, str]:
    """Answer another host. A release alone may be stale, so it names no third host."""
    registry, here = manager.registry, manager.release.host.host
    units = (unit for unit in question.units if unit.startswith(f"{question.tenant}/"))
    owners = {u: here if registry.owns(u) else registry.handovers.owners.get(u) for u in units}
    is_arriving = {unit for unit in owners if destination.staging(manager, unit).exists()}
    return {unit: owner for unit, owner in owners.items() if owner and unit not in is_arriving}


async def _take_what_was_given(manager: InstanceManager) -> None:
    config, staged = manager.release.host, set(manager.storage.arriving.iterdir())
    sources = {
        unit: owner
        for name, route in config.routes.items()
        for unit, owner in route.units(name).items()
        if destination.staging(manager, unit) in staged and destination.is_complete(manager, unit)
    }
    owners = await _ask(manager, {u: host for u, host in sources.items() if host != config.host})
    if apply_lock.holder() is not None:
        return
    for unit, source in sources.items():
        if config.host in (owners.get(unit), source):
            await destination.take(manager, unit)
            log.info("took %s from %s, after the apply that moved it had ended", unit, source)
    # A complete copy may be the only one, unless its source says that it still has the unit.
    spared = {destination.staging(manager, u) for u, at in sources.items() if owners.get(u) != at}
    known = {destination.staging(manager, unit) for unit in sources}
    for directory in filter(lambda each: each.exists(), staged - spared):
        is_old = time.time() - directory.stat().st_mtime > KEPT_SECONDS
        if is_old and (directory in known or not (directory / destination.COMPLETE).exists()):
            manager.storage.discard(directory)


async def _delete_what_has_arrived(manager: InstanceManager) -> None:
    handovers, here = manager.registry.handovers, manager.release.host.host
    gone = {unit: to for unit, to in handovers.owners.items() if to != here}
    owners = await _ask(manager, gone)
    is_same = gone == {unit: to for unit, to in handovers.owners.items() if to != here}
    has_arrived = all(owners.get(unit, here) != here for unit in gone)
    if has_arrived and is_same and apply_lock.holder() is None:
        manager.storage.discard(manager.storage.departed)


async def _ask(manager: InstanceManager, hosts: Mapping[str, str]) -> dict[str, str]:
    """Ask each unit's host who owns it. A host that does not answer is asked again later."""
    asked, owners = defaultdict[tuple[str, str], list[str]](list), dict[str, str]()
    for unit, host in hosts.items():
        asked[host, unit.partition("/")[0]].append(unit)
    for (host, tenant), units in asked.items():
        if ask := manager.hooks.ask_peer:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    owners |= (
                        await ask(host, PeerQuestion(tenant=tenant, units=tuple(units)))
                    ).owners
            except (OperationError, TimeoutError):
                continue
    return owners
