"""Takes a snapshot of an instance's schemas while its VM is paused, and copies it afterwards."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from fleetspec.contract.wording import counted
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.postgres import catalog, dump, sessions
from fleetspec.scheduler.stores.postgres.sessions import Session
from fleetspec.scheduler.stores.records import Captured, Store

# An idle transaction gets this many seconds for a COMMIT that the agent sent before its pause.
_COMMIT_GRACE = 0.05
_ACTIVITY = """
SELECT count(*) FILTER (WHERE state = 'active'),
  count(backend_xid) + (SELECT count(*) FROM pg_prepared_xacts WHERE owner = current_user)
FROM pg_stat_activity WHERE usename = current_user
"""
_TABLES = """
SELECT string_agg(format('%I.%I', nspname, relname), ', ')
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = ANY($1) AND relkind IN ('r', 'p')
"""


class Point:
    def __init__(
        self, session: Session, stores: Sequence[Store], files: Mapping[str, Path]
    ) -> None:
        self._session = session
        self._files = files
        self._schema_by_store = {store.name: naming.place(store) for store in stores}
        self._schemas = list(dict.fromkeys(self._schema_by_store.values()))
        self._contents: dict[str, catalog.Contents] = {}
        self._version = ""

    async def fix(self, settle: float) -> str | None:
        session = self._session
        unfinished = await self._settle(settle)
        self._version = f"PostgreSQL {session.get_settings().server_version.split()[0]}"
        # The WAL position is only a label, and Aurora refuses it without logical replication.
        with contextlib.suppress(sessions.ServerError):
            self._version += await session.fetchval("SELECT ' at ' || pg_current_wal_lsn()")
        # TRUNCATE and ALTER TABLE ignore snapshots, so lock before taking one.
        tables = await session.fetchval(_TABLES, self._schemas)
        await session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        await session.execute(f"SET LOCAL lock_timeout = {1000 if self._files else 10_000}")
        try:
            await self._lock(tables)
            if (now := await session.fetchval(_TABLES, self._schemas)) != tables:
                await self._lock(now)
            # Definitions and sequences ignore snapshots too.
            self._contents = await catalog.read(session, self._schemas)
            await catalog.refuse_large_objects(session)
        except sessions.ServerError as error:
            if error.sqlstate != "55P03":
                raise
            message = "an open transaction has locked a table; try again once it has ended"
            raise DriverError("unavailable", message) from None
        if not unfinished:
            return None
        return f"the agent has {counted(unfinished, 'transaction')} with uncommitted writes"

    async def copy(self) -> dict[str, Captured]:
        written: dict[str, Captured] = {}
        found = {}
        for name, schema in self._schema_by_store.items():
            path = self._files.get(name)
            if schema not in written:
                await self._session.execute(catalog.search_path(schema, self._schemas))
                contents = self._contents[schema]
                written[schema] = await dump.write(
                    self._session, schema, contents, path, self._version
                )
            elif path:
                path.unlink(missing_ok=True)
                os.link(written[schema].path, path)
            found[name] = msgspec.structs.replace(written[schema], path=str(path or ""))
        await self._session.execute("ROLLBACK")
        return found

    async def _lock(self, tables: str | None) -> None:
        if tables:
            await self._session.execute(f"LOCK TABLE {tables} IN ACCESS SHARE MODE")

    async def _settle(self, seconds: float) -> int:
        """Waits for the agent's running statements, and counts its uncommitted transactions."""
        started = time.monotonic()
        while True:
            running, writing = await self._session.fetchrow(_ACTIVITY)
            limit = seconds if running else min(seconds, _COMMIT_GRACE)
            if not (running or writing) or time.monotonic() - started >= limit:
                return int(writing)
            await asyncio.sleep(0.005)
