"""The part of the meter that tells users apart: their storage, transfers, tokens and forks.

A user is named by the id of an instance that is no fork, so these records hold no key.
"""

import contextlib
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fleetspec.contract.metering import Tokens
from fleetspec.contract.record import Record
from fleetspec.scheduler.state.sqlite import Statement, in_pages

NO_END = 1e18  # Storage is kept while the scheduler is down, and costs no write meanwhile.
DAY = 86400

# These raise no version, because a scheduler that a rollback brings back works with them in place.
TABLES = """
    CREATE TABLE IF NOT EXISTS itemized AS
        SELECT (julianday('now') - 2440587.5) * 86400 AS began;
    CREATE TABLE IF NOT EXISTS families (
        fork TEXT PRIMARY KEY, user TEXT NOT NULL, ended REAL NOT NULL);
    CREATE TABLE IF NOT EXISTS levels (
        tenant TEXT NOT NULL, agent TEXT NOT NULL, instance TEXT NOT NULL,
        stored INTEGER NOT NULL, began REAL NOT NULL, ended REAL NOT NULL);
    CREATE INDEX IF NOT EXISTS levels_by_end ON levels (ended, instance);
    CREATE INDEX IF NOT EXISTS levels_by_start ON levels (began);
    CREATE TABLE IF NOT EXISTS amounts (
        at INTEGER NOT NULL, tenant TEXT NOT NULL, agent TEXT NOT NULL, instance TEXT NOT NULL,
        kind TEXT NOT NULL, model TEXT NOT NULL, amount INTEGER NOT NULL,
        PRIMARY KEY (at, instance, kind, model)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS carried (
        at REAL NOT NULL, instance TEXT NOT NULL, what TEXT NOT NULL, amount REAL NOT NULL);
"""
_ADD = (
    "INSERT INTO amounts VALUES (?, ?, ?, ?, ?, ?, ?) "
    "ON CONFLICT DO UPDATE SET amount = amount + excluded.amount"
)
_END_LEVEL = f"UPDATE levels SET ended = max(began, ?) WHERE ended = {NO_END} AND instance = ?"
_TODAY = """
    SELECT coalesce(user, instance), what, total(amount) FROM (
        SELECT instance, 'tokens' AS what, amount FROM amounts WHERE at >= ?1 AND model != ''
        UNION ALL
        SELECT instance, what, amount FROM carried WHERE at >= ?1
        UNION ALL
        SELECT instance, 'awake', ended - max(began, ?1)
        FROM spans WHERE kind = 'awake' AND ended > ?1)
    LEFT JOIN families ON fork = instance GROUP BY 1, 2
"""
_MOST_UNWRITTEN = 100_000


class Owner(NamedTuple):
    tenant: str
    agent: str
    instance: str


class Spent(Record, frozen=True, kw_only=True):
    """What a user had used of a day's budget when its instance was exported."""

    day: float = 0
    tokens: float = 0
    awake: float = 0


class Itemization:
    def __init__(self, reader: sqlite3.Connection) -> None:
        self._reader = reader
        query = f"SELECT fork, user FROM families WHERE ended = {NO_END}"
        self.families: dict[str, str] = dict(reader.execute(query))  # of the forks that are here
        self._unwritten: list[Statement] = []
        self._day, self._today = time.time() // DAY, defaultdict[tuple[str, str], float](float)
        for instance, what, amount in reader.execute(_TODAY, [self._day * DAY]):
            self._spend(instance, what, amount)

    def levels(self) -> Iterator[tuple[str, str, str, int]]:
        """Yield each instance's id, tenant, agent and stored bytes, in the order of ids."""
        query = f"SELECT instance, tenant, agent, stored FROM levels WHERE ended = {NO_END}"
        return in_pages(self._reader, f"{query} AND instance > ? ORDER BY instance")

    def note_fork(self, fork: str, user: str) -> None:
        self.families[fork] = user
        values = (fork, user, NO_END)
        self._unwritten.append(("INSERT OR REPLACE INTO families VALUES (?, ?, ?)", values))

    def end_level(self, instance: str, at: float) -> None:
        self._unwritten.append((_END_LEVEL, (at, instance)))

    def forget(self, instance: str, at: float) -> None:
        """Note that the instance has left this host."""
        self.end_level(instance, at)
        if self.families.pop(instance, None):
            self._unwritten.append(("UPDATE families SET ended = ? WHERE fork = ?", (at, instance)))

    def begin_level(self, owner: Owner, stored: int, at: float) -> None:
        values = (*owner, stored, at, NO_END)
        self._unwritten.append(("INSERT INTO levels VALUES (?, ?, ?, ?, ?, ?)", values))

    def add(self, owner: Owner, kind: str, amount: int, model: str = "") -> None:
        """`kind` is `written`, `read`, or with a model, a field of Tokens."""
        if amount:
            self._unwritten.append((_ADD, (int(time.time()), *owner, kind, model, amount)))

    def add_tokens(self, owner: Owner, model: str, used: Tokens) -> None:
        for kind in Tokens.__struct_fields__:
            self.add(owner, kind, getattr(used, kind), model)
        self._spend(owner.instance, "tokens", used.total)

    def add_awake(self, instance: str, began: float, ended: float) -> None:
        self._spend(instance, "awake", max(0, ended - max(began, time.time() // DAY * DAY)))

    def today(self, instance: str, what: str) -> float:
        """Return the `tokens`, or the seconds `awake`, of the instance's whole family."""
        is_current = self._day == time.time() // DAY
        user = self.families.get(instance, instance)
        return self._today.get((user, what), 0) if is_current else 0

    def spent(self, instance: str) -> Spent:
        tokens, awake = self.today(instance, "tokens"), self.today(instance, "awake")
        return Spent(day=self._day, tokens=tokens, awake=awake)

    def carry_over(self, instance: str, spent: Spent) -> None:
        """Count what a user spent on other hosts against its budget, and not as a cost here."""
        for what in ("tokens", "awake"):
            elsewhere = getattr(spent, what) - self.today(instance, what)
            if spent.day == time.time() // DAY and elsewhere > 0:
                self._spend(instance, what, elsewhere)
                values = (time.time(), instance, what, elsewhere)
                self._unwritten.append(("INSERT INTO carried VALUES (?, ?, ?, ?)", values))

    @contextlib.contextmanager
    def writing(self) -> Iterator[list[Statement]]:
        """Yield what is unwritten. It stays so if the block fails, up to a limit."""
        taken, self._unwritten = self._unwritten, []
        try:
            yield taken
        except Exception:
            self._unwritten[:0] = taken if len(taken) <= _MOST_UNWRITTEN else []
            raise

    def forgetting(self, before: float) -> list[Statement]:
        return [
            ("DELETE FROM levels WHERE ended < ?", (before,)),
            ("DELETE FROM families WHERE ended < ?", (before,)),
            ("DELETE FROM amounts WHERE at < ?", (before,)),
            ("DELETE FROM carried WHERE at < ?", (time.time() - DAY,)),
        ]

    def _spend(self, instance: str, what: str, amount: float) -> None:
        if (day := time.time() // DAY) != self._day:
            self._day, self._today = day, defaultdict(float)
        self._today[self.families.get(instance, instance), what] += amount
