"""What the lifecycle calls. It imports no store's library: a worker process does the work.

Calls take all the stores of one instance, raise `StoreError`, and end within their `seconds`
(plus the worker's start). Each is safe to repeat after any failure, even from a new process.
The caller runs one call at a time for an instance. Shared stores are left out of every result,
and only `grant`, `fence` and `erase` touch them, and then only the instance's user.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.link import Link
from fleetspec.scheduler.stores.records import Access, Captured, Difference, Store, VectorColumn

QUICK = 30.0
BULK = 900.0


class Capture:
    """One moment of an instance's stores. Call `fix`, then `copy`."""

    def __init__(self, link: Link, stores: Sequence[Store], connection: int) -> None:
        self._link, self._stores, self._connection = link, stores, connection

    async def fix(self, *, settle: float = 1, seconds: float = 60) -> list[str]:
        """Call it once the VM is paused: a frozen agent's kernel still takes in answers.

        PostgreSQL holds a snapshot; Redis and `command` stores are copied now. Statements in
        flight get `settle` seconds to end. Gives a sentence for each store in which the agent
        is still in the middle of a write. With any, the moment is only crash-consistent.
        """
        found = await self._link.call(
            "fix", self._stores, seconds, about=self._connection, settle=settle
        )
        return msgspec.convert(found or [], list[str])

    async def copy(self, *, seconds: float = BULK) -> dict[str, Captured]:
        """Call it once the VM runs again. By store name."""
        found = await self._link.call("copy", self._stores, seconds, about=self._connection)
        return msgspec.convert(found or {}, dict[str, Captured])


class Stores:
    def __init__(
        self, libraries: Callable[[], Iterable[Path]] = tuple, *, idle: float = 600
    ) -> None:
        """`libraries` names directories for the worker's path. A change restarts the worker."""
        self._link = Link(libraries, idle)

    def bar(self, why: str | None) -> None:
        self._link.barred = why

    async def close(self) -> None:
        await self._link.close()

    async def grant(
        self,
        stores: Sequence[Store],
        password: str,
        *,
        keep_sessions: bool = True,
        seconds: float = QUICK,
    ) -> dict[str, Access]:
        """Make each schema, role and user that is missing, and make this the only password.

        `password` is random ASCII. Redis forgets users when it restarts, so repeat this at each
        wake. For PostgreSQL, `naming.access` gives the same result with no worker.
        """
        stores = _with_users(stores)
        found = await self._link.call(
            "grant", stores, seconds, password=password, keep_sessions=keep_sessions
        )
        return {
            s.name: access for s in stores if (access := naming.access(s, password, found[s.name]))
        }

    async def fence(self, stores: Sequence[Store], *, seconds: float = QUICK) -> None:
        """End the instance's sessions, and refuse new ones until the next `grant`."""
        await self._link.call("fence", _with_users(stores), seconds)

    async def erase(self, stores: Sequence[Store], *, seconds: float = BULK) -> None:
        """Remove the instance's data, stages, roles and users."""
        await self._link.call("erase", stores, seconds)

    @contextlib.asynccontextmanager
    async def capture(
        self, stores: Sequence[Store], directory: Path, *, seconds: float = QUICK
    ) -> AsyncIterator[Capture]:
        """Enter it before the freeze: it connects. The files go into `directory`, which exists."""
        stores = _own(stores)
        async with self._link.held("connect", stores, seconds, directory=str(directory)) as id:
            yield Capture(self._link, stores, id)

    async def fingerprints(
        self, stores: Sequence[Store], *, seconds: float = BULK
    ) -> dict[str, str]:
        """Of the live contents, to compare with `Captured.fingerprint`."""
        found = await self._link.call("fingerprints", _own(stores), seconds)
        return msgspec.convert(found or {}, dict[str, str])

    async def stage(
        self,
        stores: Sequence[Store],
        captures: Mapping[str, Path],
        token: str,
        *,
        seconds: float = BULK,
    ) -> None:
        """Load captures beside the live data, and check them. Nothing live changes.

        `captures` has a file for each store that is not shared, from any instance. `token` is
        random, and new for each restore. A new stage replaces an earlier one.
        """
        paths = {name: str(path) for name, path in captures.items()}
        await self._link.call("stage", _own(stores), seconds, captures=paths, token=token)

    async def switch(
        self,
        stores: Sequence[Store],
        captures: Mapping[str, Path],
        token: str,
        *,
        seconds: float = BULK,
    ) -> None:
        """Fence, and make the stage live. Afterwards `grant` a new password.

        Record the decision and the token first, and repeat this until it succeeds. It stages
        again where a stage is missing, so a fork or a drill needs only this call. A database
        that has already switched to this token is left alone.
        """
        paths = {name: str(path) for name, path in captures.items()}
        await self._link.call("switch", _own(stores), seconds, captures=paths, token=token)

    async def discard(self, stores: Sequence[Store], *, seconds: float = BULK) -> None:
        """Remove any stage."""
        await self._link.call("discard", _own(stores), seconds)

    async def vectors(self, store: Store, *, seconds: float = QUICK) -> list[VectorColumn]:
        """The live vector columns, shared or not, for `naming.misfits`. Only pgvector has any."""
        found = await self._link.call("vectors", [store] * (store.type == "pgvector"), seconds)
        return msgspec.convert(found or [], list[VectorColumn])

    async def diff(
        self, store: Store, before: Path, after: Path, *, limit: int = 50, seconds: float = BULK
    ) -> Difference:
        """Between two captures, with at most `limit` changes and tallies. It connects nowhere."""
        found = await self._link.call(
            "diff", [store], seconds, before=str(before), after=str(after), limit=limit
        )
        return msgspec.convert(found, Difference)


def _own(stores: Sequence[Store]) -> list[Store]:
    return [store for store in stores if not naming.is_shared(store)]


def _with_users(stores: Sequence[Store]) -> list[Store]:
    return [store for store in stores if store.type != "command"]
