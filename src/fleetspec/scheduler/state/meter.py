"""Gathers the spans of time that cost something in memory, and writes them in batches."""

import asyncio
import contextlib
import functools
import logging
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from fleetspec.contract import metering
from fleetspec.scheduler.state import meter_copies
from fleetspec.scheduler.state.sqlite import Sqlite, Statement
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

# Bytes that stay until they are measured again: an agent's files (`kept`), its sleep snapshots'
# part of those, the host's templates and artifacts (`shared`), and the fleet's bucket.
LevelKind = Literal["kept", "snapshots", "shared", "bucket"]
# The others are of one instance. `busy` is CPU work or a hold.
Kind = (
    Literal["awake", "wake", "sleep", "checkpoint", "working", "busy", "waiting"]
    | metering.ScratchKind
    | LevelKind
)

_MIGRATIONS = (
    """
    CREATE TABLE spans (
        kind TEXT NOT NULL, tenant TEXT NOT NULL, agent TEXT NOT NULL, instance TEXT NOT NULL,
        vcpus INTEGER NOT NULL, memory INTEGER NOT NULL, instances INTEGER NOT NULL,
        stored INTEGER NOT NULL, began REAL NOT NULL, ended REAL NOT NULL,
        UNIQUE (began, kind, tenant, agent, instance));
    CREATE INDEX spans_by_end ON spans (kind, ended);
    CREATE TABLE meter (began REAL NOT NULL);
    INSERT INTO meter VALUES ((julianday('now') - 2440587.5) * 86400);
    """,
)
_SAVE = (
    "INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
    "ON CONFLICT (began, kind, tenant, agent, instance) DO UPDATE SET ended = excluded.ended"
)
_COSTS = "kind IN ('kept', 'snapshots', 'awake', 'wake', 'sleep', 'checkpoint')"
_OVERHEADS = "kind IN ('shared', 'bucket', 'drill', 'review')"
_LEVELS = "kind IN ('kept', 'snapshots', 'shared', 'bucket')"
_ACTIVITY = "kind IN ('working', 'busy', 'waiting')"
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
          FROM spans WHERE {_COSTS} AND {_WITHIN})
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
    FROM spans WHERE rowid > :after AND +{_ACTIVITY} AND {_WITHIN.replace("began", "+began")}
    ORDER BY rowid LIMIT {_PAGE_ROWS}
