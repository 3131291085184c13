"""Instances, the index of checkpoints, and the audit trail."""

import asyncio
import contextlib
import itertools
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.api import RECEIPT_SECONDS
from fleetspec.contract.control import AuditEvent, AuditQuery, Search
from fleetspec.scheduler.state.counts import InstanceCounts
from fleetspec.scheduler.state.due_times import DueTimes
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow, ReceiptRow
from fleetspec.scheduler.state.sqlite import Sqlite, Statement, in_pages
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

_MIGRATIONS = (
    """
    CREATE TABLE instances (
        id TEXT PRIMARY KEY, tenant TEXT NOT NULL, agent TEXT NOT NULL, key TEXT NOT NULL,
        uid INTEGER NOT NULL UNIQUE, row BLOB NOT NULL, UNIQUE (tenant, agent, key));
    CREATE TABLE checkpoints (
        id TEXT PRIMARY KEY, instance TEXT NOT NULL, created REAL NOT NULL, row BLOB NOT NULL);
    CREATE INDEX checkpoints_by_instance ON checkpoints (instance, created);
    CREATE TABLE audit (
        at REAL NOT NULL, tenant TEXT NOT NULL, instance TEXT NOT NULL, actor TEXT NOT NULL,
        action TEXT NOT NULL, outcome TEXT NOT NULL, row BLOB NOT NULL);
    CREATE INDEX audit_by_time ON audit (at);
    CREATE INDEX audit_by_tenant ON audit (tenant, at);
    """,
)

_EVENT_ID = "json_extract(CAST(row AS TEXT), '$.instance_id')"
_SHARED_FILES = "json_extract(CAST(row AS TEXT), '$.template', '$.prompts')"
_LACKS_DIGESTS = "json_extract(CAST(row AS TEXT), '$.secret_digests') IS NULL"
_LAST_USED = """coalesce(
    nullif(json_extract(CAST(row AS TEXT), '$.used'), 0), json_extract(CAST(row AS TEXT), '$.since')
)"""
# These raise no version, because a scheduler that a rollback brings back works with them in place.
# `forgotten` lists the instances that are gone, until their audit rows have been rewritten.
_ADDITIONS = f"""
    CREATE INDEX IF NOT EXISTS audit_by_instance_id ON audit ({_EVENT_ID});
    CREATE INDEX IF NOT EXISTS audit_by_instance ON audit (instance, at);
    CREATE INDEX IF NOT EXISTS checkpoints_by_shared_files ON checkpoints ({_SHARED_FILES});
    CREATE INDEX IF NOT EXISTS instances_by_use ON instances (tenant, agent, {_LAST_USED});
    CREATE INDEX IF NOT EXISTS instances_without_digests ON instances (id) WHERE {_LACKS_DIGESTS};
    CREATE TABLE IF NOT EXISTS forgotten (id TEXT PRIMARY KEY);
    CREATE TRIGGER IF NOT EXISTS note_forgotten AFTER DELETE ON instances
        BEGIN INSERT OR IGNORE INTO forgotten VALUES (old.id); END;
    CREATE TABLE IF NOT EXISTS receipts (
        key TEXT PRIMARY KEY, instance TEXT NOT NULL, at REAL NOT NULL, row BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS receipts_by_instance ON receipts (instance);
    CREATE TRIGGER IF NOT EXISTS forget_receipts AFTER DELETE ON instances
        BEGIN DELETE FROM receipts WHERE instance = old.id; END;
"""
_IS_STORED = "EXISTS (SELECT 1 FROM instances WHERE id = ?)"
_AMONG_TENANTS = "(:tenants = '[]' OR +tenant IN (SELECT value FROM json_each(:tenants)))"
# Each `instr` on a row rules most rows out before their JSON is parsed.
_SEARCH = f"""
    SELECT row FROM instances
    WHERE (tenant, agent, key) > (:tenant, :agent, :key) AND {_AMONG_TENANTS}
    AND (instr(lower(tenant || '/' || agent || '/' || key), lower(:text)) OR :id AND id = :text
        OR :label AND instr(row, CAST(:label_name AS BLOB)) AND EXISTS (
            SELECT 1 FROM json_each(CAST(row AS TEXT), '$.labels') AS label
            WHERE label.key || '=' || label.value = :text))
    AND (:state IS NULL OR instr(row, CAST('"state":"' || :state AS BLOB))
        AND json_extract(CAST(row AS TEXT), '$.state') = :state)
    AND NOT json_extract(CAST(row AS TEXT), '$.scratch')
    ORDER BY tenant, agent, key LIMIT :limit
"""

