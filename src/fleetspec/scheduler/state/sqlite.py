"""One SQLite file. Reads are immediate; writes wait for the disk on a thread of their own."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from fleetspec.scheduler.system.errors import OperationError

Statement = tuple[str, Sequence[object]]
_Result = TypeVar("_Result")
_PAGE = 100


def in_pages(reader: sqlite3.Connection, query: str) -> Iterator[Any]:
    """Yield a query's rows without holding a read open, so that the caller may wait between them.

    The query orders by its first column, and its one parameter is the last value that was seen.
    """
    last = ""
    while page := reader.execute(f"{query} LIMIT {_PAGE}", (last,)).fetchall():
        yield from page
        last = page[-1][0]


class Sqlite:
    def __init__(self, path: Path, migrations: Sequence[str], if_damaged: str) -> None:
        """Migration N takes the file from version N to N + 1. Released ones never change."""
        self.path = path
        self._thread = ThreadPoolExecutor(1)
        try:
            self._writer = sqlite3.connect(path, check_same_thread=False)
            self._writer.execute("PRAGMA journal_mode = WAL")
            self._writer.execute("PRAGMA secure_delete = ON")
            self._migrate(migrations)
            self._reader = sqlite3.connect(path, check_same_thread=False)
            self._load()
        except sqlite3.Error as error:
            message = f"{path}: {error}; if it is damaged, move {path.name}* away {if_damaged}"
            raise OperationError("damaged", message) from None

    async def settled(self) -> None:
        """Wait for the writes already begun."""
        await self._write(lambda: None)

    async def empty_log(self) -> bool:
        """Empty the write-ahead log, which keeps deleted rows. Return False if it is in use."""

        def checkpoint() -> bool:
            return not self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

        return await self._write(checkpoint)

    def _load(self) -> None:
        """Read what is kept in memory."""

    async def _commit(self, statements: list[Statement], synchronous: str = "FULL") -> None:
        await self._write(lambda: self._transact(statements, synchronous))

    def _transact(self, statements: list[Statement], synchronous: str = "FULL") -> None:
        self._writer.execute(f"PRAGMA synchronous = {synchronous}")
        with self._writer:
            for sql, values in statements:
                self._writer.execute(sql, values)

    async def _write(self, work: Callable[[], _Result]) -> _Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            raise OperationError("failed", f"{self.path}: {error}") from None

    def _migrate(self, migrations: Sequence[str]) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            message = f"{self.path} is from a later fleetspec; apply with that release or a newer"
            raise OperationError("conflict", message)
        for number, script in enumerate(migrations[version:], start=version + 1):
            self._writer.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