"""

_NO_END = 1e18  # storage is kept while the scheduler is down, and costs no write meanwhile
# A shorter gap between requests is not recorded, nor such a wait, as between streamed tokens.
_BLINK_SECONDS = 0.5
_MOST_UNWRITTEN = 100_000

_Record = TypeVar("_Record", bound=msgspec.Struct)


class Subject(NamedTuple):
    tenant: str
    agent: str
    instance: str
    vcpus: int
    memory: int
    instances: int = 0
    stored: int = 0


@dataclass(eq=False, slots=True)
class _Span:
    kind: Kind
    subject: Subject
    began: float
    ended: float = _NO_END


class Meter(Sqlite):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _MIGRATIONS, "and the records of cost begin again")
        self._copies = path.with_name("meters")

    @classmethod
    def open(cls, path: Path) -> "Meter":
        """Damaged accounts must not keep agents from running."""
        try:
            return cls(path)
        except OperationError as error:
            if error.code != "damaged":
                raise
            log.error("%s is damaged, and is set aside as %s.damaged", path, path.name)
        for part in path.parent.glob(f"{path.name}-*"):
            part.rename(part.with_name(part.name.replace("-", ".damaged-")))
        path.rename(f"{path}.damaged")
        return cls(path)

    def _load(self) -> None:
        rows = self._reader.execute(f"SELECT * FROM spans WHERE {_LEVELS} AND ended = ?", [_NO_END])
        self._kept = {row[:3]: _Span(row[0], Subject(*row[1:8]), row[8]) for row in rows}
        self._open: dict[tuple[str, Kind], _Span] = {}
        self._last_request: dict[str, _Span] = {}
        self._unwritten: set[_Span] = set()
        (self.began,) = self._reader.execute("SELECT began FROM meter").fetchone()
        query = "SELECT max(ended) FROM spans WHERE kind = 'awake'"
        # Until when an earlier scheduler had counted the VMs that it left running.
        self.counted_until: float = self._reader.execute(query).fetchone()[0] or self.began

    @property
    def kept_agents(self) -> set[tuple[str, str]]:
        return {key[1:] for key in self._kept if key[0] in ("kept", "snapshots")}

    @property
    def open_instances(self) -> set[str]:
        return {instance for instance, _ in self._open}

    def keep(self, level: Subject, since: float, kind: LevelKind = "kept") -> None:
        """Record the stored bytes from now on, and for `kept` the number of instances."""
        key = (kind, level.tenant, level.agent)
        earlier = self._kept.get(key)
        if earlier and earlier.subject == level:
            return
        if earlier:
            since = max(since, earlier.began + 0.001)
            self._close(self._kept.pop(key), since)
        if level.instances or level.stored:
            span = self._kept[key] = _Span(kind, level, since)
            self._unwritten.add(span)

    def begin(self, kind: Kind, subject: Subject, since: float) -> None:
        """Open a span, unless one of that kind is open."""
        if (subject.instance, kind) in self._open:
            return
        span = self._last_request.pop(subject.instance, None) if kind == "working" else None
        if span is None or since - span.ended > _BLINK_SECONDS:
            span = _Span(kind, subject, since)
        self._open[subject.instance, kind] = span

    def end(self, kind: Kind, instance: str, at: float) -> None:
        span = self._open.pop((instance, kind), None)
        if span is None:
            return
        if kind == "working":
            self._last_request[instance] = span
        is_blink = span.ended == _NO_END and at - span.began < _BLINK_SECONDS
        if not (kind == "waiting" and is_blink):
            self._close(span, at)

    def add(self, kind: Kind, subject: Subject, began: float, ended: float) -> None:
        self._close(_Span(kind, subject, began), ended)

    async def write(self) -> None:
        now = time.time()
        for span in self._open.values():
            self._close(span, now)
        spans, self._unwritten, self._last_request = self._unwritten, set(), {}
        statements: list[Statement] = [
            (_SAVE, (span.kind, *span.subject, span.began, span.ended)) for span in spans
        ]
        try:
            if statements:
                await self._commit(statements, "NORMAL")
        except OperationError as error:
            log.warning("the records of cost were not written: %s", error)
            drop = len(spans) > _MOST_UNWRITTEN
            self._unwritten |= {span for span in spans if not drop or not span.subject.instance}

    async def forget_old(self) -> None:
        ages = dict.fromkeys((_COSTS, _OVERHEADS), metering.KEPT_DAYS)
        ages[_ACTIVITY] = metering.ACTIVITY_DAYS
        await self._commit(
            [(f"DELETE FROM spans WHERE {k} AND ended < ?", (_ago(ages[k]),)) for k in ages]
        )
        for path in map(self.path_of_copy, self.copies()):
            if await _copied(path) < _ago(metering.KEPT_DAYS):
                path.unlink()

    async def use(self, period: metering.Period) -> metering.HostUse:
        return await _use(self.path, period, self.began, time.time())

    async def use_of_instance(self, instance_id: str, since: float) -> tuple[float, int]:
        """Return the seconds that it was awake, and the number of its wakes."""
        return tuple((await _read(self.path, _OF_INSTANCE, instance=instance_id, since=since))[0])

    async def activity(self, query: metering.ActivityQuery) -> metering.ActivityPage:
        path = self.path_of_copy(query.copy) if query.copy else self.path
        until = time.time() if query.until is None else query.until
        rows = await _read(path, _PAGE, since=query.since, until=until, after=query.after)
        return metering.ActivityPage(
            spans=[metering.ActivitySpan(*row[1:]) for row in rows],
            next=rows[-1][0] if len(rows) == _PAGE_ROWS else None,
        )

    def copies(self) -> list[str]:
        return sorted(path.stem for path in self._copies.glob("*.db"))

    def path_of_copy(self, name: str) -> Path:
        return meter_copies.path_of(self._copies, name)

    async def keep_copy(self, name: str, received: Path) -> None:
        """Take over this file, unless a later copy of the same records is here."""
        path, made = self.path_of_copy(name), await _copied(received)
        with contextlib.suppress(OperationError):  # There is none yet, or a damaged one.
            if await _copied(path) >= made:
                return
        self._copies.mkdir(exist_ok=True)
        received.rename(path)
        for written in (path, self._copies, self._copies.parent):
            await asyncio.to_thread(files.sync, written)

    async def use_in_copy(self, name: str, period: metering.Period) -> metering.HostUse:
        path = self.path_of_copy(name)
        ((began,),), copied = await _read(path, "SELECT began FROM meter"), await _copied(path)
        query = "SELECT action, count(*) FROM moves WHERE at >= :since GROUP BY 1"
        moves = dict(await _read(path, query, since=period.since))
        return msgspec.structs.replace(
            await _use(path, period, began, copied),
            meter=name,
            copied=copied,
            arrivals=moves.get("arrive", 0),
            departures=moves.get("depart", 0),
        )

    def _close(self, span: _Span, at: float) -> None:
        span.ended = max(span.began, at)  # the clock may have been set back
        self._unwritten.add(span)


async def _use(path: Path, period: metering.Period, began: float, ended: float) -> metering.HostUse:
    """Return the totals of a file whose records run from `began` to `ended`."""
    until = min(ended, _NO_END if period.until is None else period.until)
    since = min(until, max(period.since, began, _ago(metering.KEPT_DAYS)))
    read = functools.partial(_read, path, since=since, until=until)
    ((spans,),) = await read(f"SELECT count(*) FROM spans WHERE {_ACTIVITY} AND {_WITHIN}")
    ((measured,),) = await read("SELECT min(began) FROM spans WHERE kind = 'shared'")
    shared = await read(_STORED, kind="shared")
    return metering.HostUse(
        since=since,
        until=until,
        agents=_records(metering.AgentUse, await read(_TOTALS)),
        activity_spans=spans,
        activity_is_whole=since >= _ago(metering.ACTIVITY_DAYS),
        scratch=_records(metering.ScratchUse, await read(_SCRATCH)),
        shared_byte_seconds=sum((end - start) * stored for start, end, stored in shared),
        bucket=tuple(metering.Level(*row) for row in await read(_STORED, kind="bucket")),
        measured_since=measured,
    )


def _records(kind: type[_Record], rows: list[Any]) -> tuple[_Record, ...]:
    return tuple(kind(**dict(zip(kind.__struct_fields__, row, strict=True))) for row in rows)


async def _copied(path: Path) -> float:
    return float((await _read(path, "SELECT at FROM copied"))[0][0])


async def _read(path: Path, query: str, **values: object) -> list[Any]:
    """Run a query in a thread, since a month of records would block the event loop."""

    def read() -> list[Any]:
        # This mode creates no file where there is none.
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as reader:
            return reader.execute(query, values).fetchall()

    try:
        return await asyncio.to_thread(read)
    except sqlite3.Error as error:
        message = f"{path}: {error}; if it is damaged, move {path.name}* away"
        raise OperationError("failed", f"{message} and restart the scheduler") from None


def _ago(days: int) -> float:
    return time.time() - days * 86400
