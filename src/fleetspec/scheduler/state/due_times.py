"""When each instance is next due for each recurring job.

The times are in an SQLite table in memory, where they are ordered, and take a third of the space
that Python's objects would.
"""

import itertools
import sqlite3
import weakref

_TABLE = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE due (job INTEGER, id TEXT, at REAL, PRIMARY KEY (job, id)) WITHOUT ROWID;
    CREATE INDEX due_by_time ON due (job, at);
"""
_ADD = "INSERT INTO due VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET at = min(at, excluded.at)"


class DueTimes:
    def __init__(self) -> None:
        self._table = sqlite3.Connection(":memory:", isolation_level=None, check_same_thread=False)
        self._table.executescript(_TABLE)
        self._numbers = itertools.count()
        self._ended: list[int] = []

    def new_job(self, owner: object) -> int:
        """Return a job's number. Its times are dropped some time after its owner is gone."""
        while self._ended:
            self._table.execute("DELETE FROM due WHERE job = ?", (self._ended.pop(),))
        job = next(self._numbers)
        weakref.finalize(owner, self._ended.append, job)
        return job

    def add(self, job: int, instance_id: str, at: float) -> None:
        """An earlier time of the same instance stays."""
        self._table.execute(_ADD, (job, instance_id, at))

    def remove(self, job: int, instance_id: str) -> None:
        self._table.execute("DELETE FROM due WHERE job = ? AND id = ?", (job, instance_id))

    def due(self, job: int, until: float, limit: int = -1) -> list[str]:
        query = "SELECT id FROM due WHERE job = ? AND at <= ? ORDER BY at LIMIT ?"
        return [each for (each,) in self._table.execute(query, (job, until, limit))]
