"""The PostgreSQL driver. A restore loads staging schemas, and renames them over the live ones.

A schema's comment holds the token of the restore that loaded it. The comment is committed with the
rows and survives the rename, so after a crash the database itself shows the restore's progress.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path

from fleetspec.scheduler.stores import archive, naming, probe
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres import catalog, dump, sessions, vectors
from fleetspec.scheduler.stores.postgres.point import Point
from fleetspec.scheduler.stores.postgres.roles import Roles
from fleetspec.scheduler.stores.records import Store, VectorColumn
from fleetspec.scheduler.system.errors import describe

FAMILY = dump.FAMILY
diff = dump.diff

_HAS_TOKEN = """
SELECT count(*) = cardinality($1::text[]) FROM pg_namespace
WHERE nspname = ANY($1) AND obj_description(oid, 'pg_namespace') = $2
"""
# Large objects belong to no schema, and no capture has any, so a restore deletes them separately.
_UNLINK_LARGE_OBJECTS = """
SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata
WHERE pg_get_userbyid(lomowner) = current_user
"""
_LEFTOVERS = """
SELECT nspname FROM pg_namespace
WHERE starts_with(nspname, $1) AND pg_get_userbyid(nspowner) = $2
"""
_MARKS = """
SELECT rolname, description FROM pg_roles JOIN pg_shdescription ON objoid = pg_roles.oid
WHERE classoid = 'pg_authid'::regclass AND starts_with(rolname, 'fleetspec_')
"""
# Trying logins takes several connections and leaves a line in the server's log.
_RECHECK_SECONDS = 3600
_passed_until: dict[probe.Endpoint, float] = {}


class Driver:
    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores

    def translate_error(self, error: Exception) -> DriverError | None:
        return sessions.translate_error(error)

    async def grant(self, password: str, keep_sessions: bool, mark: str) -> list[str]:
        async with _roles(self._stores) as roles:
            await _require_isolation(roles.session, self._stores[0])
            await roles.provision()
            if not keep_sessions:
                await roles.fence()
            extension_schemas = await roles.extension_schemas()
            await roles.set_password(password, extension_schemas, mark)
            return extension_schemas

    async def erase(self) -> None:
        async with _roles(self._stores) as roles:
            if await roles.exist():
                await roles.erase()

    @contextlib.asynccontextmanager
    async def point(self, files: Mapping[str, Path]) -> AsyncIterator[Point]:
        async with _as_agent(self._stores) as session:
            if files:
                # This only fills the session's caches, to shorten the pause.
                with contextlib.suppress(DriverError, sessions.ServerError):
                    await session.execute("BEGIN; SET LOCAL lock_timeout = 100")
                    await catalog.read(session, sorted({naming.place(s) for s in self._stores}))
                await session.execute("ROLLBACK")
            yield Point(session, self._stores, files)

    async def stage(self, captures: Mapping[str, Path], token: str) -> None:
        async with _roles(self._stores) as roles:
            if not await _has_token(roles, roles.schemas, token):
                await self._stage(roles, captures, token)

    async def switch(self, captures: Mapping[str, Path], token: str) -> None:
        async with _roles(self._stores) as roles:
            if not await _has_token(roles, roles.schemas, token):
                await self._stage(roles, captures, token)
                await roles.fence()
                renames = "".join(
                    f"ALTER SCHEMA {quoted(live)} RENAME TO {quoted(_staged(live) + '_old')};"
                    f"ALTER SCHEMA {quoted(_staged(live))} RENAME TO {quoted(live)};"
                    for live in roles.schemas
                )
                await roles.session.execute(f"{renames}ALTER ROLE {quoted(roles.agent)} RESET ALL")
                async with roles.as_agent() as session:
                    await session.execute(_UNLINK_LARGE_OBJECTS)
            await _drop_leftovers(roles)

    async def discard(self) -> None:
        async with _roles(self._stores) as roles:
            if await roles.exist():
                await _drop_leftovers(roles)

    async def _stage(self, roles: Roles, captures: Mapping[str, Path], token: str) -> None:
        sources = self._sources(captures)
        await roles.provision()
        await catalog.refuse_external_dependents(roles.session, roles.schemas)
        if await _has_token(roles, sources, token):
            return
        await _drop_leftovers(roles)
        owner = quoted(roles.agent)
        for schema in sources:
            await roles.session.execute(f"CREATE SCHEMA {quoted(schema)} AUTHORIZATION {owner}")
        async with roles.as_agent() as session:
            await session.execute("BEGIN")
            await dump.load(session, sources, await roles.extension_schemas())
            for schema in sources:
                mark = sessions.literal(_token_comment(token))
                await session.execute(f"COMMENT ON SCHEMA {quoted(schema)} IS {mark}")
            await session.execute("COMMIT")

    def _sources(self, captures: Mapping[str, Path]) -> dict[str, Path]:
        sources: dict[str, Path] = {}
        for store in self._stores:
            path = captures[store.name]
            first = sources.setdefault(_staged(naming.place(store)), path)
            if archive.summary(first, FAMILY) != archive.summary(path, FAMILY):
                message = "these stores did not share a schema at the capture; change the spec back"
                raise DriverError("invalid", message)
        return sources


async def marks(store: Store) -> dict[str, str]:
    async with sessions.connected(store) as session:
        return {row[0]: row[1] for row in await session.fetch(_MARKS)}


async def vector_columns(store: Store) -> list[VectorColumn]:
    async with _as_agent([store]) as session:
        return await vectors.columns(session, naming.place(store))


@contextlib.asynccontextmanager
async def _roles(stores: Sequence[Store]) -> AsyncIterator[Roles]:
    async with sessions.connected(stores[0]) as session:
        yield Roles(session, stores)


@contextlib.asynccontextmanager
async def _as_agent(stores: Sequence[Store]) -> AsyncIterator[sessions.Session]:
    async with contextlib.AsyncExitStack() as stack:
        async with _roles(stores) as roles:
            await roles.provision()
            session = await stack.enter_async_context(roles.as_agent())
        yield session


async def _require_isolation(session: sessions.Session, store: Store) -> None:
    """Raises `Unsafe` unless the server isolates agents. `session` must be the operator's."""
    if await session.fetchval(probe.PUBLIC_MAY_CREATE):
        raise probe.Unsafe(probe.OPEN_SCHEMA)
    endpoint = naming.endpoint(store)
    if time.monotonic() >= _passed_until.get(endpoint, 0):
        operator = await session.fetchval("SELECT session_user")
        try:
            await asyncio.to_thread(probe.require_passwords, endpoint, naming.user(store), operator)
        except OSError as error:
            message = f"PostgreSQL's logins could not be checked: {describe(error)}; try again"
            raise DriverError("unavailable", message) from None
        _passed_until[endpoint] = time.monotonic() + _RECHECK_SECONDS


def _staged(schema: str) -> str:
    return naming.STAGING + naming.tag(schema)


def _token_comment(token: str) -> str:
    return f"fleetspec restore {token}"


async def _has_token(roles: Roles, schemas: Iterable[str], token: str) -> bool:
    return bool(await roles.session.fetchval(_HAS_TOKEN, list(schemas), _token_comment(token)))


async def _drop_leftovers(roles: Roles) -> None:
    """Drops staging schemas, and the old schemas that a switch replaced."""
    await roles.end_sessions(roles.maintenance_role)  # A worker that died may have left a session.
    if leftovers := await roles.session.fetch(_LEFTOVERS, naming.STAGING, roles.agent):
        schemas = ", ".join(quoted(row[0]) for row in leftovers)
        async with roles.as_agent() as session:
            await session.execute(f"DROP SCHEMA {schemas} CASCADE")
