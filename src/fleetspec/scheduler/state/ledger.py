"""Stores agents' actions on outside services, in a file of its own that no restore touches."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.contract.actions import OPEN, Action, Query, State
from fleetspec.policy import timeline
from fleetspec.scheduler.state.sqlite import Sqlite, Statement
from fleetspec.scheduler.system.tasks import uninterrupted

KEPT_DAYS = 400

_DAY = 86400
_RESTORED = "INSERT INTO restores VALUES (?, ?, ?)"
_MIGRATIONS = (
    """
    CREATE TABLE actions (
        id TEXT PRIMARY KEY, instance_id TEXT NOT NULL, call TEXT NOT NULL, family TEXT NOT NULL,
        fingerprint TEXT NOT NULL, instance TEXT NOT NULL, created REAL NOT NULL,
        is_open INTEGER NOT NULL, row BLOB NOT NULL, UNIQUE (instance_id, call));
    CREATE INDEX actions_alike ON actions (family, fingerprint, created);
    CREATE INDEX actions_by_instance ON actions (instance_id, created);
    CREATE INDEX actions_by_time ON actions (created);
    CREATE INDEX actions_open ON actions (id) WHERE is_open;
    CREATE TABLE restores (instance_id TEXT NOT NULL, at REAL NOT NULL, "to" REAL NOT NULL);
    CREATE INDEX restores_by_instance ON restores (instance_id, at);
    CREATE TABLE tokens (tenant TEXT PRIMARY KEY, day INTEGER NOT NULL, used INTEGER NOT NULL);
    CREATE TABLE origin AS SELECT CAST(strftime('%s', 'now') AS REAL) AS at;
    """,
)

_decode = msgspec.json.Decoder(Action).decode


class Ledger(Sqlite):
    def __init__(self, path: Path) -> None:
        self.is_closing = False  # The scheduler is stopping, so it dispatches no more actions.
        # By job. Each is called with an instance's id when its actions or restores change.
        self.watchers: dict[str, Callable[[str], None]] = {}
        self._changing = asyncio.Lock()
        self._changed = asyncio.Event()
        super().__init__(path, _MIGRATIONS, "and check by hand what was under way")

    def _load(self) -> None:
        self.open: dict[str, Action] = {}
        self._open_by_instance: dict[str, dict[str, Action]] = {}
        for action in self._actions("is_open"):
            self._index(action)
        self.origin: float = self._reader.execute("SELECT at FROM origin").fetchone()[0]
        rows = self._reader.execute("SELECT tenant, day, used FROM tokens")
        self._tokens = Counter({(tenant, day): used for tenant, day, used in rows})

    def remembers(self, moment: float, since: float | None) -> bool:
        """Whether a call of that time that has no row was surely never sent.

        `since` is given for an instance whose rows came from another host.
        """
        began = self.origin if since is None else since
        return moment >= max(began, time.time() - (KEPT_DAYS - 1) * _DAY)

    def get(self, action_id: str) -> Action | None:
        return self.open.get(action_id) or next(iter(self._actions("id = ?", action_id)), None)

    def of_call(self, instance_id: str, call: str) -> Action | None:
        found = self._actions("instance_id = ? AND call = ?", instance_id, call)
        return self.get(found[0].id) if found else None

    def open_of(self, instance_id: str) -> list[Action]:
        return list(self._open_by_instance.get(instance_id, {}).values())

    def alike(self, family: str, fingerprint: str) -> list[Action]:
        """Return the family's latest actions with that fingerprint, newest first."""
        where = "family = ? AND fingerprint = ? ORDER BY created DESC LIMIT 200"
        return self._actions(where, family, fingerprint)

    def latest(
        self, instance_id: str, limit: int, before: tuple[float, str] | None = None
    ) -> list[Action]:
        """`before` is the time and the id of an action."""
        where = "instance_id = ? AND (created, id) < (?, ?) ORDER BY created DESC, id DESC LIMIT ?"
        return self._actions(where, instance_id, *(before or (math.inf, "")), limit)

    def all_of(self, instance_id: str) -> tuple[Action, ...]:
        return tuple(self._actions("instance_id = ? ORDER BY created, id", instance_id))

    def stamp(self, instance_id: str) -> object:
        """Return a value that changes whenever the instance's rows do."""
        query = "SELECT count(*), max(created) FROM actions WHERE instance_id = ?"
        return self._reader.execute(query, (instance_id,)).fetchone(), self.open_of(instance_id)

    def search(self, query: Query) -> list[Action]:
        """Return the newest actions that match, oldest first."""
        name = query.instance or ""
        within = f"{name}/" if name.count("/") < 2 else None  # a key may itself hold a slash
        where = f"{'1' if query.closed else 'is_open'} AND "
        where += "(?1 = '' OR instance = ?1 OR instr(instance, ?2) = 1)"
        where += " ORDER BY created DESC LIMIT ?3"
        return self._actions(where, name, within, query.limit)[::-1]

    def restores(self, instance_id: str) -> list[timeline.Restore]:
        query = 'SELECT at, "to" FROM restores WHERE instance_id = ? ORDER BY at'
        return [timeline.Restore(*row) for row in self._reader.execute(query, (instance_id,))]

    def is_undone(self, action: Action, moment: float | None) -> bool:
        return moment is not None and timeline.is_undone(moment, self.restores(action.instance_id))

    def tokens_today(self, tenant: str) -> int:
        return self._tokens[tenant, int(time.time() // _DAY)]

    async def add(self, action: Action) -> Action:
        """Store an action. As with `change`, it is on the disk when this returns."""
        async with self._changing:
            return await self._save(action)

    async def change(self, action_id: str, of: Collection[State], **changes: Any) -> Action | None:
        """Change an action only if it is in one of those states, so that one of two rivals wins."""
        async with self._changing:
            action = self.get(action_id)
            if action is None or action.state not in of:
                return None
            return await self._save(msgspec.structs.replace(action, **changes))

    async def next_change(self) -> None:
        await self._changed.wait()

    async def restored(self, instance_id: str, to: float) -> None:
        await self._commit([(_RESTORED, (instance_id, time.time(), to))])
        self._announce(instance_id)

    async def spend(self, tenant: str, tokens: int) -> None:
        day = int(time.time() // _DAY)
        self._tokens[tenant, day] += tokens
        values = (tenant, day, self._tokens[tenant, day])
        await self._commit([("INSERT OR REPLACE INTO tokens VALUES (?, ?, ?)", values)], "NORMAL")

    def frozen(self) -> asyncio.Lock:
        """No action changes while this is held."""
        return self._changing

    async def adopt(
        self, instance_id: str, actions: Sequence[Action], restores: Sequence[timeline.Restore]
    ) -> None:
        """Store an instance's rows from another host, in place of any that are here."""
        async with self._changing:
            await self.drop(instance_id)
            marks = [(_RESTORED, (instance_id, *restore)) for restore in restores]
            await self._commit([*map(_saving, actions), *marks])
            for action in actions:
                self._index(action)
            self._announce(instance_id)

    async def forget_instance(self, instance_id: str) -> None:
        async with self._changing:
            await self.drop(instance_id)

    async def drop(self, instance_id: str) -> None:
        """Delete an instance's rows. The caller holds the ledger's lock."""
        if not (self.latest(instance_id, 1) or self.restores(instance_id)):
            return
        both = (f"DELETE FROM {table} WHERE instance_id = ?" for table in ("actions", "restores"))
        await self._commit([(sql, (instance_id,)) for sql in both])
        for action_id in self._open_by_instance.pop(instance_id, {}):
            del self.open[action_id]
        self._announce(instance_id)

    async def forget_old(self) -> None:
        before = time.time() - KEPT_DAYS * _DAY
        await self._commit([("DELETE FROM actions WHERE created < ? AND NOT is_open", (before,))])

    async def _save(self, a: Action) -> Action:
        async def save() -> None:
            await self._commit([_saving(a)])
            self._index(a)
            self._announce(a.instance_id)

        await uninterrupted(save())  # Memory must never lag the database.
        return a

    def _index(self, action: Action) -> None:
        own = self._open_by_instance.setdefault(action.instance_id, {})
        for index in (self.open, own):
            index.pop(action.id, None)
            if action.state in OPEN:
                index[action.id] = action
        if not own:
            del self._open_by_instance[action.instance_id]

    def _announce(self, instance_id: str) -> None:
        for watcher in self.watchers.values():
            watcher(instance_id)
        self._changed.set()
        self._changed = asyncio.Event()

    def _actions(self, where: str, *values: object) -> list[Action]:
        rows = self._reader.execute(f"SELECT row FROM actions WHERE {where}", values)
        return [_decode(row) for (row,) in rows]


def _saving(a: Action) -> Statement:
    values = (a.id, a.instance_id, a.call, a.family, a.fingerprint, a.instance, a.created)
    return (
        "INSERT INTO actions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET is_open = excluded.is_open, row = excluded.row",
        (*values, a.state in OPEN, msgspec.json.encode(a)),
    )
