"""Gathers the spans of time that cost something in memory, and writes them in batches."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from fleetspec.contract import metering
from fleetspec.scheduler.state import itemization, meter_copies
from fleetspec.scheduler.state import meter_queries as queries
from fleetspec.scheduler.state.itemization import NO_END, Itemization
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
    ended: float = NO_END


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
        self._writer.executescript(itemization.TABLES)
        self.users = Itemization(self._reader)
        rows = self._reader.execute(
            f"SELECT * FROM spans WHERE {queries.LEVELS} AND ended = ?", [NO_END]
        )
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
        is_blink = span.ended == NO_END and at - span.began < _BLINK_SECONDS
        if not (kind == "waiting" and is_blink):
            self._close(span, at)

    def add(self, kind: Kind, subject: Subject, began: float, ended: float) -> None:
        self._close(_Span(kind, subject, began), ended)

    def catch_up(self) -> None:
        """Count the open spans until now."""
        now = time.time()
        for span in self._open.values():
            self._close(span, now)

    async def write(self) -> None:
        self.catch_up()
        spans, self._unwritten, self._last_request = self._unwritten, set(), {}
        statements: list[Statement] = [
            (_SAVE, (span.kind, *span.subject, span.began, span.ended)) for span in spans
        ]
        try:
            with self.users.writing() as itemized:
                if statements or itemized:
                    await self._commit(statements + itemized, "NORMAL")
        except OperationError as error:
            log.warning("the records of cost were not written: %s", error)
            drop = len(spans) > _MOST_UNWRITTEN
            self._unwritten |= {span for span in spans if not drop or not span.subject.instance}

    async def forget_old(self) -> None:
        ages = dict.fromkeys((queries.COSTS, queries.OVERHEADS), metering.KEPT_DAYS)
        ages[queries.ACTIVITY] = metering.ACTIVITY_DAYS
        await self._commit(
            [(f"DELETE FROM spans WHERE {k} AND ended < ?", (queries.ago(ages[k]),)) for k in ages]
        )
        await self._commit(self.users.forgetting(queries.ago(metering.KEPT_DAYS)))
        for path in map(self.path_of_copy, self.copies()):
            if await queries.copied(path) < queries.ago(metering.KEPT_DAYS):
                path.unlink()

    async def use(self, period: metering.Period) -> metering.HostUse:
        return await queries.use(self.path, period, self.began, time.time())

    async def use_of_instance(self, instance_id: str, since: float) -> tuple[float, int]:
        """Return the seconds that it was awake, and the number of its wakes."""
        return await queries.use_of_instance(self.path, instance_id, since)

    async def activity(self, query: metering.ActivityQuery) -> metering.ActivityPage:
        path = self.path_of_copy(query.copy) if query.copy else self.path
        return await queries.activity(path, query)

    def copies(self) -> list[str]:
        return sorted(path.stem for path in self._copies.glob("*.db"))

    def path_of_copy(self, name: str) -> Path:
        return meter_copies.path_of(self._copies, name)

    async def keep_copy(self, name: str, received: Path) -> None:
        """Take over this file, unless a later copy of the same records is here."""
        path, made = self.path_of_copy(name), await queries.copied(received)
        with contextlib.suppress(OperationError):  # There is none yet, or a damaged one.
            if await queries.copied(path) >= made:
                return
        self._copies.mkdir(exist_ok=True)
        received.rename(path)
        for written in (path, self._copies, self._copies.parent):
            await asyncio.to_thread(files.sync, written)

    async def use_in_copy(self, name: str, period: metering.Period) -> metering.HostUse:
        path = self.path_of_copy(name)
        ((began,),), copied = (
            await queries.read(path, "SELECT began FROM meter"),
            await queries.copied(path),
        )
        query = "SELECT action, count(*) FROM moves WHERE at >= :since GROUP BY 1"
        moves = dict(await queries.read(path, query, since=period.since))
        return msgspec.structs.replace(
            await queries.use(path, period, began, copied),
            meter=name,
            copied=copied,
            recovered=await queries.recovered(path),
            arrivals=moves.get("arrive", 0),
            departures=moves.get("depart", 0),
        )

    def _close(self, span: _Span, at: float) -> None:
        counted = span.began if span.ended == NO_END else span.ended
        span.ended = max(span.began, at)  # the clock may have been set back
        if span.kind == "awake":
            self.users.add_awake(span.subject.instance, counted, span.ended)
        self._unwritten.add(span)
