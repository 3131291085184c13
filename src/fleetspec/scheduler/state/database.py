"""Instances, the index of checkpoints, and the audit trail."""

import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fleetspec.contract.control import AuditEvent, AuditQuery
from fleetspec.scheduler.state.census import Census
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow
from fleetspec.scheduler.state.sqlite import Sqlite, Statement
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

# Above every range that systemd and useradd hand out.
FIRST_UID = 1_900_000_000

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

_PAGE = 200

_encode = msgspec.json.encode
_instance = msgspec.json.Decoder(InstanceRow).decode
_checkpoint = msgspec.json.Decoder(CheckpointRow).decode


class Database(Sqlite):
    def __init__(self, path: Path) -> None:
        super().__init__(
            path, _MIGRATIONS, "and the scheduler rebuilds it from the instances' files"
        )

    def _take_stock(self) -> None:
        highest = self._reader.execute("SELECT max(uid) FROM instances").fetchone()[0]
        self._last_uid: int = highest or FIRST_UID
        self.census = Census()
        for row in self.instances():
            self.census.enter(row)

    def new_uid(self) -> int:
        self._last_uid += 1
        return self._last_uid

    def instance(self, instance_id: str) -> InstanceRow | None:
        return next(self._instances("WHERE id = ?", instance_id), None)

    def named(self, tenant: str, agent: str, key: str) -> InstanceRow | None:
        where = "WHERE tenant = ? AND agent = ? AND key = ?"
        return next(self._instances(where, tenant, agent, key), None)

    def instances_of(self, tenant: str, agent: str) -> Iterator[InstanceRow]:
        return self._paged("WHERE tenant = ? AND agent = ?", tenant, agent)

    def instances(self) -> Iterator[InstanceRow]:
        """In the order of tenant, agent and key."""
        return self._paged("")

    def ids(self) -> set[str]:
        return {found for (found,) in self._reader.execute("SELECT id FROM instances")}

    def forks_of(self, row: InstanceRow) -> list[InstanceRow]:
        where = "WHERE tenant = ? AND agent = ? AND key >= 'fork-' AND key < 'fork.'"
        forks = self._instances(where, row.tenant, row.agent)
        return [fork for fork in forks if fork.forked_from == row.id and not fork.scratch]

    def checkpoints(self, instance_id: str) -> list[CheckpointRow]:
        """Oldest first."""
        query = "SELECT row FROM checkpoints WHERE instance = ? ORDER BY created"
        return [_checkpoint(row) for (row,) in self._reader.execute(query, (instance_id,))]

    def events(self, query: AuditQuery) -> list[AuditEvent]:
        """The newest that match, oldest first. An agent's name matches all its instances."""
        is_agent = (query.instance or "").count("/") < 2  # a key may itself hold a slash
        within = " OR instr(instance, :instance || '/') = 1" if is_agent else ""
        conditions = {
            "tenant = :tenant": query.tenant,
            f"(instance = :instance{within})": query.instance,
            "actor = :actor": query.actor,
            "action = :action": query.action,
            "outcome = :outcome": query.outcome,
            "json_extract(CAST(row AS TEXT), '$.tier') = :tier": query.tier,
            "at >= :since": query.since,
            "at <= :until": query.until,
        }
        where = " AND ".join(
            ["1", *(sql for sql, value in conditions.items() if value is not None)]
        )
        rows = self._reader.execute(
            f"SELECT row FROM audit WHERE {where} ORDER BY at DESC LIMIT :limit",
            msgspec.structs.asdict(query),
        ).fetchall()
        return [msgspec.json.decode(row, type=AuditEvent) for (row,) in reversed(rows)]

    async def save(self, *rows: InstanceRow | CheckpointRow) -> None:
        """All or none, and on the disk when it returns."""
        # A rebuilt row brings its own uid.
        uids = (row.uid for row in rows if isinstance(row, InstanceRow))
        self._last_uid = max([self._last_uid, *uids])
        await self._commit([_saving(row) for row in rows])
        for row in rows:
            if isinstance(row, InstanceRow):
                self.census.enter(row)

    async def forget_checkpoints(self, ids: set[str]) -> None:
        await self._commit([("DELETE FROM checkpoints WHERE id = ?", (one,)) for one in ids])

    async def forget_instance(self, instance_id: str) -> None:
        await self._commit(
            [
                ("DELETE FROM checkpoints WHERE instance = ?", (instance_id,)),
                ("DELETE FROM instances WHERE id = ?", (instance_id,)),
            ]
        )
        self.census.remove(instance_id)

    async def forget_events(self, before: float) -> None:
        await self._commit([("DELETE FROM audit WHERE at < ?", (before,))])

    async def record(self, event: AuditEvent) -> None:
        """Survives the scheduler's death at once, and a power cut after the next commit."""
        values = (event.at, event.tenant, event.instance, event.actor, event.action, event.outcome)
        statement = ("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?)", (*values, _encode(event)))
        try:
            await self._commit([statement], "NORMAL")
        except Refused as error:
            log.error("an audit event is only in this journal: %s", error)

    def _paged(self, where: str, *values: str) -> Iterator[InstanceRow]:
        """Few rows are in memory at once, and the caller may wait between them."""
        query = f"SELECT id FROM instances {where} ORDER BY tenant, agent, key"
        ids = [found for (found,) in self._reader.execute(query, values)]
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            marks = ",".join("?" * len(page))
            yield from self._instances(f"WHERE id IN ({marks}) ORDER BY tenant, agent, key", *page)

    def _instances(self, where: str, *values: str) -> Iterator[InstanceRow]:
        rows = self._reader.execute(f"SELECT row FROM instances {where}", values).fetchall()
        return (_instance(row) for (row,) in rows)


def _saving(row: InstanceRow | CheckpointRow) -> Statement:
    if isinstance(row, CheckpointRow):
        values = (row.info.id, row.instance_id, row.info.created, _encode(row))
        return "INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", values
    return (
        "INSERT INTO instances VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
        "DO UPDATE SET agent = excluded.agent, key = excluded.key, row = excluded.row",
        (row.id, row.tenant, row.agent, row.key, row.uid, _encode(row)),
    )
