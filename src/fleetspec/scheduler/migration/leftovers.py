"""Sets aside and erases the copies of instances that a move or a recovery has left here."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from fleetspec.contract import instance_keys
from fleetspec.contract.control import Erased
from fleetspec.scheduler.lifecycle import erasure, reconciliation
from fleetspec.scheduler.lifecycle.instance import ROW_FILE
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination, source
from fleetspec.scheduler.snapshots.vault import KEY
from fleetspec.scheduler.state.rows import InstanceRow, instance_name
from fleetspec.scheduler.telemetry import audit


async def set_aside(manager: InstanceManager, taken: Mapping[str, str]) -> None:
    """Give up units that other hosts have recovered. Their VMs must have ended."""
    async with manager.ledger.frozen():
        await source.give_away(manager, taken)
    with contextlib.suppress(FileNotFoundError):
        manager.storage.superseded.mkdir(exist_ok=True)
        manager.storage.departed.rename(manager.storage.superseded / f"{time.time_ns()}")


async def erase(manager: InstanceManager, name: str) -> Erased:
    """Erase superseded copies. An unfinished move's copy may be the only one, so only report it."""
    storage = manager.storage
    superseded = await asyncio.to_thread(_rows, storage.superseded.glob("*/*"))
    moving = await asyncio.to_thread(_rows, storage.departed.glob("*"))
    moving |= await asyncio.to_thread(destination.staged_rows, manager)
    names, unreached = [], []
    # Forks go first, because they are found only through their parent.
    for directory, row in reversed(_family(manager, name, superseded)):
        (directory / KEY).unlink(missing_ok=True)
        left = await asyncio.to_thread(erasure.delete, directory)
        detail = "; ".join(["its copy from before this host was lost", *left])
        manager.audit.record(row, "erase", audit.Entry(detail, "failed" if left else "ok"))
        names.append(row.name)
        unreached += left
    if _family(manager, name, moving):
        unreached.append("its copy from an unfinished move, which `fleetspec apply` finishes")
    return Erased(names=tuple(reversed(names)), unreached=tuple(unreached))


def _rows(directories: Iterable[Path]) -> dict[Path, InstanceRow]:
    rows = {}
    for directory in directories:
        with contextlib.suppress(OSError, ValueError):
            content = (directory / ROW_FILE).read_bytes()
            rows[directory] = msgspec.json.decode(content, type=InstanceRow)
    return rows


def _family(
    manager: InstanceManager, name: str, rows: dict[Path, InstanceRow]
) -> list[tuple[Path, InstanceRow]]:
    """Return the rows of that name, followed by their forks."""
    family = {path: row for path, row in rows.items() if name in names_of(manager, row)}
    while True:
        parents = {row.id for row in family.values()}
        grown = family | {path: row for path, row in rows.items() if row.forked_from in parents}
        if len(grown) == len(family):
            return list(family.items())
        family = grown


def names_of(manager: InstanceManager, row: InstanceRow) -> set[str]:
    """Return the row's name and its current one, which a rename or a change of `count` alters."""
    agent = reconciliation.agent_now(manager.release, row)
    key = instance_keys.current(row.key, agent.keys if agent else ())
    return {row.name, instance_name(row.tenant, agent.name if agent else row.agent, key)}