_PAGE = 200

_encode = msgspec.json.encode
_instance = msgspec.json.Decoder(InstanceRow).decode
_event = msgspec.json.Decoder(AuditEvent).decode
_checkpoint = msgspec.json.Decoder(CheckpointRow).decode


class Watcher(Protocol):
    def add(self, instance_id: str) -> None:
        """Note that the instance's row, its checkpoints or its files have changed."""


class Database(Sqlite):
    def __init__(self, path: Path) -> None:
        if_damaged = "and the scheduler rebuilds it from the instances' files"
        super().__init__(path, _MIGRATIONS, if_damaged)
        # By agent. Those under None watch every instance.
        self.watchers = defaultdict[tuple[str, str] | None, WeakSet[Watcher]](WeakSet)
        self.event_recorded = asyncio.Event()  # It is set, and replaced, for each audit event.

    def _load(self) -> None:
        self._writer.executescript(_ADDITIONS)
        highest = self._reader.execute("SELECT max(uid) FROM instances").fetchone()[0]
        self._last_uid: int = highest or layout.INGRESS_UID
        self.due_times = DueTimes()
        self.counts = InstanceCounts(self.due_times)
        for (row,) in self._reader.execute("SELECT row FROM instances"):
            self.counts.change(None, _instance(row))

    def new_uid(self) -> int:
        self._last_uid += 1
        return self._last_uid

    def instance(self, instance_id: str) -> InstanceRow | None:
        return next(self._instances("WHERE id = ?", instance_id), None)

    def named(self, tenant: str, agent: str, key: str) -> InstanceRow | None:
        where = "WHERE tenant = ? AND agent = ? AND key = ?"
        return next(self._instances(where, tenant, agent, key), None)

    def instances_of(self, tenant: str, agent: str, first_key: str = "") -> Iterator[InstanceRow]:
        return itertools.chain.from_iterable(self.pages_of(tenant, agent, first_key))

    def pages_of(self, tenant: str, agent: str, first_key: str = "") -> Iterator[list[InstanceRow]]:
        return self._pages("tenant = ?1 AND agent = ?2 AND key {} ?3", tenant, agent, first_key)

    def instances(self) -> Iterator[InstanceRow]:
        """Yield every row, in the order of tenant, agent and key."""
        pages = self._pages("(tenant, agent, key) {} (?1, ?2, ?3)", "", "", "")
        return itertools.chain.from_iterable(pages)

    async def search(self, wanted: Search) -> list[InstanceRow]:
        """This may pass over every row, so it runs in a thread."""
        label, is_label, _ = wanted.text.partition("=")
        values = dict(zip(("tenant", "agent", "key"), wanted.after, strict=True)) | {
            "tenants": _encode(wanted.tenants).decode(),
            "text": wanted.text,
            "id": layout.could_be_instance_id(wanted.text),
            "label": bool(is_label),
            "label_name": f'"{label}":',
            "state": wanted.state,
            "limit": wanted.limit,
        }

        def read() -> list[InstanceRow]:
            with contextlib.closing(sqlite3.connect(self.path)) as reader:
                return [_instance(row) for (row,) in reader.execute(_SEARCH, values)]

        return await asyncio.to_thread(read)

    def keys(self, ids: Collection[str], tenants: Collection[str]) -> dict[str, str]:
        """Return the keys of those instances that are here. No tenants means any."""
        among = "id IN (SELECT value FROM json_each(:ids))"
        query = f"SELECT id, key FROM instances WHERE {among} AND {_AMONG_TENANTS}"
        values = {"ids": _encode(ids).decode(), "tenants": _encode(tenants).decode()}
        return dict(self._reader.execute(query, values))

    def first_ancestor(self, row: InstanceRow) -> InstanceRow:
        """Return the instance that is no fork, and from which this one descends."""
        while row.forked_from and (parent := self.instance(row.forked_from)):
            row = parent
        return row

    def shared_files(self) -> set[str]:
        """Return the names of the templates and artifacts that instances and checkpoints need."""
        names = set(+self.counts.shared_files)
        for row in filter(None, map(self.instance, self.counts.may_run)):  # for scratch ones
            names.update(row.shared_files)
        # Each query jumps to the index's next distinct value.
        query, last = f"SELECT min({_SHARED_FILES}) FROM checkpoints WHERE {_SHARED_FILES} > ?", ""
        while last := self._reader.execute(query, (last,)).fetchall()[0][0]:
            template, prompts = msgspec.json.decode(last)
            names.update(filter(None, (template, *(prompts or ()))))
        return names

    def lacking(self, ids: Iterable[str]) -> Iterator[str]:
        """Yield those of the ids that no row has."""
        query = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT id FROM instances)"
        remaining = iter(ids)
        while page := list(itertools.islice(remaining, _PAGE)):
            yield from self._column(query, _encode(page).decode())

    def ids_after(self, last: str, limit: int) -> list[str]:
        return self._column(
            "SELECT id FROM instances WHERE id > ? ORDER BY id LIMIT ?", last, limit
        )

    def unused_since(self, tenant: str, agent: str, moment: float) -> list[str]:
        """Return the ids of an agent's instances that are no copies, and were last used earlier."""
        is_copy = "json_extract(CAST(row AS TEXT), '$.forked_from') IS NOT NULL"
        is_copy += " OR json_extract(CAST(row AS TEXT), '$.scratch')"
        where = f"tenant = ? AND agent = ? AND {_LAST_USED} < ? AND NOT ({is_copy})"
        return self._column(f"SELECT id FROM instances WHERE {where}", tenant, agent, moment)

    def without_digests(self) -> list[str]:
        """Return the ids of the instances whose `secret_digests` are not recorded."""
        where = f"{_LACKS_DIGESTS} AND NOT json_extract(CAST(row AS TEXT), '$.scratch')"
        return self._column(f"SELECT id FROM instances WHERE {where}")

    def levels(self) -> Iterator[tuple[str, str, str, int]]:
        """Yield each instance's id, tenant, agent and stored bytes, in the order of ids."""
        stored = "json_extract(CAST(row AS TEXT), '$.stored_bytes')"
        where = "id > ? AND NOT json_extract(CAST(row AS TEXT), '$.scratch') ORDER BY id"
        query = f"SELECT id, tenant, agent, {stored} FROM instances WHERE {where}"
        return in_pages(self._reader, query)

    def forks_of(self, row: InstanceRow) -> list[InstanceRow]:
        where = "WHERE tenant = ? AND agent = ? AND key >= 'fork-' AND key < 'fork.'"
        forks = self._instances(where, row.tenant, row.agent)
        return [fork for fork in forks if fork.forked_from == row.id and not fork.scratch]

    def checkpoints(self, instance_id: str) -> list[CheckpointRow]:
        """Return the instance's checkpoints, oldest first."""
        query = "SELECT row FROM checkpoints WHERE instance = ? ORDER BY created"
        return [_checkpoint(row) for (row,) in self._reader.execute(query, (instance_id,))]

    def events(self, query: AuditQuery) -> list[AuditEvent]:
        """Return the newest events that match, oldest first.

        An agent's name matches all its instances. An instance's id may stand in place of its key.
        """
        parts = (query.instance or "").split("/", 2)  # a key may itself hold a slash
        within = f" OR {_EVENT_ID} IN (:instance_id, :key)"
        if len(parts) < 3:
            # A plus rules out an index. Among many users' events, a scan by time ends sooner.
            name = "+instance" if self.counts.of_agent[parts[0], parts[-1]] > _PAGE else "instance"
            within = f" OR {name} > :instance || '/' AND {name} < :instance || '0'"
        conditions = {
            f"{'+' if query.instance else ''}tenant = :tenant": query.tenant,
            f"(instance = :instance{within})": query.instance,
            "actor = :actor": query.actor,
            "action = :action": query.action,
            "outcome = :outcome": query.outcome,
            "json_extract(CAST(row AS TEXT), '$.tier') = :tier": query.tier,
            "at >= :since": query.since,
            "at <= :until": query.until,
        }
        where = " AND ".join(sql for sql, value in conditions.items() if value is not None) or "1"
        rows = self._reader.execute(
            f"SELECT row FROM audit WHERE {where} ORDER BY at DESC LIMIT :limit",
            msgspec.structs.asdict(query) | {"key": parts[-1] or None},
        ).fetchall()
        return [_event(row) for (row,) in reversed(rows)]

    def last_event(self) -> int:
        return self._reader.execute("SELECT max(rowid) FROM audit").fetchall()[0][0] or 0

    def events_after(self, number: int, tenant: str) -> tuple[dict[int, AuditEvent], int]:
        """Return the tenant's among the next page of events, by number, and that page's end."""
        end = min(number + 10 * _PAGE, self.last_event())
        where = "rowid > ? AND rowid <= ? AND +tenant = ? ORDER BY rowid"
        return self._numbered_events(where, number, end, tenant), end

    def receipt(self, key: str) -> ReceiptRow | None:
        found = self._reader.execute("SELECT row FROM receipts WHERE key = ?", (key,)).fetchall()
        return msgspec.json.decode(found[0][0], type=ReceiptRow) if found else None

    async def save_receipt(self, key: str, instance_id: str, row: ReceiptRow) -> None:
        """A reply may hold a user's key, so none is saved for an instance that is gone."""
        sql = f"INSERT OR REPLACE INTO receipts SELECT ?, ?, ?, ? WHERE ? = '' OR {_IS_STORED}"
        values = (key, instance_id, time.time(), _encode(row), instance_id, instance_id)
        await self._commit([(sql, values)])

    async def forget_receipt(self, key: str) -> None:
        await self._commit([("DELETE FROM receipts WHERE key = ?", (key,))])

    async def forget_old_receipts(self) -> None:
        await self._commit(
            [("DELETE FROM receipts WHERE at < ?", (time.time() - RECEIPT_SECONDS,))]
        )

    async def save(self, *rows: InstanceRow | CheckpointRow) -> None:
        """Write the rows in one transaction, which is on the disk when this returns."""
        # A rebuilt row brings its own uid.
        uids = (row.uid for row in rows if isinstance(row, InstanceRow))
        self._last_uid = max([self._last_uid, *uids])
        instances = {row.id: row for row in rows if isinstance(row, InstanceRow)}
        await self._change(instances, [_saving(row) for row in rows])
        owners = (row.id if isinstance(row, InstanceRow) else row.instance_id for row in rows)
        for instance_id in dict.fromkeys(owners):
            self.notify(instance_id)

    def notify(self, instance_id: str) -> None:
        """Make an instance due for every recurring job."""
        query = "SELECT tenant, agent FROM instances WHERE id = ?"
        for agent in (None, *self._reader.execute(query, (instance_id,)).fetchall()):
            for watcher in self.watchers[agent]:
                watcher.add(instance_id)

    async def forget_checkpoints(self, instance_id: str, ids: set[str]) -> None:
        await self._commit([("DELETE FROM checkpoints WHERE id = ?", (one,)) for one in ids])
        self.notify(instance_id)

    async def forget_instance(self, instance_id: str) -> None:
        both = ("DELETE FROM checkpoints WHERE instance = ?", "DELETE FROM instances WHERE id = ?")
        await self._change({instance_id: None}, [(sql, (instance_id,)) for sql in both])

    async def forget_events(self, before: float) -> None:
        await self._commit([("DELETE FROM audit WHERE at < ?", (before,))])

    def events_without_id(self) -> dict[int, AuditEvent]:
        """Return a page of the events that an earlier release wrote, by their row numbers."""
        return self._numbered_events(f"{_EVENT_ID} IS NULL LIMIT {_PAGE}")

    async def identify_events(self, events: Mapping[int, AuditEvent]) -> None:
        """Replace those events, and note which of their instances are gone."""
        noting = f"INSERT OR IGNORE INTO forgotten SELECT ? WHERE NOT {_IS_STORED}"
        ids = {event.instance_id for event in events.values() if event.instance_id}
        notes: list[Statement] = [(noting, (one, one)) for one in ids]
        await self._commit([*_replacing(events), *notes], "NORMAL")

    def next_forgotten(self) -> str | None:
        found = self._reader.execute("SELECT id FROM forgotten LIMIT 1").fetchall()
        return found[0][0] if found else None

    async def rewrite_events_of(
        self, instance_id: str, rewrite: Callable[[AuditEvent], AuditEvent]
    ) -> None:
        """Rewrite the events of a forgotten instance, and then take it off the list."""
        where, last = f"{_EVENT_ID} = ? AND rowid > ? ORDER BY rowid LIMIT {_PAGE}", 0
        while events := self._numbered_events(where, instance_id, last):
            await self._commit(_replacing({n: rewrite(e) for n, e in events.items()}), "NORMAL")
            last = max(events)
        await self._commit([("DELETE FROM forgotten WHERE id = ?", (instance_id,))], "NORMAL")

    async def record(self, event: AuditEvent, if_gone: AuditEvent | None = None) -> None:
        """Write an event. It survives a crash at once, and a power cut after the next commit.

        `if_gone` is written instead if the instance has no row by then.
        """
        sql = "INSERT INTO audit SELECT ?, ?, ?, ?, ?, ?, ? WHERE "
        statements: list[Statement] = []
        for e, condition in ((event, _IS_STORED), (if_gone or event, f"NOT {_IS_STORED}")):
            columns = (e.at, e.tenant, e.instance, e.actor, e.action, e.outcome, _encode(e))
            statements.append((sql + condition, (*columns, e.instance_id)))
        try:
            await self._commit(statements, "NORMAL")
        except OperationError as error:
            log.error("an audit event is only in this journal: %s", error)
        self.event_recorded.set()
        self.event_recorded = asyncio.Event()

    async def _change(
        self, rows: Mapping[str, InstanceRow | None], statements: list[Statement]
    ) -> None:
        """Commit statements that leave these instances with these rows, and count the change."""

        def commit() -> dict[str, bytes]:
            query = "SELECT id, row FROM instances WHERE id IN (SELECT value FROM json_each(?))"
            before = dict(self._writer.execute(query, (_encode(list(rows)).decode(),)))
            self._transact(statements)
            return before

        before = await self._write(commit)
        for each, row in rows.items():
            self.counts.change(_instance(before[each]) if each in before else None, row)

    def _column(self, query: str, *values: object) -> list[str]:
        return [value for (value,) in self._reader.execute(query, values)]

    def _numbered_events(self, where: str, *values: object) -> dict[int, AuditEvent]:
        rows = self._reader.execute(f"SELECT rowid, row FROM audit WHERE {where}", values)
        return {number: _event(row) for number, row in rows.fetchall()}

    def _pages(self, condition: str, *first: str) -> Iterator[list[InstanceRow]]:
        """Read a page at a time, so that the caller may wait between rows."""
        where = f"WHERE {condition} ORDER BY tenant, agent, key LIMIT {_PAGE}"
        page = list(self._instances(where.format(">="), *first))
        while page:
            yield page
            last = page[-1]
            page = list(self._instances(where.format(">"), last.tenant, last.agent, last.key))

    def _instances(self, where: str, *values: str) -> Iterator[InstanceRow]:
        rows = self._reader.execute(f"SELECT row FROM instances {where}", values).fetchall()
        return (_instance(row) for (row,) in rows)


def _replacing(events: Mapping[int, AuditEvent]) -> list[Statement]:
    sql = "UPDATE audit SET instance = ?, row = ? WHERE rowid = ?"
    return [(sql, (event.instance, _encode(event), number)) for number, event in events.items()]


def _saving(row: InstanceRow | CheckpointRow) -> Statement:
    if isinstance(row, CheckpointRow):
        values = (row.info.id, row.instance_id, row.info.created, _encode(row))
        return "INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", values
    return (
        "INSERT INTO instances VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
        "DO UPDATE SET agent = excluded.agent, key = excluded.key, row = excluded.row",
        (row.id, row.tenant, row.agent, row.key, row.uid, _encode(row)),
    )
