"""Cuts a meter's file into pieces by day, and joins pieces into a copy.

A piece is an SQLite file with the rows that ended in a range of time. The last piece has the rows
that are still open, and the tables that describe the whole file. Every sleeper has an open level of
storage, so those are instead in the piece in which they began, and again in one piece each year.
"""

import contextlib
import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from fleetspec.scheduler.state import meter_copies
from fleetspec.scheduler.state.itemization import DAY, NO_END
from fleetspec.scheduler.system.errors import OperationError

_ENDED = "ended >= :since AND ended < :until"
_DATED = {
    "spans": f"kind IN (SELECT DISTINCT kind FROM spans) AND {_ENDED}",  # This uses the index.
    "levels": f"""rowid IN (
        SELECT rowid FROM main.levels WHERE {_ENDED} AND ended < {NO_END}
        UNION SELECT levels.rowid FROM json_each(:years) AS ago CROSS JOIN main.levels
        WHERE began >= :since - ago.value AND began < min(:until, :since + 2 * {DAY}) - ago.value
        AND +ended >= min(:until, {NO_END}))""",
    "families": _ENDED,
    "amounts": "at >= :since AND at < :until",
}
_YEARS = str([year * 365 * DAY for year in range(30)])


def cut(source: Path, piece: Path, since: float, until: float = math.inf) -> None:
    with _attached(source, piece) as database:
        for table in _tables(database, "main"):
            if table in _DATED or until == math.inf:
                rows = f"SELECT * FROM main.{table} WHERE {_DATED.get(table, 'true')}"
                bounds = {"since": since, "until": until, "years": _YEARS}
                database.execute(f"CREATE TABLE piece.{table} AS {rows}", bounds)


def mark_as_backup(last: Path, at: float) -> None:
    """Add the tables that a copy has to the last piece of a host's own records."""
    with _opened(last) as database:
        meter_copies.mark(database, at, ())
        database.execute("CREATE TABLE lost AS SELECT NULL AS recovered")


def begin_copy(last: Path, now: float) -> None:
    """Turn the last piece into a copy, to which the other pieces can be added."""
    with _opened(last) as database:
        database.execute("CREATE INDEX spans_by_end ON spans (kind, ended)")
        if "lost" in _tables(database, "main"):
            database.execute("UPDATE lost SET recovered = coalesce(recovered, ?)", [now])


def add(copy: Path, piece: Path) -> None:
    with _attached(copy, piece) as database:
        for table in _tables(database, "piece"):
            database.execute(f"INSERT INTO main.{table} SELECT * FROM piece.{table}")


def finish_copy(copy: Path) -> None:
    """Keep one row of each level that several pieces had. A later piece may have its end."""
    with _opened(copy) as database:
        columns = "tenant, agent, instance, stored, began"
        first_ends = f"SELECT rowid AS kept, min(ended) FROM levels GROUP BY {columns}"
        database.execute(f"DELETE FROM levels WHERE rowid NOT IN (SELECT kept FROM ({first_ends}))")


def _tables(database: sqlite3.Connection, schema: str) -> list[str]:
    names = database.execute(f"SELECT name FROM {schema}.sqlite_master WHERE type = 'table'")
    known = {*_DATED, "meter", "itemized", "copied", "moves", "lost"}
    return [name for (name,) in names if name in known]


@contextlib.contextmanager
def _attached(path: Path, piece: Path) -> Iterator[sqlite3.Connection]:
    with _opened(path) as database:
        database.execute("ATTACH ? AS piece", [str(piece)])
        database.execute("BEGIN")  # All tables are then read as of one moment.
        yield database


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            yield database
    except sqlite3.Error as error:
        raise OperationError("failed", f"cannot copy {path}: {error}") from None
