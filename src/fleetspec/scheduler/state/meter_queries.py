"""Reads totals and activity from a meter's file: the host's own, or a copy of another's."""

import asyncio
import contextlib
import functools
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from fleetspec.contract import metering
from fleetspec.scheduler.state.itemization import NO_END
from fleetspec.scheduler.system.errors import OperationError

COSTS = "kind IN ('kept', 'snapshots', 'awake', 'wake', 'sleep', 'checkpoint')"
OVERHEADS = "kind IN ('shared', 'bucket', 'drill', 'review')"
LEVELS = "kind IN ('kept', 'snapshots', 'shared', 'bucket')"
ACTIVITY = "kind IN ('working', 'busy', 'waiting')"
_WITHIN = "ended > :since AND began < :until"
_OF_INSTANCE = """
    SELECT total((ended - max(began, :since)) * (kind = 'awake')),
        count(*) FILTER (WHERE kind = 'wake' AND began >= :since)
    FROM spans WHERE kind IN ('awake', 'wake') AND ended > :since AND instance = :instance
"""
_TOTALS = f"""
    SELECT tenant, agent, vcpus, memory,
        total(seconds * instances), total(seconds * (kind = 'awake')),
        sum(kind = 'wake' AND began >= :since), sum(kind = 'sleep' AND began >= :since),
        total(seconds * (kind = 'wake')), total(seconds * (kind = 'sleep')),
        total(seconds * (kind = 'checkpoint')), total(seconds * stored * (kind = 'kept')),
        total(seconds * stored * (kind = 'snapshots'))
    FROM (SELECT *, min(ended, :until) - max(began, :since) AS seconds
          FROM spans WHERE {COSTS} AND {_WITHIN})
    GROUP BY 1, 2, 3, 4
"""
_SCRATCH = f"""
    SELECT kind, tenant, vcpus, memory, total(min(ended, :until) - max(began, :since))
    FROM spans WHERE kind IN ('drill', 'review') AND {_WITHIN} GROUP BY 1, 2, 3, 4
"""
_STORED = f"""
    SELECT max(began, :since), min(ended, :until), stored
    FROM spans WHERE kind = :kind AND {_WITHIN}
"""
_PAGE_ROWS = 20_000
# The plus keeps SQLite on the order of rows, so that no page sorts all the rest.
_PAGE = f"""
    SELECT rowid, tenant, agent, instance, iif(kind = 'waiting', kind, 'working'),
        max(began, :since), min(ended, :until)
    FROM spans WHERE rowid > :after AND +{ACTIVITY} AND {_WITHIN.replace("began", "+began")}
    ORDER BY rowid LIMIT {_PAGE_ROWS}
"""
# An amount's time is cut to the second, so the period's bounds are too.
_AMOUNTS = """
    SELECT tenant, agent, kind, model, sum(amount) FROM amounts
    WHERE at >= CAST(:since AS INTEGER) AND at < :until GROUP BY 1, 2, 3, 4
"""

_Record = TypeVar("_Record", bound=msgspec.Struct)
_Itemized = TypeVar("_Itemized", metering.AgentUse, metering.Spending)


async def use(path: Path, period: metering.Period, began: float, ended: float) -> metering.HostUse:
    """Return the totals of a file whose records run from `began` to `ended`."""
    until = min(ended, NO_END if period.until is None else period.until)
    since = min(until, max(period.since, began, ago(metering.KEPT_DAYS)))
    within = functools.partial(read, path, since=since, until=until)
    ((spans,),) = await within(f"SELECT count(*) FROM spans WHERE {ACTIVITY} AND {_WITHIN}")
    ((measured,),) = await within("SELECT min(began) FROM spans WHERE kind = 'shared'")
    shared = await within(_STORED, kind="shared")
    agents, itemized = (
        _records(metering.AgentUse, await within(_TOTALS)),
        await itemized_since(path),
    )
    if itemized is not None:
        agents = _with_amounts(agents, await within(_AMOUNTS))
    return metering.HostUse(
        since=since,
        until=until,
        agents=agents,
        itemized_since=itemized,
        activity_spans=spans,
        activity_is_whole=since >= ago(metering.ACTIVITY_DAYS),
        scratch=_records(metering.ScratchUse, await within(_SCRATCH)),
        shared_byte_seconds=sum((end - start) * stored for start, end, stored in shared),
        bucket=tuple(metering.Level(*row) for row in await within(_STORED, kind="bucket")),
        measured_since=measured,
    )


async def use_of_instance(path: Path, instance_id: str, since: float) -> tuple[float, int]:
    return tuple((await read(path, _OF_INSTANCE, instance=instance_id, since=since))[0])


async def activity(path: Path, query: metering.ActivityQuery) -> metering.ActivityPage:
    until = time.time() if query.until is None else query.until
    rows = await read(path, _PAGE, since=query.since, until=until, after=query.after)
    return metering.ActivityPage(
        spans=[metering.ActivitySpan(*row[1:]) for row in rows],
        next=rows[-1][0] if len(rows) == _PAGE_ROWS else None,
    )


async def itemized_since(path: Path) -> float | None:
    """An earlier fleetspec made no such records, and copies of its files stay without them."""
    if not await _has_table(path, "amounts"):
        return None
    return float((await read(path, "SELECT began FROM itemized"))[0][0])


def with_amount(line: _Itemized, kind: str, model: str, amount: int) -> _Itemized:
    if not model:
        return replace(line, **{kind: amount})
    tokens = replace(line.tokens.get(model, metering.Tokens()), **{kind: amount})
    return replace(line, tokens=line.tokens | {model: tokens})


def _with_amounts(
    agents: Sequence[metering.AgentUse], amounts: list[Any]
) -> tuple[metering.AgentUse, ...]:
    uses, places = list(agents), {(use.tenant, use.agent): n for n, use in enumerate(agents)}
    for tenant, agent, *amount in amounts:
        if (place := places.get((tenant, agent))) is not None:
            uses[place] = with_amount(uses[place], *amount)
    return tuple(uses)


def _records(kind: type[_Record], rows: list[Any]) -> tuple[_Record, ...]:
    return tuple(kind(**dict(zip(kind.__struct_fields__, row, strict=False))) for row in rows)


async def copied(path: Path) -> float:
    return float((await read(path, "SELECT at FROM copied"))[0][0])


async def recovered(path: Path) -> float | None:
    """Return when a lost host's records were taken from the bucket, or None for other copies."""
    if not await _has_table(path, "lost"):
        return None
    return float((await read(path, "SELECT recovered FROM lost"))[0][0])


async def _has_table(path: Path, name: str) -> bool:
    return bool(await read(path, "SELECT 1 FROM sqlite_master WHERE name = :name", name=name))


async def read(path: Path, query: str, **values: object) -> list[Any]:
    """Run a query in a thread, since a month of records would block the event loop."""

    def fetch() -> list[Any]:
        # This mode creates no file where there is none.
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as reader:
            return reader.execute(query, values).fetchall()

    try:
        return await asyncio.to_thread(fetch)
    except sqlite3.Error as error:
        message = f"{path}: {error}; if it is damaged, move {path.name}* away"
        raise OperationError("failed", f"{message} and restart the scheduler") from None


def ago(days: int) -> float:
    return time.time() - days * 86400
