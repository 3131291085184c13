"""Copies of an instance that a host keeps apart from its own, where erasure must find them too."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fleetspec.contract import instance_keys
from fleetspec.contract.control import Erased
from fleetspec.scheduler.lifecycle import erasure, reconciliation
from fleetspec.scheduler.lifecycle.instance import ROW_FILE
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination
from fleetspec.scheduler.snapshots.vault import KEY
from fleetspec.scheduler.state.rows import InstanceRow, instance_name
from fleetspec.scheduler.telemetry import audit


async def erase(manager: InstanceManager, name: str) -> Erased:
    """What an unfinished move left may be the only copy, so it is named and not deleted."""
    storage = manager.storage
    superseded = await asyncio.to_thread(_rows, storage.superseded.glob("*/*"))
    moving = await asyncio.to_thread(_rows, storage.departed.glob("*"))
    moving |= await asyncio.to_thread(destination.docked_rows, manager)
    names, unreached = [], []
    # Forks first, since only their parent tells whose they are.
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
    """Those of that name, and then their forks."""
    family = {path: row for path, row in rows.items() if name in names_of(manager, row)}
    while True:
        parents = {row.id for row in family.values()}
        grown = family | {path: row for path, row in rows.items() if row.forked_from in parents}
        if len(grown) == len(family):
            return list(family.items())
        family = grown


def names_of(manager: InstanceManager, row: InstanceRow) -> set[str]:
    """Its agent may have been renamed since, or have gained or lost `count`."""
    agent = reconciliation.agent_now(manager.release, row)
    key = instance_keys.current(row.key, agent.keys if agent else ())
    return {row.name, instance_name(row.tenant, agent.name if agent else row.agent, key)}
