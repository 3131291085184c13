"""Copies of other hosts' meter.db, which keep their records of cost after they are gone."""

import contextlib
import re
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from fleetspec.scheduler.system.errors import OperationError

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*@\d+")
_FORMAT = 1


def name_of(host: str, began: float) -> str:
    """A server that takes over a retired host's name has another meter, which began later."""
    return f"{host}@{began:.0f}"


def path_of(directory: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise OperationError("invalid", "that is not the name of a host's records of cost")
    return directory / f"{name}.db"


def write(source: Path, target: Path, at: float, moves: Iterable[tuple[str, float]]) -> None:
    try:
        with contextlib.closing(sqlite3.connect(source)) as original:
            original.execute("VACUUM INTO ?", [str(target)])
        with contextlib.closing(sqlite3.connect(target)) as copy, copy:
            mark(copy, at, moves)
    except sqlite3.Error as error:
        raise OperationError("failed", f"cannot copy {source}: {error}") from None


def mark(copy: sqlite3.Connection, at: float, moves: Iterable[tuple[str, float]]) -> None:
    """A copy also says when it was made, and when instances arrived at its host or left it."""
    copy.execute("CREATE TABLE copied (format INTEGER NOT NULL, at REAL NOT NULL)")
    copy.execute("INSERT INTO copied VALUES (?, ?)", [_FORMAT, at])
    copy.execute("CREATE TABLE moves (action TEXT NOT NULL, at REAL NOT NULL)")
    copy.executemany("INSERT INTO moves VALUES (?, ?)", moves)
