"""The daemon's interface to stores. A worker process does the work and loads the client libraries.

Each method takes the stores of one instance, raises `StoreError` on failure, and returns within
its limit plus the worker's start-up time. Each is safe to retry, even from a new process. The
caller must not run two calls for one instance at once. Shared stores are never captured or
restored: `grant` and `erase` change only the instance's user in them.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.link import Link
from fleetspec.scheduler.stores.records import Access, Captured, Difference, Store, VectorColumn
from fleetspec.scheduler.stores.writes import Writes

QUICK = 30.0
BULK = 900.0


class Capture:
    """A point-in-time capture of an instance's stores. Call `fix`, then `copy`."""

    def __init__(
        self, link: Link, writes: Writes, stores: Sequence[Store], connection: int
    ) -> None:
        self._link, self._writes, self._stores, self._connection = link, writes, stores, connection

    async def fix(self, *, settle: float = 1, seconds: float = 60) -> list[str]:
        """Fixes the point in time. The VM must be paused, as a frozen guest still receives replies.

        PostgreSQL takes a snapshot, and the other stores are copied immediately. Running
        statements get `settle` seconds to finish. Returns a message for each store that has an
        unfinished write. If there is one, the capture is only crash-consistent.
        """
        async with self._writes.held(self._stores, settle, QUICK) as unfinished:
            found = await self._link.call(
                "fix", self._stores, seconds, parent_id=self._connection, settle=settle
            )
        notes = [f"{name}: the agent has a write under way" for name in sorted(unfinished)]
        return msgspec.convert(found or [], list[str]) + notes

    async def copy(self) -> dict[str, Captured]:
        """Finishes the copies after the VM has resumed, and returns them by store name."""
        found = await self._link.call("copy", self._stores, BULK, parent_id=self._connection)
        return msgspec.convert(found or {}, dict[str, Captured])


class Stores:
    def __init__(
        self, libraries: Callable[[], Iterable[Path]] = tuple, *, idle: float = 600
    ) -> None:
        """`libraries` returns extra import paths for the worker. A change restarts the worker."""
        self._link = Link(libraries, idle)
        self.writes = Writes()

    def bar(self, why: str | None) -> None:
        """Makes every call fail with the message `why`. None allows calls again."""
        self._link.blocked_reason = why

    async def close(self) -> None:
        await self._link.close()

    async def grant(
        self, stores: Sequence[Store], password: str, *, keep_sessions: bool = True, mark: str = ""
    ) -> dict[str, Access]:
        """Creates missing schemas, roles and users, and replaces the instance's password.

        `password` must be random ASCII. Call this at every wake, because Redis loses its users
        when it restarts. `mark` is kept with the login. Returns the connection details by store.
        """
        stores = [store for store in stores if store.type != "command"]
        found = await self._link.call(
            "grant", stores, QUICK, password=password, keep_sessions=keep_sessions, mark=mark
        )
        return {
            s.name: access for s in stores if (access := naming.access(s, password, found[s.name]))
        }

    async def marks(self, store: Store) -> dict[str, str]:
        """Returns, by id, the mark of every instance that has a marked login in such a store."""
        return msgspec.convert(await self._link.call("marks", [store], BULK), dict[str, str])

    async def erase(self, stores: Sequence[Store], *, seconds: float = BULK) -> None:
        """Removes the instance's live data, staged data, roles and users."""
        await self._link.call("erase", stores, seconds)

    @contextlib.asynccontextmanager
    async def capture(
        self, stores: Sequence[Store], directory: Path, *, seconds: float = QUICK
    ) -> AsyncIterator[Capture]:
        """Connects to the stores, so enter it before the freeze. `directory` must already exist."""
        stores = _unshared(stores)
        async with self._link.holding_open(
            "connect", stores, seconds, directory=str(directory)
        ) as id:
            yield Capture(self._link, self.writes, stores, id)

    async def fingerprints(self, stores: Sequence[Store]) -> dict[str, str]:
        """Returns fingerprints of the live data, to compare with `Captured.fingerprint`."""
        found = await self._link.call("fingerprints", _unshared(stores), BULK)
        return msgspec.convert(found or {}, dict[str, str])

    async def stage(
        self, stores: Sequence[Store], captures: Mapping[str, Path], token: str
    ) -> None:
        """Loads and verifies captures in a staging area, without changing the live data.

        `captures` has a file for each unshared store, and may come from another instance. `token`
        is a random id for this restore. Data that an earlier restore staged is replaced.
        """
        paths = {name: str(path) for name, path in captures.items()}
        await self._link.call("stage", _unshared(stores), BULK, captures=paths, token=token)

    async def switch(
        self, stores: Sequence[Store], captures: Mapping[str, Path], token: str
    ) -> None:
        """Revokes the instance's login and makes the staged data live. Call `grant` afterwards.

        The caller must first commit its decision and the token, and then retry until this succeeds.
        Missing staged data is loaded again, so a fork or a drill needs only this call. A database
        that has already switched to this token is left unchanged.
        """
        paths = {name: str(path) for name, path in captures.items()}
        await self._link.call("switch", _unshared(stores), BULK, captures=paths, token=token)

    async def discard(self, stores: Sequence[Store]) -> None:
        """Removes staged data."""
        await self._link.call("discard", _unshared(stores), BULK)

    async def vectors(self, store: Store) -> list[VectorColumn]:
        """Returns the vector columns of a pgvector or Chroma store, even a shared one."""
        has_vectors = store.type in ("pgvector", "chroma")
        found = await self._link.call("vectors", [store] * has_vectors, QUICK)
        return msgspec.convert(found or [], list[VectorColumn])

    async def diff(self, store: Store, before: Path, after: Path, *, limit: int = 50) -> Difference:
        """Compares two capture files offline, and reports at most `limit` changes and tallies."""
        found = await self._link.call(
            "diff", [store], BULK, before=str(before), after=str(after), limit=limit
        )
        return msgspec.convert(found, Difference)


def _unshared(stores: Sequence[Store]) -> list[Store]:
    return [store for store in stores if not naming.is_shared(store)]
