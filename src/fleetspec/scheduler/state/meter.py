"""Spans of time that cost something, gathered in memory and written in batches."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fleetspec.contract import metering
from fleetspec.scheduler.state.sqlite import Sqlite, Statement
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

# `kept` is of a whole agent, and the others of one instance. `busy` is CPU work or a hold.
Kind = Literal["kept", "awake", "wake", "sleep", "checkpoint", "working", "busy", "waiting"]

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
_COSTS = "kind IN ('kept', 'awake', 'wake', 'sleep', 'checkpoint')"
_ACTIVITY = "kind IN ('working', 'busy', 'waiting')"
_WITHIN = "ended > :since AND began < :until"
_TOTALS = f"""
    SELECT tenant, agent, vcpus, memory,
        total(seconds * instances), total(seconds * (kind = 'awake')),
        sum(kind = 'wake' AND began >= :since), sum(kind = 'sleep' AND began >= :since),
        total(seconds * (kind = 'wake')), total(seconds * (kind = 'sleep')),
        total(seconds * (kind = 'checkpoint')), total(seconds * stored)
    FROM (SELECT *, min(ended, :until) - max(began, :since) AS seconds
          FROM spans WHERE {_COSTS} AND {_WITHIN})
    GROUP BY 1, 2, 3, 4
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

    @classmethod
    def open(cls, path: Path) -> "Meter":
        """Damaged accounts must not keep agents from running."""
        try:
            return cls(path)
        except Refused as error:
            if error.code != "damaged":
                raise
            log.error("%s is damaged, and is set aside as %s.damaged", path, path.name)
        for part in path.parent.glob(f"{path.name}-*"):
            part.rename(part.with_name(part.name.replace("-", ".damaged-")))
        path.rename(f"{path}.damaged")
        return cls(path)

    def _take_stock(self) -> None:
        rows = self._reader.execute(
            "SELECT * FROM spans WHERE kind = 'kept' AND ended = ?", [_NO_END]
        )
        self._kept = {row[1:3]: _Span("kept", Subject(*row[1:8]), row[8]) for row in rows}
        self._open: dict[tuple[str, Kind], _Span] = {}
        self._last_request: dict[str, _Span] = {}
        self._unwritten: set[_Span] = set()
        (self._began,) = self._reader.execute("SELECT began FROM meter").fetchone()
        query = "SELECT max(ended) FROM spans WHERE kind = 'awake'"
        # Until when an earlier scheduler had counted the VMs that it left running.
        self.counted_until: float = self._reader.execute(query).fetchone()[0] or self._began

    @property
    def kept_agents(self) -> set[tuple[str, str]]:
        return set(self._kept)

    @property
    def open_instances(self) -> set[str]:
        return {instance for instance, _ in self._open}

    def keep(self, level: Subject, since: float) -> None:
        """How many instances an agent has from now on, and what they store."""
        earlier = self._kept.get(level[:2])
        if earlier and earlier.subject == level:
            return
        if earlier:
            since = max(since, earlier.began + 0.001)
            self._close(self._kept.pop(level[:2]), since)
        if level.instances:
            span = self._kept[level[:2]] = _Span("kept", level, since)
            self._unwritten.add(span)

    def begin(self, kind: Kind, subject: Subject, since: float) -> None:
        """Nothing happens if such a span is open."""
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
        except Refused as error:
            log.warning("the records of cost were not written: %s", error)
            drop = len(spans) > _MOST_UNWRITTEN
            self._unwritten |= {span for span in spans if not drop or span.kind == "kept"}

    async def forget_old(self) -> None:
        ages = ((_COSTS, metering.KEPT_DAYS), (_ACTIVITY, metering.ACTIVITY_DAYS))
        await self._commit(
            [(f"DELETE FROM spans WHERE {k} AND ended < ?", (_ago(days),)) for k, days in ages]
        )

    async def use(self, period: metering.Period) -> metering.HostUse:
        until = min(time.time(), _NO_END if period.until is None else period.until)
        since = min(until, max(period.since, self._began, _ago(metering.KEPT_DAYS)))
        count = f"SELECT count(*) FROM spans WHERE {_ACTIVITY} AND {_WITHIN}"
        fields = metering.AgentUse.__struct_fields__
        rows = await self._read(_TOTALS, since=since, until=until)
        return metering.HostUse(
            since=since,
            until=until,
            agents=tuple(metering.AgentUse(**dict(zip(fields, row, strict=True))) for row in rows),
            activity_spans=(await self._read(count, since=since, until=until))[0][0],
            activity_is_whole=since >= _ago(metering.ACTIVITY_DAYS),
        )

    async def activity(self, query: metering.ActivityQuery) -> metering.ActivityPage:
        until = time.time() if query.until is None else query.until
        rows = await self._read(_PAGE, since=query.since, until=until, after=query.after)
        return metering.ActivityPage(
            spans=[metering.ActivitySpan(*row[1:]) for row in rows],
            next=rows[-1][0] if len(rows) == _PAGE_ROWS else None,
        )

    def _close(self, span: _Span, at: float) -> None:
        span.ended = max(span.began, at)  # the clock may have been set back
        self._unwritten.add(span)

    async def _read(self, query: str, **values: float) -> list[Any]:
        """A month of records takes too long for the scheduler's own thread."""

        def read() -> list[Any]:
            with contextlib.closing(sqlite3.connect(self._path)) as reader:
                return reader.execute(query, values).fetchall()

        try:
            return await asyncio.to_thread(read)
        except sqlite3.Error as error:
            message = f"{self._path}: {error}; if it is damaged, move {self._path.name}* away"
            raise Refused("failed", f"{message} and restart the scheduler") from None


def _ago(days: int) -> float:
    return time.time() - days * 86400
